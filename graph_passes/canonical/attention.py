"""Finds attention, which TensorRT runs as one kernel so long as no plugin stands in it.

It errs on the side of finding: a node that is wrongly spared only stays with TensorRT.
"""

from collections.abc import Callable, Collection, Iterable

from trt_fuse.graph_passes.canonical.patterns import CASTS, RESHAPES
from trt_fuse.graph_passes.ir import dtypes
from trt_fuse.graph_passes.ir.graph import Graph, Node, Value

_PRODUCTS = ("MatMul", "Einsum")
_WHOLE = ("Attention", "com.microsoft.MultiHeadAttention", "com.microsoft.GroupQueryAttention")
_LAYOUT = frozenset((*CASTS, *RESHAPES, "Transpose"))
# Scales, masks and caps, and on the way in also rotary embeddings, caches and repeated heads.
_GLUE = _LAYOUT | {
    *("Add", "Sub", "Mul", "Div", "Neg", "Where", "Tanh", "Max", "Min", "Clip", "ReduceMax"),
    *("Concat", "Expand", "Gather", "Slice", "Split", "Tile", "Dropout", "RotaryEmbedding"),
    *("QuantizeLinear", "DequantizeLinear"),
}
_MAX_NODES = 64  # of one walk, which keeps the cost of a node constant


def attention_nodes(graph: Graph, constants: Collection[Value]) -> dict[Node, Node]:
    """For each node that is part of an attention, the Softmax or Attention node at its heart."""

    def products(nodes: Iterable[Node]) -> list[Node]:
        return [n for n in nodes if n.op in _PRODUCTS and not _is_projection(n, constants)]

    hearts: dict[Node, Node] = {}
    for heart in graph.nodes:
        if heart.op in _WHOLE:
            members = [heart, *_around([heart], [heart])]
        elif heart.op == "Softmax":
            before, after = _walk([heart], _sources, _GLUE), _walk([heart], _readers, _GLUE)
            scores, mixes = products(before), products(after)
            if not scores or not mixes:
                continue
            between = [node for node in before if node.op in _GLUE]
            members = [heart, *scores, *mixes, *between, *_around([*scores, *mixes], mixes)]
        else:
            continue
        for node in members:
            hearts.setdefault(node, heart)
    return hearts


def _is_projection(product: Node, constants: Collection[Value]) -> bool:
    weight = product.inputs[-1]
    return weight in constants and weight.rank == 2


def _around(first: list[Node], last: list[Node]) -> list[Node]:
    """What splits the heads before `first`, and joins them after `last`."""
    feeding = (node for start in first for node in _walk([start], _sources, _GLUE))
    following = (node for node in _walk(last, _readers, _LAYOUT) if node.op in _LAYOUT)
    return [*(node for node in feeding if node.op in _GLUE), *following]


def _walk(
    starts: list[Node], neighbours: Callable[[Node], Iterable[Node]], through: Collection[str]
) -> list[Node]:
    """The nearest nodes that can be reached by way of `through` ops, and those that end the way."""
    reached = list(starts)
    for index, node in enumerate(reached):
        if index < len(starts) or node.op in through:
            for other in neighbours(node):
                if len(reached) >= _MAX_NODES:
                    return reached[len(starts) :]
                if other not in reached:
                    reached.append(other)
    return reached[len(starts) :]


def _sources(node: Node) -> Iterable[Node]:
    data = (value for value in node.inputs if value.dtype not in (*dtypes.INDICES, dtypes.BOOL))
    return (value.producer for value in data if value.producer and value.data is None)


def _readers(node: Node) -> Iterable[Node]:
    return (reader for value in node.outputs for reader in value.readers)
