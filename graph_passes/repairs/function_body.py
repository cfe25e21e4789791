"""Replaces a standard operator that TensorRT's parser lacks by ONNX's own function body for it."""

from collections.abc import Mapping

import onnx

from trt_fuse.graph_passes.io.proto_walk import subgraphs
from trt_fuse.graph_passes.ir.commit import value_info
from trt_fuse.graph_passes.ir.graph import Graph, Names, Node, Value
from trt_fuse.graph_passes.ir.inference import schema_of
from trt_fuse.graph_passes.ir.load import all_names, function_body
from trt_fuse.graph_passes.ir.loss_nodes import LOSS_OPS
from trt_fuse.graph_passes.ir.order import names_read
from trt_fuse.graph_passes.ir.writer import Writer
from trt_fuse.graph_passes.repairs.profile_shapes import ProfileShapes
from trt_fuse.graph_passes.repairs.rule import Decline, Fix, rule

# The operators with a function body that the parser imports. Any that ONNX adds later is inlined.
_IMPORTED = (
    "Attention BlackmanWindow CastLike Celu Clip DepthToSpace Elu Gelu Gemm GreaterOrEqual "
    "GroupNormalization HammingWindow HannWindow HardSigmoid HardSwish LayerNormalization "
    "LeakyRelu LessOrEqual LogSoftmax MeanVarianceNormalization Mish PRelu RMSNormalization Range "
    "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceSumSquare Relu RotaryEmbedding Selu "
    "Shrink Softmax Softplus Softsign SpaceToDepth Swish ThresholdedRelu"
)
IMPORTED = frozenset(_IMPORTED.split())
# These bodies are no easier to import than their operators, and would only hide those from the
# refusal. The loss passes write out the losses.
_NO_BETTER = ("Bernoulli", "DynamicQuantizeLinear", "LogCumSumExp", "Pack", "SequenceMap", "Unpack")
_WITH_BODY = frozenset(
    schema.name
    for schema in onnx.defs.get_all_schemas()
    if not schema.domain and (schema.has_function or schema.has_context_dependent_function)  # type: ignore[attr-defined]
)


@rule("function_body", _WITH_BODY.difference(IMPORTED, _NO_BETTER, LOSS_OPS))
def missing_operator(graph: Graph, node: Node, _: ProfileShapes) -> Fix | Decline:
    return inline_body(graph, node, "is an operator that TensorRT lacks")


def inline_body(graph: Graph, node: Node, cause: str) -> Fix | Decline:
    """The fix that replaces `node` by its function body. `cause` follows the node's name."""
    function = _function_of(node, graph.context.opset)
    if function is None:
        return Decline(
            f"it {cause}, and ONNX has no function body for it with these inputs at opset "
            f"{graph.context.opset}"
        )
    return Fix(
        f"Node {node.label!r} ({node.op}) {cause}. Replaced it with its ONNX function body.",
        lambda: _write_body(graph, node, function),
    )


def _function_of(node: Node, opset: int) -> onnx.FunctionProto | None:
    schema = schema_of(node.op, opset)
    if schema is None:
        return None
    if schema.has_context_dependent_function:  # type: ignore[attr-defined]
        if not all(value.dtype for value in node.inputs if value.name):
            return None
        types = [_type_of(value).SerializeToString() for value in node.inputs]
        try:
            content = schema.get_context_dependent_function_with_opset_version(  # type: ignore[attr-defined]
                opset, node.proto.SerializeToString(), types
            )
        except (RuntimeError, ValueError):  # the body depends on something that isn't known
            return None
    else:
        content = schema.get_function_with_opset_version(opset)  # type: ignore[attr-defined]
    function = onnx.FunctionProto.FromString(content)
    defaults = (attribute.default_value for attribute in schema.attributes.values())
    function.attribute_proto.extend(default for default in defaults if default.type)
    return function if function.node else None


def _type_of(value: Value) -> onnx.TypeProto:
    if not value.name:
        return onnx.TypeProto()
    return onnx.helper.make_tensor_type_proto(value.dtype, value.shape)


def _write_body(graph: Graph, node: Node, function: onnx.FunctionProto) -> None:
    writer = Writer(graph, node)
    values = dict.fromkeys(("", *function.input), Value(""))
    values.update(zip(function.input, node.inputs, strict=False))

    def write(inner: onnx.NodeProto) -> list[Value]:
        attrs = {a.name: onnx.helper.get_attribute_value(a) for a in inner.attribute}
        inputs = [values[name] for name in inner.input]
        if inner.op_type == "If" and inputs[0].scalar is not None:
            # TensorRT would parse both branches, and the other may not fit these shapes.
            branch = attrs["then_branch" if inputs[0].scalar else "else_branch"]
            write_all(branch)
            return [values[output.name] for output in branch.output]
        if inner.op_type == "Range":  # AffineGrid's body gives it vectors of one element
            inputs = [writer.reshape(value, ()) for value in inputs]
        captured = [values[name] for name in dict.fromkeys(names_read(inner))]
        for body in subgraphs(inner.attribute):
            outer = {name: value.name for name, value in values.items()}
            _rename(body, outer | _fresh_names(body, node, graph.context.names))
            # ONNX infers the node alone, and needs the types of what its body reads from outside.
            body.value_info.extend(value_info(v) for v in captured if v.dtype and v not in inputs)
        return writer.node(inner.op_type, inputs, len(inner.output), **attrs).outputs

    def write_all(body: onnx.GraphProto) -> None:
        for inner in body.node:
            values.update(pair for pair in zip(inner.output, write(inner), strict=True) if pair[0])

    write_all(function_body(function, node.proto))
    for name, output in zip(function.output, node.outputs, strict=False):
        if output.name:
            writer.replace(output, values[name])


def _fresh_names(body: onnx.GraphProto, node: Node, names: Names) -> dict[str, str]:
    return {name: names.fresh(f"{node.label}/{name}") for name in all_names(body) if name}


def _rename(body: onnx.GraphProto, names: Mapping[str, str]) -> None:
    for item in (*body.input, *body.initializer, *body.value_info, *body.output, *body.node):
        item.name = names[item.name]
    for node in body.node:
        node.input[:] = [names[name] for name in node.input]
        node.output[:] = [names[name] for name in node.output]
        for nested in subgraphs(node.attribute):
            _rename(nested, names)
