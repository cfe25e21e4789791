"""Compares a kernel's result with the float64 reference."""

import ml_dtypes
import numpy as np

from trt_fuse.plugins.spec import Array

_ROUNDING = {"float32": 2.0**-24, "float16": 2.0**-11, "bfloat16": 2.0**-8}


def relative_error(actual: Array, expected: Array) -> float:
    """Returns the L2 norm of the difference, as a share of that of `expected`."""
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    with np.errstate(all="ignore"):
        difference = np.linalg.norm(actual - expected)
        return float(difference and difference / np.linalg.norm(expected))


def without_fp8_rounding(actual: Array, expected: Array) -> Array:
    """Returns, of all the numbers that round to each FP8 value, the nearest to `expected`."""
    levels = np.arange(127, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float64)
    levels = np.concatenate([-levels[:0:-1], levels])
    edges = np.concatenate([[-np.inf], (levels[1:] + levels[:-1]) / 2, [np.inf]])
    values = actual.astype(np.float64)
    index = np.searchsorted(levels, np.nan_to_num(values))
    nearest = np.clip(expected, edges[index], edges[index + 1])
    return np.where(np.isnan(values) | np.isnan(expected), values, nearest)


def disagreement(actual: Array, expected: Array, error_limit: float | None = None) -> str | None:
    """Describes the worst error, or returns None if every element is within tolerance.

    The tolerance is one rounding to `actual`'s type, plus the error of FP32 arithmetic. A lossy
    op has an `error_limit` on the relative L2 error of the whole tensor instead.
    """
    if actual.shape != expected.shape:
        return f"the shape is {actual.shape}, not {expected.shape}"
    if error_limit is not None:
        error = relative_error(actual, expected)
        return None if error <= error_limit else f"its relative L2 error is {error:.1%}"
    if actual.dtype.kind == "i":
        differing = np.count_nonzero(actual != expected)
        return f"{differing} of {actual.size} values are wrong" if differing else None
    if actual.dtype == ml_dtypes.float8_e4m3fn:
        # The error of FP32 arithmetic follows the terms, which the scale has enlarged too.
        unit = np.nan_to_num(np.abs(expected)).max(initial=1)
        actual = (without_fp8_rounding(actual, expected) / unit).astype(np.float32)
        expected = expected / unit
    relative = _ROUNDING[actual.dtype.name] + 1e-5
    with np.errstate(all="ignore"):
        rounded = expected.astype(actual.dtype).astype(np.float64)
        actual = actual.astype(np.float64)
        excess = np.abs(actual - expected) / (relative * np.abs(expected) + 1e-5)
    excess[(actual == rounded) | (np.isnan(actual) & np.isnan(expected))] = 0
    excess[np.isnan(excess)] = np.inf
    if excess.size == 0 or excess.max() <= 1:
        return None
    worst = tuple(map(int, np.unravel_index(excess.argmax(), excess.shape)))
    wrong = f"{np.count_nonzero(excess > 1)} of {excess.size} values are wrong"
    return f"{wrong}; at {worst}, {actual[worst]} should be {expected[worst]}"
