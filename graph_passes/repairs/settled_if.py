"""Replaces an If whose condition is known by the branch that it takes.

Exporters write an If for `squeeze(dim)` and for tests of a rank. Its branches then give different
shapes, which TensorRT's conditionals don't allow.
"""

from trt_fuse.graph_passes.ir import dims
from trt_fuse.graph_passes.ir.graph import Graph, Node, Value
from trt_fuse.graph_passes.ir.writer import Writer
from trt_fuse.graph_passes.repairs.profile_shapes import ProfileShapes
from trt_fuse.graph_passes.repairs.rule import Fix, rewrite, rule


@rule("settled_if", ["If"])
def settled_if(graph: Graph, node: Node, profile: ProfileShapes) -> Fix | None:
    names = [attribute.name for attribute in node.proto.attribute if attribute.HasField("g")]
    branches = dict(zip(names, node.bodies, strict=True))
    if branches.keys() != {"then_branch", "else_branch"} or len(node.inputs) != 1:
        return None
    if any(len(body.results) != len(node.outputs) for body in node.bodies):
        return None
    inside = node.nested_nodes()
    has_one_shape = all(
        a.shape is not None and b.shape is not None and not dims.conflict(a.shape, b.shape)
        for a, b in zip(*(body.results for body in node.bodies), strict=True)
    )
    if has_one_shape and not any(inner.fault for inner in inside):
        return None
    condition = profile.number(graph, node.inputs[0])
    if condition is None:
        return None
    taken = "then_branch" if condition else "else_branch"

    def write(writer: Writer) -> list[Value]:
        return writer.inline(branches[taken], writer.initializers(branches[taken]))

    summary = f"always takes its {taken}. Replaced it by that branch."
    return rewrite(graph, node, summary, write, also=inside)
