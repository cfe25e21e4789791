"""Checks a model that came in FP16 in real FP16, which its FP32 reference would hide."""

import re
from dataclasses import dataclass

import numpy as np
import onnx

from trt_fuse.builder.checks.baseline import Baseline
from trt_fuse.builder.checks.compare import Tolerance
from trt_fuse.builder.checks.reference import EvaluationError, Evaluator
from trt_fuse.builder.checks.rounding import compare_rounded, first_divergence, narrow_tensors
from trt_fuse.graph_passes.io.model_io import Model
from trt_fuse.graph_passes.ir.graph import Node, Value
from trt_fuse.graph_passes.ir.inline import inline
from trt_fuse.graph_passes.ir.order import arrange
from trt_fuse.graph_passes.precision.formats import FP16
from trt_fuse.graph_passes.precision.summaries import with_summaries
from trt_fuse.graph_passes.view import copy_of, open_view

_GUARD = "overflow::guard"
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
    if overflow := _first_overflow(model, baseline) or _overflow_in_a_body(model, baseline):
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
        results = [
            evaluate(
                case.feed, [summaries[n] for n in case.reached(summaries)] if case.start else None
            )
            for case in baseline.all_cases
        ]
    except EvaluationError:
        return None
    for name, summary in summaries.items():
        for case, result in zip(baseline.all_cases, results, strict=True):
            if summary not in result:
                continue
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


def _overflow_in_a_body(model: Model, baseline: Baseline) -> str | None:
    """The tensors in an If, Loop or Scan can't be outputs, so each gets nodes that fail the run."""
    model, guarded = copy_of(model), list[tuple[Node, Value]]()
    _, *bodies = open_view(model).walk()
    for body in reversed(bodies):
        nodes = []
        for node in body.nodes:
            nodes.append(node.proto)
            for value in (v for v in node.outputs if v.name and v.dtype == FP16.onnx_type):
                nodes += _guard(f"{_GUARD}{len(guarded)}", value)
                guarded.append((node, value))
        arrange(body.proto.node, nodes)
    try:
        if guarded:
            evaluate = Evaluator(model, in_order=True)
            for case in baseline.cases:
                evaluate(case.feed)
    except EvaluationError as error:
        if found := re.search(rf"Gather node\. Name:'{_GUARD}(\d+)", str(error.__cause__)):
            node, value = guarded[int(found[1])]
            return (
                f"the first to overflow is {node.op} {node.label!r}: its result {value.name!r} "
                f"passes {FP16.largest:.0f}, where FP16 ends"
            )
    return None


def _guard(prefix: str, value: Value) -> list[onnx.NodeProto]:
    """ONNX has no assertion, so this indexes a table of one by the number of overflows."""
    nodes: list[onnx.NodeProto] = []

    def op(kind: str, *inputs: str, **attributes: int | onnx.TensorProto) -> str:
        name = f"{prefix}::{len(nodes)}"
        nodes.append(onnx.helper.make_node(kind, inputs, [name], name, **attributes))  # type: ignore[arg-type]
        return name

    largest, infinity, table = (
        op("Constant", value=onnx.numpy_helper.from_array(np.array(values, np.float32)))
        for values in (FP16.largest, np.inf, [0])
    )
    size = op("Cast", value.name, to=onnx.TensorProto.FLOAT)
    if not _is_masked_score(value):
        size = op("Abs", size)
    overflows = op("And", op("Greater", size, largest), op("Less", size, infinity))
    op("Gather", table, op("ReduceSum", op("Cast", overflows, to=onnx.TensorProto.INT64)))
    return nodes


def _is_masked_score(value: Value, depth: int = 8) -> bool:
    """Whether it only goes to a Softmax, where minus infinity does what a mask's fill would."""

    def is_harmless(reader: Node) -> bool:
        if reader.op in _KEEP_A_FILL and depth:
            return _is_masked_score(reader.output, depth - 1)
        return reader.op == "Softmax"

    return bool(value.readers) and all(map(is_harmless, value.readers))
