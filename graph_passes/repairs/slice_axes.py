"""Names the axes of a Slice that has fewer bounds than its input has axes."""

from trt_fuse.graph_passes.ir.graph import Graph, Node, Value
from trt_fuse.graph_passes.ir.writer import Writer
from trt_fuse.graph_passes.repairs.profile_shapes import ProfileShapes
from trt_fuse.graph_passes.repairs.rule import Fix, rewrite, rule


@rule("slice_axes", ["Slice"])
def slice_axes(graph: Graph, node: Node, _: ProfileShapes) -> Fix | None:
    """Runtimes slice the leading axes, while TensorRT's parser expects a bound for every axis."""
    starts, rank = node.input(1), node.inputs[0].rank
    if starts is None or node.input(3) or not starts.shape or rank is None:
        return None
    count = starts.shape[0]
    if not isinstance(count, int) or count >= rank:
        return None
    axes = list(range(count))

    def write(writer: Writer) -> list[Value]:
        given = writer.constant(axes, starts.dtype)
        return [writer.op("Slice", *node.inputs[:3], given, *node.inputs[4:])]

    return rewrite(graph, node, f"has no axes. Gave it axes {axes}.", write)
