"""Compares a model that `--precision fp8` quantized with the original."""

import dataclasses
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trt_fuse.builder.checks.baseline import Baseline
from trt_fuse.builder.checks.compare import (
    MASK_FILL,
    QUANTIZED,
    SMALLEST_ATOL,
    Comparison,
    Tolerance,
)
from trt_fuse.builder.checks.decisions import decision_faults
from trt_fuse.builder.checks.reference import EvaluationError, Evaluator
from trt_fuse.builder.checks.rounding import narrow_tensors
from trt_fuse.builder.common.check_result import Check
from trt_fuse.builder.common.signature import is_float
from trt_fuse.graph_passes.io.model_io import Model

_ENOUGH_FOR_A_SPREAD = 16  # values


def fp8_tolerance(given: Tolerance) -> Tolerance:
    return given if given.rtol is not None else dataclasses.replace(given, rtol=QUANTIZED["float8"])


def check_fp8(exact: Model, quantized: Model, baseline: Baseline, tolerance: Tolerance) -> Check:
    """Runs `quantized` with its Q/DQ nodes, and with each 16-bit result rounded.

    A tolerance this wide, taken of the largest value, would pass an output with one outlier
    whatever the others were. So the root mean square of the error is bounded too.
    """
    tolerance, rounded = fp8_tolerance(tolerance), narrow_tensors(quantized)
    comparison = Comparison("graph", baseline.accumulated, tolerance, by_parts=True)
    limit, worst = tolerance.rtol or 0.0, 0.0
    try:
        evaluate = Evaluator(quantized, rounded=rounded, limit_loops=baseline.generated)
        for case in baseline.cases:
            actual = evaluate(case.feed)
            for name in baseline.outputs:
                what = f"in FP8, output {name!r} at {case.label}"
                baseline.compare_output(comparison, what, actual, case, name)
                error = _relative_error(actual[name], case.expected[name], tolerance.atol)
                worst = max(worst, error)
                if error > limit:
                    comparison.fail(
                        f"{what} has an RMS error of {error:.3g} of its standard deviation "
                        f"(allowed: --rtol {limit:.3g})"
                    )
        del evaluate
        for fault in decision_faults(exact, quantized, rounded, baseline, tolerance):
            comparison.fail(f"in FP8, {fault}")
    except EvaluationError as error:
        return Check("graph", "failed", f"the original model runs, but not in FP8: {error}")
    return comparison.verdict(f"in FP8, the RMS error is {worst:.2g} of an allowed {limit:.3g}")


def _relative_error(actual: NDArray[Any], expected: NDArray[Any], atol: float | None) -> float:
    """The RMS error over the standard deviation. It is 0 for too few values, or within atol."""
    if not is_float(expected.dtype) or actual.shape != expected.shape:
        return 0.0
    counted = np.isfinite(expected) & np.isfinite(actual) & (expected > MASK_FILL)
    if np.count_nonzero(counted) < _ENOUGH_FOR_A_SPREAD:
        return 0.0
    actual, expected = actual[counted], expected[counted]
    error = math.sqrt(np.square(actual - expected).mean(dtype=float))
    spread = max(float(expected.std(dtype=float)), SMALLEST_ATOL)
    return error / spread if error > (SMALLEST_ATOL if atol is None else atol) else 0.0
