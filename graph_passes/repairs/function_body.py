"""Replaces a standard operator that TensorRT's parser lacks by ONNX's own function body for it."""

from collections import ChainMap

import onnx

from trt_fuse.graph_passes.io.proto_walk import subgraphs
from trt_fuse.graph_passes.ir.commit import value_info
from trt_fuse.graph_passes.ir.graph import Graph, Node, Value
from trt_fuse.graph_passes.ir.inference import schema_of
from trt_fuse.graph_passes.ir.inline import rename
from trt_fuse.graph_passes.ir.load import function_body
from trt_fuse.graph_passes.ir.loss_nodes import LOSS_OPS
from trt_fuse.graph_passes.ir.order import names_read
from trt_fuse.graph_passes.ir.writer import Writer
from trt_fuse.graph_passes.repairs.profile_shapes import ProfileShapes
from trt_fuse.graph_passes.repairs.rule import Decline, Fix, rewrite, rule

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
    summary = f"{cause}. Replaced it with its ONNX function body."
    return rewrite(graph, node, summary, lambda writer: _write_body(writer, graph, node, function))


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


def _write_body(
    writer: Writer, graph: Graph, node: Node, function: onnx.FunctionProto
) -> list[Value]:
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
            outer = ChainMap({}, {name: value.name for name, value in values.items()})
            rename(body, outer, node.label, graph.context.names)
            # ONNX infers the node alone, and needs the types of what its body reads from outside.
            body.value_info.extend(value_info(v) for v in captured if v.dtype and v not in inputs)
        return writer.node(inner.op_type, inputs, len(inner.output), **attrs).outputs

    def write_all(body: onnx.GraphProto) -> None:
        for inner in body.node:
            values.update(pair for pair in zip(inner.output, write(inner), strict=True) if pair[0])

    write_all(function_body(function, node.proto))
    outputs = zip(function.output, node.outputs, strict=False)
    return [values[name] if output.name else output for name, output in outputs]
