"""Chooses scales for FP8 E4M3, and rounds weights to it."""

import math
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from trt_fuse.graph_passes.precision.formats import Format
from trt_fuse.plugins.spec import FP8_MAX

# Unlike INT8, a floating-point type loses no digits to unused range, only its smallest values.
HEADROOM = 2

Array = NDArray[Any]


def activation_scale(peak: float, base: Format) -> float:
    """Returns the scale for values up to `peak`: a power of two, which every type holds exactly."""
    return float(2.0 ** math.ceil(math.log2(max(peak * HEADROOM / FP8_MAX, base.smallest_normal))))


def quantize_weight(weight: Array, axis: int, base: Format) -> tuple[Array, Array]:
    """Returns a matrix in FP8, and a scale of type `base` for each index of `axis`."""
    values = weight.astype(np.float32)
    peaks = np.maximum(values.max(1 - axis, keepdims=True), -values.min(1 - axis, keepdims=True))
    scales = np.maximum(peaks / FP8_MAX, base.smallest_normal).astype(base.dtype)
    values /= scales.astype(np.float32)
    values.clip(-FP8_MAX, FP8_MAX, out=values)  # a scale may have been rounded down
    return values.astype(ml_dtypes.float8_e4m3fn), scales.reshape(-1)
