"""Corrects the declared types and shapes that contradict the nodes."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial

import onnx

from trt_fuse.errors import InputError
from trt_fuse.graph_passes.ir import dims, dtypes, quantize_ops
from trt_fuse.graph_passes.ir.commit import value_info
from trt_fuse.graph_passes.ir.graph import Graph, Value
from trt_fuse.graph_passes.ir.inference import read_type
from trt_fuse.graph_passes.repairs.rule import Fix, GraphRule


@dataclass(frozen=True)
class _Misdeclared:
    declared: onnx.ValueInfoProto
    actual: Value
    fault: str
    is_mistyped: bool


def _check(graph: Graph) -> Iterator[tuple[str, Fix]]:
    if graph.parent is not None:
        return
    for found in _misdeclared(graph, graph.proto.output):
        if found.is_mistyped:
            raise InputError(f"Output {found.fault} Add a Cast, or correct the declaration.")
        description = f"Output {found.fault} Corrected that."
        yield found.declared.name, Fix(description, partial(_redeclare, [found]))
    # One edit of an input's shape leaves hundreds of these stale.
    if stale := list(_misdeclared(graph, graph.proto.value_info)):
        others = f", and {len(stale) - 1} more like it" if stale[1:] else ""
        description = f"Tensor {stale[0].fault} Corrected that{others}."
        yield stale[0].declared.name, Fix(description, partial(_redeclare, stale))


RULE = GraphRule("declarations", _check)


def _misdeclared(
    graph: Graph, declarations: Iterable[onnx.ValueInfoProto]
) -> Iterator[_Misdeclared]:
    for declared in declarations:
        actual, claim = graph.values.get(declared.name), Value(declared.name)
        if actual is None or actual.producer is None or not actual.dtype:
            continue
        if actual.made_by(quantize_ops.QUANTIZE[1]):  # ModelOpt declares its FP8 tensors as UINT8
            continue
        read_type(claim, declared.type, dims.named)
        is_mistyped = claim.dtype not in (actual.dtype, dtypes.UNKNOWN)
        if is_mistyped or dims.conflict(claim.shape, actual.shape):
            fault = (
                f"{declared.name!r} is declared as {_describe(claim)}, but node "
                f"{actual.producer.label!r} ({actual.producer.op}) gives {_describe(actual)}."
            )
            yield _Misdeclared(declared, actual, fault, is_mistyped)


def _redeclare(wrong: list[_Misdeclared]) -> None:
    for found in wrong:
        found.declared.type.CopyFrom(value_info(found.actual).type)


def _describe(value: Value) -> str:
    return f"{dtypes.name(value.dtype)} {dims.describe(value.shape)}"
