"""Finds attention, which TensorRT runs as one kernel so long as no plugin stands in it.

It errs on the side of finding: a node that is wrongly spared only stays with TensorRT.
"""

from collections import deque
from collections.abc import Callable, Collection, Iterable

from trt_fuse.graph_passes.ir import dtypes
from trt_fuse.graph_passes.ir.graph import Graph, Node, Value
from trt_fuse.graph_passes.ir.quantize_ops import DEQUANTIZE, QUANTIZE
from trt_fuse.graph_passes.match.walks import CASTS, RESHAPES

_PRODUCTS = ("MatMul", "Einsum")
_WHOLE = ("Attention", "com.microsoft.MultiHeadAttention", "com.microsoft.GroupQueryAttention")
_LAYOUT = frozenset((*CASTS, *RESHAPES, "Transpose"))
# Scales, masks and caps, and on the way in also rotary embeddings, caches and repeated heads.
_GLUE = _LAYOUT | {
    *("Add", "Sub", "Mul", "Div", "Neg", "Where", "Tanh", "Max", "Min", "Clip", "ReduceMax"),
    *("Concat", "Expand", "Gather", "Slice", "Split", "Tile", "Dropout", "RotaryEmbedding"),
    *(*QUANTIZE, *DEQUANTIZE, "Sum", "Pad", "Trilu"),
}

Hearts = dict[Node, Node]


def attention_nodes(graph: Graph, constants: Collection[Value]) -> Hearts:
    """For each node that is part of an attention, the softmax or Attention node at its heart."""
    products = {n: n for n in graph.nodes if n.op in _PRODUCTS and not _is_projection(n, constants)}
    between = _walk(products, _readers, _GLUE).keys() & _walk(products, _sources, _GLUE).keys()
    softmaxes = {node: node for node in graph.nodes if node in between and _is_softmax(node)}
    whole = {node: node for node in graph.nodes if node.op in _WHOLE}

    before, after = _walk(softmaxes, _sources, _GLUE), _walk(softmaxes, _readers, _GLUE)
    scores = {node: heart for node, heart in before.items() if node in products}
    mixes = {node: heart for node, heart in after.items() if node in products}
    splitting = _only(_GLUE, _walk(whole | scores | mixes, _sources, _GLUE))
    joining = _only(_LAYOUT, _walk(whole | mixes, _readers, _LAYOUT))
    return joining | splitting | _only(_GLUE, before) | mixes | scores | softmaxes | whole


def _is_projection(product: Node, constants: Collection[Value]) -> bool:
    weight = product.inputs[-1]
    return weight in constants and weight.rank == 2


def _is_softmax(node: Node) -> bool:
    """One that is spelled out is known by its Exp."""
    is_summed = node.op == "Exp" and any(reader.op == "ReduceSum" for reader in _readers(node))
    return is_summed or node.op == "Softmax"


def _only(ops: Collection[str], hearts: Hearts) -> Hearts:
    return {node: heart for node, heart in hearts.items() if node.op in ops}


def _walk(
    starts: Hearts, neighbours: Callable[[Node], Iterable[Node]], through: Collection[str]
) -> Hearts:
    """What is reached by way of `through` ops, or ends the way, with its nearest start's heart.

    All starts share one walk, so a mask that every layer reads is visited once.
    """
    reached: Hearts = {}
    pending = deque(starts.items())
    while pending:
        node, heart = pending.popleft()
        for other in neighbours(node):
            if other not in reached:
                reached[other] = heart
                if other.op in through:
                    pending.append((other, heart))
    return reached


def _sources(node: Node) -> Iterable[Node]:
    data = (value for value in node.inputs if value.dtype not in (*dtypes.INDICES, dtypes.BOOL))
    return (value.producer for value in data if value.producer and value.data is None)


def _readers(node: Node) -> Iterable[Node]:
    return (reader for value in node.outputs for reader in value.readers)
