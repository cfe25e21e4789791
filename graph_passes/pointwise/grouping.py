"""Merges neighbouring nodes into groups, for as long as one kernel can compute each."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from trt_fuse.graph_passes.fusions.compiled_node import BOUNDARY_TYPES
from trt_fuse.graph_passes.ir import dims
from trt_fuse.graph_passes.ir.graph import Graph, Node, Value
from trt_fuse.graph_passes.match.site import Code, Decline
from trt_fuse.graph_passes.pointwise import ops
from trt_fuse.graph_passes.pointwise.candidates import is_inlined
from trt_fuse.graph_passes.pointwise.contraction import Contraction

MAX_INPUTS, MAX_OUTPUTS = 8, 4
MAX_NODES = 256  # compile time grows with each, and the gain doesn't


@dataclass(frozen=True, eq=False)
class Group:
    """The nodes of one kernel. All outputs have one shape, which is the inputs' broadcast shape."""

    nodes: frozenset[Node]
    inputs: frozenset[Value]
    outputs: frozenset[Value]
    # Why it didn't merge with a neighbour, if it had one.
    obstacle: Decline | None = None

    @property
    def is_needed(self) -> bool:
        return any(node.op in ops.UNPARSABLE for node in self.nodes)


def shape_sources(nodes: Sequence[Node]) -> dict[Value, Value]:
    """Maps results of `nodes` to earlier tensors of the same shape, for Shape and Size to read."""
    substitutes: dict[Value, Value] = {}
    results = {node.output for node in nodes}
    for node in nodes:
        alike = (value for value in ops.operands(node) if value.shape == node.output.shape)
        sources = (substitutes.get(value) if value in results else value for value in alike)
        if substitute := next(filter(None, sources), None):
            substitutes[node.output] = substitute
    return substitutes


def groups_of(
    graph: Graph, nodes: Sequence[Node], substitutes: Mapping[Value, Value]
) -> list[Group]:
    """Partitions `nodes`. No path leaves a group and comes back, even through other groups."""
    grouping = _Grouping(graph, nodes, substitutes)
    # Types that no plugin takes merge first. The last sweep finds readers that merged meanwhile.
    grouping.sweep(lambda value: value.dtype not in BOUNDARY_TYPES)
    grouping.sweep(lambda _: True)
    grouping.sweep(lambda _: True)
    return list(grouping.groups())


class _Grouping:
    def __init__(
        self, graph: Graph, nodes: Sequence[Node], substitutes: Mapping[Value, Value]
    ) -> None:
        self._nodes = nodes
        self._readers = {
            value: value.readers if value in substitutes else list(value.outputs)
            for value in (node.output for node in nodes)
        }
        self._graph = Contraction(len(graph.nodes), _edges(graph))
        self._vertex = {node: node.position for node in nodes}
        self._groups = {node.position: _alone(node) for node in nodes}
        self._obstacles: dict[Node, Decline] = {}

    def sweep(self, through: Callable[[Value], bool]) -> None:
        """Merges each node with its readers, from last to first, so that it joins all at once."""
        for node in reversed(self._nodes):
            readers = [reader for reader in self._readers[node.output] if reader in self._vertex]
            if through(node.output) and not self._merge([node, *readers]) and len(readers) > 1:
                for reader in readers:
                    self._merge([node, reader])

    def groups(self) -> Iterator[Group]:
        for node in self._nodes:
            if group := self._groups.pop(self._vertex[node], None):
                yield Group(group.nodes, group.inputs, group.outputs, self._obstacles.get(node))

    def _merge(self, nodes: Collection[Node]) -> bool:
        parts = {self._vertex[node]: self._groups[self._vertex[node]] for node in nodes}
        if len(parts) == 1:
            return True
        merged = self._union(parts.values())
        exceeded = _limit_exceeded(merged)
        vertex = None if exceeded else self._graph.merge(parts)
        if vertex is None:
            code, cause = exceeded or ("cycle", "may need its own result, by way of other nodes")
            reason = f"a group of it and its neighbours {cause}"
            self._obstacles.update((node, Decline(node, code, reason)) for node in nodes)
            return False
        for gone in parts.keys() - {vertex}:
            self._vertex.update(dict.fromkeys(self._groups.pop(gone).nodes, vertex))
        self._groups[vertex] = merged
        return True

    def _union(self, parts: Collection[Group]) -> Group:
        nodes = frozenset[Node]().union(*(part.nodes for part in parts))
        inputs = (value for part in parts for value in part.inputs if value.producer not in nodes)
        outputs = (
            value
            for part in parts
            for value in part.outputs
            if value.escapes
            or not self._readers[value]
            or any(reader not in nodes for reader in self._readers[value])
        )
        return Group(nodes, frozenset(inputs), frozenset(outputs))


def _alone(node: Node) -> Group:
    inputs = (value for value in ops.operands(node) if value.name and not is_inlined(node, value))
    return Group(frozenset([node]), frozenset(inputs), frozenset([node.output]))


def _limit_exceeded(group: Group) -> tuple[Code, str] | None:
    for things, noun, most in (
        (group.inputs, "inputs", MAX_INPUTS),
        (group.outputs, "outputs", MAX_OUTPUTS),
        (group.nodes, "nodes", MAX_NODES),
    ):
        if len(things) > most:
            return "limit", f"would have over {most} {noun}"
    if len(shapes := {value.shape for value in group.outputs}) > 1:
        listed = " and ".join(sorted(map(dims.describe, shapes)))
        return "shape", f"would write shapes that aren't known to be equal: {listed}"
    return None


def _edges(graph: Graph) -> Iterator[tuple[int, int]]:
    for node in graph.nodes:
        for value in (*node.inputs, *node.captures):
            if value.producer is not None:
                yield value.producer.position, node.position
