"""Gives a Squeeze its axes. Without them, TensorRT can't tell which dynamic axes are 1."""

from trt_fuse.graph_passes.ir.evaluation import has_fixed_shape
from trt_fuse.graph_passes.ir.graph import Graph, Node
from trt_fuse.graph_passes.repairs.profile_shapes import ProfileShapes
from trt_fuse.graph_passes.repairs.rule import Decline, Fix, rewrite, rule

_REMEDY = "export it with axes, as `squeeze(dim)` does"


@rule("squeeze_axes", ["Squeeze"])
def squeeze_axes(graph: Graph, node: Node, profile: ProfileShapes) -> Fix | Decline | None:
    if node.input(1) is not None or node.attrs.get("axes"):
        return None
    x = node.inputs[0]
    if has_fixed_shape(x) and not _has_dynamic_input(graph):
        return None
    low, high = (x, x) if has_fixed_shape(x) else profile.ends(graph, x)
    if not (has_fixed_shape(low) and has_fixed_shape(high)):
        return Decline(f"it has no axes, and the shape of its input isn't known; {_REMEDY}")
    axes, at_max = ([i for i, n in enumerate(end.shape or ()) if n == 1] for end in (low, high))
    if axes != at_max:
        return Decline(
            f"it has no axes, and removes {axes} at the profile's min shapes but {at_max} at its "
            f"max shapes; raise the min shapes above 1, or {_REMEDY}"
        )

    if not axes:
        summary = "has no axes. Removed it, as no axis has length 1."
        return rewrite(graph, node, summary, lambda _: [x])
    summary = f"has no axes. Gave it the axes {axes}."
    return rewrite(graph, node, summary, lambda writer: [writer.along("Squeeze", x, axes)])


def _has_dynamic_input(graph: Graph) -> bool:
    """If so, the parser may not know a size that the view can prove."""
    while graph.parent is not None:
        graph = graph.parent
    return not all(has_fixed_shape(graph.values[value.name]) for value in graph.proto.input)
