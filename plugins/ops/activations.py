"""The activations that several ops' float64 references share."""

import math

import numpy as np

from trt_fuse.plugins.spec import Array


def gelu(x: Array) -> Array:
    cdf: Array = np.vectorize(math.erfc, [float])(-x / math.sqrt(2)) / 2
    return x * cdf


def gelu_tanh(x: Array) -> Array:
    cdf: Array = (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2
    return x * cdf


def silu(x: Array) -> Array:
    divisor: Array = 1 + np.exp(-x)
    return x / divisor
