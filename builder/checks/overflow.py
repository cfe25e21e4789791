"""Checks a model that came in FP16 in real FP16, which its FP32 reference would hide."""

from dataclasses import dataclass

import numpy as np

from trt_fuse.builder.checks.baseline import Baseline
from trt_fuse.builder.checks.compare import Tolerance
from trt_fuse.builder.checks.reference import EvaluationError, Evaluator
from trt_fuse.builder.checks.rounding import compare_rounded, first_divergence, narrow_tensors
from trt_fuse.graph_passes.io.model_io import Model
from trt_fuse.graph_passes.ir.graph import Node, Value
from trt_fuse.graph_passes.ir.inline import inline
from trt_fuse.graph_passes.precision.formats import FP16
from trt_fuse.graph_passes.precision.summaries import with_summaries
from trt_fuse.graph_passes.view import copy_of, open_view

_KEEP_A_FILL = ("Add", "Cast", "Expand", "Max", "Mul", "Reshape", "Slice", "Unsqueeze", "Where")


@dataclass(frozen=True)
class Trouble:
    """What FP16 does to a model's outputs."""

    description: str  # ends with the cause, if one was found
    overflows: bool  # rather than only losing digits


def fp16_trouble(model: Model, baseline: Baseline, tolerance: Tolerance) -> Trouble | None:
    """Runs the model once, rounded after each node, and again only if its outputs go wrong."""
    if model.proto.functions:  # only a call shows the types in a function
        model = copy_of(model)
        inline(model.proto, holding=lambda _: True)
    rounded = narrow_tensors(model)
    if FP16.onnx_type not in rounded.values():
        return None
    try:
        check = compare_rounded(model, rounded, baseline, baseline.accumulated, tolerance).verdict(
            ""
        )
    except EvaluationError as error:
        return Trouble(f"the model doesn't run in float16: {error}", overflows=False)
    if check.status != "failed":
        return None
    if overflow := _first_overflow(model, baseline):
        return Trouble(f"{check.detail}; {overflow}", overflows=True)
    cause = first_divergence(model, model, baseline.cases, tolerance)
    return Trouble(f"{check.detail}; {cause}" if cause else check.detail, overflows=False)


def _first_overflow(model: Model, baseline: Baseline) -> str | None:
    """Describes the first FP16 tensor whose exact values don't fit the type."""
    values = open_view(model).values
    halves = {name for name, value in values.items() if value.dtype == FP16.onnx_type}
    observed, summaries = with_summaries(model, halves)
    try:
        evaluate = Evaluator(observed, summaries.values(), in_order=True)
        results = [evaluate(case.feed) for case in baseline.cases]
    except EvaluationError:
        return None
    for name, summary in summaries.items():
        for case, result in zip(baseline.cases, results, strict=True):
            low, high = np.nan_to_num(result[summary], posinf=0, neginf=0)
            peak, node = max(low, high, key=abs), values[name].producer
            if low > high or not FP16.overflows(abs(peak)) or node is None:  # the first if empty
                continue
            if FP16.overflows(high) or not _is_masked_score(values[name]):
                return (
                    f"the first to overflow is {node.op} {node.label!r}: at {case.label} its "
                    f"result {name!r} reaches {peak:.3g}, and FP16 ends at {FP16.largest:.0f}"
                )
    return None


def _is_masked_score(value: Value, depth: int = 8) -> bool:
    """Whether it only goes to a Softmax, where minus infinity does what a mask's fill would."""

    def is_harmless(reader: Node) -> bool:
        if reader.op in _KEEP_A_FILL and depth:
            return _is_masked_score(reader.output, depth - 1)
        return reader.op == "Softmax"

    return bool(value.readers) and all(map(is_harmless, value.readers))
