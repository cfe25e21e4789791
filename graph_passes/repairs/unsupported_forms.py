"""Inlines ONNX's function body where the parser has the operator, but not this form of it."""

from collections.abc import Callable

from trt_fuse.graph_passes.ir import dtypes
from trt_fuse.graph_passes.ir.graph import Graph, Node
from trt_fuse.graph_passes.ir.writer import Writer
from trt_fuse.graph_passes.repairs.function_body import inline_body
from trt_fuse.graph_passes.repairs.profile_shapes import ProfileShapes
from trt_fuse.graph_passes.repairs.rule import Decline, Fix, rule

# The parser refuses the first three. It predates the others' attributes, and ignores them.
_FORMS: dict[str, tuple[str, Callable[[Node], bool]]] = {
    "Celu": ("16-bit values", lambda node: node.inputs[0].dtype in (dtypes.FP16, dtypes.BF16)),
    "Gemm": ("an input that is no matrix", lambda node: node.inputs[0].rank not in (2, None)),
    "LayerNormalization": (
        "its statistics as outputs",
        lambda node: any(value.outputs or value.escapes for value in node.outputs[1:]),
    ),
    "HammingWindow": ("coefficients", lambda node: "alpha" in node.attrs),
    "MeanVarianceNormalization": ("an epsilon", lambda node: "epsilon" in node.attrs),
    "SpaceToDepth": ("mode CRD", lambda node: node.attrs.get("mode") == "CRD"),
}


@rule("function_body", _FORMS)
def unsupported_form(graph: Graph, node: Node, _: ProfileShapes) -> Fix | Decline | None:
    feature, is_present = _FORMS[node.op]
    if not is_present(node):
        return None
    return inline_body(graph, node, f"has {feature}, which TensorRT can't import")


@rule("unused_outputs", ["LayerNormalization"])
def unused_statistics(graph: Graph, node: Node, _: ProfileShapes) -> Fix | None:
    """The parser refuses them even if nothing reads them."""
    if len(node.outputs) == 1 or any(v.outputs or v.escapes for v in node.outputs[1:]):
        return None

    def drop() -> None:
        writer = Writer(graph, node)
        writer.replace(node.output, writer.repeat(node, node.inputs[0]))

    return Fix(
        f"Node {node.label!r} ({node.op}) has outputs that nothing reads. Dropped them.", drop
    )
