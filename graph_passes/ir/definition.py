"""An op's definition as an ONNX function: stored in a string, typed, and written into a graph."""

import base64
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError

from trt_fuse.errors import InputError
from trt_fuse.graph_passes.io.proto_walk import all_tensors, all_text, subgraphs
from trt_fuse.graph_passes.ir.graph import Fault, Graph, Node, Value, require
from trt_fuse.graph_passes.ir.inference import schema_of
from trt_fuse.graph_passes.ir.load import function_body, load_call, standard_opset
from trt_fuse.graph_passes.ir.writer import Writer

_FORMAT = "onnx-function-1:"  # then a FunctionProto in base64, as ONNX's text rounds floats
# The opsets at which an op kept its signature, and changed its meaning.
_REDEFINED_AT = {"DFT": 20, "GroupNormalization": 21, "RoiAlign": 16}
OLD_SOFTMAXES = ("Hardmax", "LogSoftmax", "Softmax")  # before opset 13, took all axes from `axis`


def bound(function: onnx.FunctionProto, call: onnx.NodeProto) -> onnx.FunctionProto:
    """Returns the function with the attributes of `call` filled in, and without metadata."""
    return onnx.FunctionProto(
        name=function.name,
        input=function.input,
        output=function.output,
        node=function_body(function, call).node,
        opset_import=[onnx.helper.make_opsetid("", standard_opset(function.opset_import))],
    )


def encode(function: onnx.FunctionProto) -> str:
    return _FORMAT + base64.b64encode(function.SerializeToString(deterministic=True)).decode()


def decode(text: str) -> onnx.FunctionProto:
    require(text.startswith(_FORMAT), f"a definition that starts with {_FORMAT!r}")
    try:
        content = base64.b64decode(text.removeprefix(_FORMAT), validate=True)
        function: onnx.FunctionProto = onnx.FunctionProto.FromString(content)
    except (ValueError, DecodeError) as error:
        raise Fault("its definition is damaged") from error
    require(all(isinstance(name, str) for name in all_text(function)), "a definition in UTF-8")
    return function


def typed(function: onnx.FunctionProto, arguments: Sequence[Value]) -> Graph:
    """Returns the body, typed for these arguments. Raises Fault unless it is self-contained."""
    require(len(arguments) == len(function.input), f"{len(function.input)} input(s)")
    require(len(function.output) > 0, "a definition with an output")
    tensors = all_tensors(onnx.ModelProto(functions=[function]))
    is_inline = all(tensor.data_location != onnx.TensorProto.EXTERNAL for tensor in tensors)
    require(is_inline, "a definition without external data")
    require(
        not any(any(subgraphs(node.attribute)) for node in function.node),
        "a definition without If, Loop or Scan",
    )
    try:
        body = load_call(function, arguments, Path())
    except InputError as error:
        raise Fault(f"in its definition: {str(error).partition('. ')[0]}") from error
    for node in body.nodes:
        if schema_of(node.op, body.context.opset) is None:
            raise Fault(f"its definition has {node.op}, which ONNX {body.context.opset} lacks")
        if node.fault:
            raise Fault(f"the {node.op} of its definition is invalid: {node.fault}")
    return body


def require_opset(body: Graph, opset: int) -> None:
    """Raises Fault unless `write` can express the body in a model of `opset`."""
    own = body.context.opset
    for node in body.nodes:
        has_other_spelling = node.axes or node.op == "CastLike" or _is_small_constant(node)
        if not has_other_spelling and not _means_the_same(node, own, opset):
            raise Fault(
                f"the {node.op} of its definition, from opset {own}, is missing or different in "
                f"the model's opset {opset}"
            )


def write(writer: Writer, body: Graph, arguments: Sequence[Value]) -> list[Value]:
    """Copies the body into the writer's graph, and returns its results there."""
    require_opset(body, writer.opset)
    copies = dict(zip((value.name for value in body.proto.input), arguments, strict=True))
    for node in body.nodes:
        inputs = [copies[value.name] if value.name else Value("") for value in node.inputs]
        attrs = dict(_given_attributes(node))
        if _means_the_same(node, body.context.opset, writer.opset):
            if node.op == "Split" and node.input(1) is None and writer.opset >= 18:
                attrs["num_outputs"] = len(node.outputs)
            outputs = writer.node(node.op, inputs, len(node.outputs), **attrs).outputs
        elif node.op == "CastLike":
            outputs = [writer.op("Cast", inputs[0], to=node.output.dtype)]
        elif node.axes:
            kept = {name: value for name, value in attrs.items() if name == "keepdims"}
            outputs = [writer.along(node.op, inputs[0], node.axes, **kept)]
        else:
            outputs = [writer.constant(node.output.constant, node.output.dtype)]
        copies.update(zip((value.name for value in node.outputs), outputs, strict=True))
    return [copies[value.name] for value in body.results]


def is_redefined(op: str, opsets: Sequence[int]) -> bool:
    """Whether the op's meaning changes between these opsets though its signature doesn't."""
    return min(opsets) < _REDEFINED_AT.get(op, 0) <= max(opsets)


def _given_attributes(node: Node) -> Iterator[tuple[str, Any]]:
    for attribute in node.proto.attribute:
        if (value := onnx.helper.get_attribute_value(attribute)) != []:
            yield attribute.name, value


def _is_small_constant(node: Node) -> bool:
    return node.op == "Constant" and node.output.constant is not None


def _means_the_same(node: Node, own: int, other: int) -> bool:
    """Whether the node means the same in both opsets. Most versions only add an option."""
    ours, theirs = schema_of(node.op, own), schema_of(node.op, other)
    if ours is None or theirs is None:
        return False
    if ours.since_version == theirs.since_version:
        return True
    return (
        not is_redefined(node.op, (own, other))
        and not (node.op in OLD_SOFTMAXES and min(own, other) < 13 <= max(own, other))
        and theirs.min_input <= len(node.inputs) <= theirs.max_input
        and all(attribute.name in theirs.attributes for attribute in node.proto.attribute)
    )
