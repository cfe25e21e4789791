"""Casts the inputs of a Concat of several float types to the widest."""

from trt_fuse.graph_passes.ir import dtypes
from trt_fuse.graph_passes.ir.graph import Graph, Node
from trt_fuse.graph_passes.ir.writer import Writer
from trt_fuse.graph_passes.repairs.profile_shapes import ProfileShapes
from trt_fuse.graph_passes.repairs.rule import Fix, Stage, rule


@rule("mixed_concat", ["Concat"], Stage.VALID_ONNX)
def mixed_concat(graph: Graph, node: Node, profile: ProfileShapes) -> Fix | None:
    types, common = sorted({value.dtype for value in node.inputs}), node.output.dtype
    if len(types) == 1 or common != dtypes.common_float(types):
        return None

    def promote() -> None:
        writer = Writer(graph, node)
        parts = [writer.cast(value, common) for value in node.inputs]
        writer.replace(node.output, writer.op("Concat", *parts, axis=node.attrs["axis"]))

    description = (
        f"Node {node.label!r} (Concat) joins {' and '.join(map(dtypes.name, types))}, which ONNX "
        f"doesn't allow. Converted them to {dtypes.name(common)}, as PyTorch does."
    )
    return Fix(description, promote)
