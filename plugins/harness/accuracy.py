"""Compares a kernel's result with the float64 reference."""

import numpy as np

from trt_fuse.plugins.spec import Array

_ROUNDING = {"float32": 2.0**-24, "float16": 2.0**-11, "bfloat16": 2.0**-8}


def relative_error(actual: Array, expected: Array) -> float:
    """Returns the L2 norm of the difference, as a share of that of `expected`."""
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    with np.errstate(all="ignore"):
        difference = np.linalg.norm(actual - expected)
        return float(difference and difference / np.linalg.norm(expected))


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
