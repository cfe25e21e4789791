"""Compares a model that `--precision fp8` quantized with the original."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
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
from trt_fuse.builder.checks.reference import EvaluationError, Evaluator, Results
from trt_fuse.builder.checks.rounding import narrow_tensors
from trt_fuse.builder.common.check_result import Check
from trt_fuse.builder.common.signature import is_float
from trt_fuse.graph_passes.io.model_io import Model
from trt_fuse.graph_passes.ir.graph import Node, Value
from trt_fuse.graph_passes.ir.quantize_ops import DEQUANTIZE, QUANTIZE
from trt_fuse.graph_passes.ir.stored import stored_values
from trt_fuse.graph_passes.match.walks import trace
from trt_fuse.graph_passes.precision.formats import peak_of
from trt_fuse.graph_passes.precision.fp8.layers import float_layers
from trt_fuse.graph_passes.precision.summaries import with_summaries
from trt_fuse.graph_passes.report import Fp8Layer
from trt_fuse.graph_passes.view import open_view
from trt_fuse.plugins.harness.accuracy import relative_error
from trt_fuse.plugins.spec import FP8_MAX

_ENOUGH_FOR_A_SPREAD = 16  # values
_OPERAND_LIMIT = 0.1  # relative L2 error. Rounding to E4M3 gives 0.027, and at most 0.06
_SAMPLED_ROWS = 256  # of a weight


def fp8_tolerance(given: Tolerance) -> Tolerance:
    return given if given.rtol is not None else dataclasses.replace(given, rtol=QUANTIZED["float8"])


def check_fp8(
    exact: Model,
    quantized: Model,
    layers: Sequence[Fp8Layer],
    baseline: Baseline,
    tolerance: Tolerance,
) -> Check:
    """Runs `quantized` with its Q/DQ nodes, and with each 16-bit result rounded.

    The outputs need a tolerance so wide that it could hide a wrong layer, or pass any output that
    has one outlier. So the RMS error is bounded too, and so is that of each layer's operands.
    """
    operand_limit = max(_OPERAND_LIMIT, tolerance.rtol or 0)
    tolerance, rounded = fp8_tolerance(tolerance), narrow_tensors(quantized)
    comparison = Comparison("graph", baseline.accumulated, tolerance, by_parts=True)
    operands = _Operands(exact, quantized, layers, operand_limit)
    for fault in operands.weight_faults():
        comparison.fail(fault)
    limit, worst = tolerance.rtol or 0.0, 0.0
    try:
        evaluate = Evaluator(
            operands.observed,
            operands.summaries.values(),
            rounded=rounded,
            in_order=True,
            limit_loops=baseline.generated,
        )
        for case in baseline.cases:
            actual = evaluate(case.feed)
            for fault in operands.input_faults(actual, case.label):
                comparison.fail(fault)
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


class _Operands:
    """Compares what each FP8 product reads with what it would read without Q/DQ."""

    def __init__(
        self, exact: Model, quantized: Model, layers: Sequence[Fp8Layer], limit: float
    ) -> None:
        self._exact, self._graph, self._limit = open_view(exact), open_view(quantized), limit
        self._products = {layer: self._graph.values[layer.output].inputs[0] for layer in layers}
        lengths = {
            value.name: node.inputs[1].shape[bool(node.attrs.get("transB"))]
            for node in self._products.values()
            for value in (node.inputs[0], _before_rounding(node))
        }
        self.observed, self.summaries = with_summaries(quantized, lengths, row_lengths=lengths)

    def weight_faults(self) -> Iterator[str]:
        originals = defaultdict(list)
        for _, each in float_layers(self._exact):
            originals[each.weight.name].append(each)
        for layer, node in self._products.items():
            dequantize = node.inputs[1].producer
            levels, scales = (stored_values(self._graph, v) for v in dequantize.inputs[:2])
            assert levels is not None and scales is not None
            scales = np.expand_dims(scales, 1 - dequantize.attrs["axis"] % 2)
            step = -(-len(levels) // _SAMPLED_ROWS)
            actual = levels[::step].astype(np.float32)
            actual *= np.broadcast_to(scales, levels.shape)[::step].astype(np.float32)
            matrices = (each.operand(self._exact) for each in originals[layer.weight])
            errors = (
                relative_error(actual, m[::step]) for m in matrices if m.shape == levels.shape
            )
            if not (error := min(errors, default=math.inf)) <= self._limit:
                yield f"in FP8, the weight of {layer.node!r} is off by {self._spelled(error)}"

    def input_faults(self, results: Results, label: str) -> Iterator[str]:
        for layer, node in self._products.items():
            pair = (node.inputs[0], _before_rounding(node))
            actual, expected = (results[self.summaries[value.name]] for value in pair)
            if expected.size > 2 and (error := relative_error(actual, expected)) > self._limit:
                yield (
                    f"in FP8, the input of {layer.node!r} at {label} is off by "
                    f"{self._spelled(error)}: it reaches {peak_of(expected):.3g}, and its scale "
                    f"is for up to {FP8_MAX * (layer.scale or 0):.3g}. Calibrate and check on "
                    "--inputs that are like the real ones"
                )

    def _spelled(self, error: float) -> str:
        return f"{error:.0%} (allowed: {self._limit:.0%})"


def _before_rounding(product: Node) -> Value:
    return trace(product.inputs[0], lambda node: node.op in (*QUANTIZE, *DEQUANTIZE))[0]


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
