"""Casts the inputs of a Concat of several float types to the widest."""

from trt_fuse.graph_passes.ir import dtypes
from trt_fuse.graph_passes.ir.graph import Graph, Node, Value
from trt_fuse.graph_passes.ir.writer import Writer
from trt_fuse.graph_passes.repairs.profile_shapes import ProfileShapes
from trt_fuse.graph_passes.repairs.rule import Fix, Stage, rewrite, rule


@rule("mixed_concat", ["Concat"], Stage.VALID_ONNX)
def mixed_concat(graph: Graph, node: Node, profile: ProfileShapes) -> Fix | None:
    types, common = sorted({value.dtype for value in node.inputs}), node.output.dtype
    if len(types) == 1 or common != dtypes.common_float(types):
        return None

    def promote(writer: Writer) -> list[Value]:
        return writer.copy(node, [writer.cast(value, common) for value in node.inputs]).outputs

    summary = (
        f"joins {' and '.join(map(dtypes.name, types))}, which ONNX doesn't allow. "
        f"Converted them to {dtypes.name(common)}, as PyTorch does."
    )
    return rewrite(graph, node, summary, promote)
