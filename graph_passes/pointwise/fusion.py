r"""Connected elementwise ops, as one generated kernel.

 x   bias
  \  /
  Add                    x  bias  y
 /   \                    \  |   /
|  Sigmoid  y     =>    CompiledKernel
 \   /     /                 |
  Mul --- Sub
"""

from collections.abc import Collection, Iterator, Mapping
from functools import partial

import onnx

from trt_fuse.graph_passes.fusions import compiled_node
from trt_fuse.graph_passes.ir import dtypes
from trt_fuse.graph_passes.ir.graph import Graph, Node, Value
from trt_fuse.graph_passes.ir.writer import Writer
from trt_fuse.graph_passes.match.site import Decline, Site
from trt_fuse.graph_passes.pointwise import ops
from trt_fuse.graph_passes.pointwise.candidates import candidates, is_inlined
from trt_fuse.graph_passes.pointwise.grouping import MAX_INPUTS, Group, groups_of, shape_sources
from trt_fuse.graph_passes.pointwise.structure import canonical

NAME = "pointwise"
NEEDED = "pointwise_needed"  # only the groups without which TensorRT can't parse the model

_MOVES = ("Cast", "CastLike", "Identity")
_ROUNDS = 3  # leaving nodes out can bring other tensors to a boundary, but seldom does


def is_unparsable(node: onnx.NodeProto) -> bool:
    return node.op_type in ops.UNPARSABLE and node.domain in ("", "ai.onnx")


def choice_of(plugin: onnx.NodeProto) -> str:
    """Returns `pointwise_needed` if that fusion would create this node, else `pointwise`."""
    return NEEDED if any(map(is_unparsable, compiled_node.definition_of(plugin).node)) else NAME


def _match_needed(graph: Graph) -> Iterator[Site | Decline]:
    if any(node.op in ops.UNPARSABLE for node in graph.nodes):
        for found in _match(graph):
            if found.anchor.op in ops.UNPARSABLE:
                yield found


def _match(graph: Graph) -> Iterator[Site | Decline]:
    findings = list(candidates(graph))
    yield from (found for found in findings if isinstance(found, Decline))
    nodes = [found for found in findings if isinstance(found, Node)]
    substitutes = shape_sources(nodes)
    for rounds_left in reversed(range(_ROUNDS)):
        groups = groups_of(graph, nodes, substitutes)
        left_out = {d.anchor: d for group in groups for d in _at_a_narrow_boundary(group)}
        yield from sorted(left_out.values(), key=lambda decline: decline.anchor.position)
        if not left_out or not rounds_left:
            break
        nodes = [node for node in nodes if node not in left_out]
    for group in groups:
        if len(group.inputs) > MAX_INPUTS:
            (alone,) = group.nodes
            yield Decline(alone, "limit", f"it has over {MAX_INPUTS} inputs")
        elif _is_worthwhile(group) and group.nodes.isdisjoint(left_out):
            yield _site(group, substitutes)
        elif group.obstacle is not None and group.obstacle.anchor not in left_out:
            yield group.obstacle


def _at_a_narrow_boundary(group: Group) -> Iterator[Decline]:
    """Declines the nodes around inputs and outputs of a type that no plugin takes.

    Those need a Cast, and that extra pass over memory only pays for an op that TensorRT lacks.
    """
    if group.is_needed or not _is_worthwhile(group):
        return
    for boundary in sorted(_narrow(group.inputs | group.outputs), key=lambda value: value.name):
        reason = (
            f"{boundary.name!r} is {dtypes.name(boundary.dtype)}, which no plugin takes or gives"
        )
        reached, pending = {boundary}, [boundary]
        while pending:
            value = pending.pop()
            for node in (n for n in group.nodes if value in (n.output, *ops.operands(n))):
                yield Decline(node, "dtype", reason)
                new = _narrow([node.output, *ops.operands(node)]) - reached
                reached |= new
                pending += new


def _narrow(values: Collection[Value]) -> set[Value]:
    return {v for v in values if v.name and v.dtype not in compiled_node.BOUNDARY_TYPES}


def _is_worthwhile(group: Group) -> bool:
    """Whether the group has several ops, or one that TensorRT lacks (as older ones do Swish)."""
    work = [node.op for node in group.nodes if node.op != "Identity"]
    return group.is_needed or "Swish" in work or (len(work) > 1 and not {*work} <= {*_MOVES})


def _site(group: Group, substitutes: Mapping[Value, Value]) -> Site:
    nodes = sorted(group.nodes, key=lambda node: node.position)
    anchor = next((node for node in nodes if node.op in ops.UNPARSABLE), nodes[-1])
    placed = canonical(nodes, group.outputs, is_inlined)
    structure = placed.structure

    def rewrite(writer: Writer, _: bool) -> Node:
        inputs = list(map(partial(_carried, writer), placed.inputs, structure.input_types))
        function = structure.to_function(writer.opset)
        plugin = compiled_node.add_compiled(writer, NAME, function, inputs)
        for value in (node.output for node in nodes):
            if value in substitutes and value not in placed.outputs:
                writer.move_shape_readers(value, substitutes[value])
        for old, new in zip(placed.outputs, plugin.outputs, strict=True):
            writer.replace(old, writer.cast(new, old.dtype))
        return plugin

    return Site(anchor, nodes, placed.inputs, placed.outputs, rewrite)


def _carried(writer: Writer, value: Value, carrier: int) -> Value:
    """Casts an input to the plugin's type. Converts a constant now: TensorRT may lack its type."""
    if value.dtype != carrier and value.constant is not None:
        return writer.constant(value.constant.astype(dtypes.to_numpy(carrier)), carrier)
    return writer.cast(value, carrier)


EVERY_GROUP = compiled_node.compiled_fusion(NAME, _match)
NEEDED_GROUPS = compiled_node.compiled_fusion(NAME, _match_needed)
