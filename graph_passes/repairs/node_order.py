"""Sorts nodes that are listed before the nodes that they read from."""

from collections.abc import Iterator
from functools import partial

from trt_fuse.graph_passes.ir.graph import Graph
from trt_fuse.graph_passes.ir.order import arrange
from trt_fuse.graph_passes.repairs.rule import Fix, GraphRule


def _check(graph: Graph) -> Iterator[tuple[str, Fix]]:
    ordered = [node.proto for node in graph.nodes]
    listed = zip(graph.nodes, graph.proto.node, strict=True)
    if moved := next((node for node, proto in listed if node.proto is not proto), None):
        description = f"The nodes of graph {graph.proto.name!r} were out of order. Sorted them."
        yield moved.label, Fix(description, partial(arrange, graph.proto.node, ordered))


RULE = GraphRule("node_order", _check)
