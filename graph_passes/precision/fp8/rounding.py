"""FP8 E4M3 arithmetic: choosing scales, rounding, and what that costs one product."""

import math
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from trt_fuse.graph_passes.precision.formats import Format
from trt_fuse.plugins.spec import FP8_MAX

# Unlike INT8, a floating-point type loses no digits to unused range, only its smallest values.
_HEADROOM = 2
_SAMPLED_CHANNELS = 512

Array = NDArray[Any]


def activation_scale(peak: float, base: Format) -> float:
    """Returns the scale for values up to `peak`: a power of two, which every type holds exactly."""
    return float(2.0 ** math.ceil(math.log2(max(peak * _HEADROOM / FP8_MAX, base.smallest_normal))))


def quantize_weight(weight: Array, axis: int, base: Format) -> tuple[Array, Array]:
    """Returns a matrix in FP8, and a scale of type `base` for each index of `axis`."""
    values = weight.astype(np.float32)
    peaks = np.maximum(values.max(1 - axis, keepdims=True), -values.min(1 - axis, keepdims=True))
    scales = np.maximum(peaks / FP8_MAX, base.smallest_normal).astype(base.dtype)
    values /= scales.astype(np.float32)
    return _rounded(values), scales.reshape(-1)


def product_error(rows: Array, scale: float, weight: Array, base: Format) -> float:
    """Returns the relative error that FP8 gives `rows @ weight`, as a root mean square over rows.

    Each row's error is relative to its own standard deviation. A norm of the whole result would
    be that of a few loud tokens, or of an offset that the next Softmax or LayerNorm removes.
    """
    weight = weight[:, :: -(-weight.shape[1] // _SAMPLED_CHANNELS)].astype(np.float32)
    levels, scales = quantize_weight(weight, 1, base)
    exact = rows @ weight
    rough = _rounded(rows / scale).astype(np.float32) @ levels.astype(np.float32)
    errors = np.square(rough * scale * scales.astype(np.float32) - exact, dtype=float).mean(1)
    spreads = exact.var(1, dtype=float)
    varied = spreads > 0
    return math.sqrt((errors[varied] / spreads[varied]).mean()) if varied.any() else 0.0


def _rounded(values: Array) -> Array:
    """Overwrites `values`. Without the clip, those past the largest would become NaN."""
    return values.clip(-FP8_MAX, FP8_MAX, out=values).astype(ml_dtypes.float8_e4m3fn)
