"""What the specs of the normalizations share."""

import numpy as np

from trt_fuse.plugins.spec import FLOAT32_MAX, Array, Attribute

EPSILON = Attribute(1e-5, (0, FLOAT32_MAX), requirement="finite and not negative")


def standardize(rows: Array, epsilon: float) -> Array:
    """Gives the last axis a mean of 0 and a variance of 1."""
    return divide_by_rms(rows - rows.sum(-1, keepdims=True) / rows.shape[-1], epsilon)


def divide_by_rms(rows: Array, epsilon: float) -> Array:
    """Gives the last axis a root mean square of 1."""
    mean_square = np.square(rows).sum(-1, keepdims=True) / rows.shape[-1]
    return np.asarray(rows / np.sqrt(mean_square + epsilon))
