"""The CompiledKernel node, which runs a pointwise group or a user's kernel.

The node stores its definition, so `expand` needs nothing else. The builder adds the compiled code.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import onnx

from trt_fuse.errors import InputError
from trt_fuse.graph_passes.fusions.base import Fusion, Matcher, add_plugin
from trt_fuse.graph_passes.ir import definition, dtypes
from trt_fuse.graph_passes.ir.graph import DOMAIN, Fault, Graph, Node, TensorType, Value, require
from trt_fuse.graph_passes.ir.writer import Writer
from trt_fuse.plugins.spec import MAX_RANK

OP = "CompiledKernel"
ATTRIBUTES = {"fusion": str, "definition": str}
BOUNDARY_TYPES = (*dtypes.PLUGIN_FLOATS, *dtypes.INDICES)


def compiled_fusion(
    name: str,
    match: Matcher,
    function: onnx.FunctionProto | None = None,
) -> Fusion:
    """Returns a fusion whose rewrites call `add_compiled`.

    `function` is a user's definition, which also defines the nodes that call it by domain and name.
    """
    return Fusion(name, OP, ATTRIBUTES, match, output_types, define, function)


def add_compiled(
    writer: Writer,
    fusion: str,
    function: onnx.FunctionProto,
    inputs: Sequence[Value],
    attributes: Mapping[str, Any] | None = None,
) -> Node:
    """Adds a node that computes `function` of `inputs`, with these values of its attributes."""
    call = onnx.helper.make_node(function.name, [], [], **(attributes or {}))
    closed = definition.bound(function, call)
    closed.attribute_proto.extend(call.attribute)
    try:
        definition.require_opset(definition.typed(closed, inputs), writer.opset)
    except Fault as fault:
        raise InputError(
            f"The fusion {fusion!r} doesn't suit this model: {fault}. Correct its definition."
        ) from fault
    text = definition.encode(closed)
    return add_plugin(writer, OP, inputs, len(closed.output), fusion=fusion, definition=text)


def is_compiled(node: onnx.NodeProto) -> bool:
    return (node.domain, node.op_type) == (DOMAIN, OP)


def fusion_of(node: onnx.NodeProto) -> str:
    return _text(node, "fusion")


def definition_of(node: onnx.NodeProto) -> onnx.FunctionProto:
    """Returns the node's definition. Raises Fault if it is damaged, as `open_view` checks."""
    return definition.decode(_text(node, "definition"))


def attributes_of(node: onnx.NodeProto) -> dict[str, Any]:
    """Returns the attribute values that `add_compiled` was given."""
    return {a.name: onnx.helper.get_attribute_value(a) for a in definition_of(node).attribute_proto}


def body_of(node: Node) -> Graph:
    return definition.typed(definition.decode(node.attrs["definition"]), node.inputs)


def output_types(node: Node) -> list[TensorType]:
    for value in node.inputs:
        _require_boundary_type(value)
        require(value.rank in range(MAX_RANK + 1), f"inputs of a known rank, up to {MAX_RANK}")
    results = body_of(node).results
    for value in results:
        _require_boundary_type(value)
    return [(value.dtype, value.shape) for value in results]


def define(writer: Writer, node: Node) -> list[Value]:
    try:
        return definition.write(writer, body_of(node), node.inputs)
    except Fault as fault:
        node.refuse(str(fault), "Fuse the original model again.")


def _require_boundary_type(value: Value) -> None:
    need = f"tensors of FP32, FP16, BF16, INT32 or INT64, not {dtypes.name(value.dtype)}"
    require(value.dtype in BOUNDARY_TYPES, need)


def _text(node: onnx.NodeProto, name: str) -> str:
    given = {attribute.name: attribute.s for attribute in node.attribute}
    return str(given.get(name, b"").decode(errors="replace"))
