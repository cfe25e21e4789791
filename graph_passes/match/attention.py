"""Finds the nodes of attention, which TensorRT fuses only if no plugin is among them.

It prefers false positives, which merely leave a node to TensorRT.
"""

from collections import deque
from collections.abc import Callable, Collection, Iterable

from trt_fuse.graph_passes.ir import dtypes
from trt_fuse.graph_passes.ir.graph import Graph, Node, Value
from trt_fuse.graph_passes.ir.quantize_ops import DEQUANTIZE, QUANTIZE
from trt_fuse.graph_passes.match.walks import CASTS, RESHAPES

_PRODUCTS = ("MatMul", "Einsum")
_ATTENTION_OPS = (
    "Attention",
    "com.microsoft.MultiHeadAttention",
    "com.microsoft.GroupQueryAttention",
)
_LAYOUT = frozenset((*CASTS, *RESHAPES, "Transpose"))
# Scaling, masking and soft-capping, and before the products also RoPE, KV caches and grouped heads.
_AROUND_PRODUCTS = _LAYOUT | {
    *("Add", "Sub", "Mul", "Div", "Neg", "Where", "Tanh", "Max", "Min", "Clip", "ReduceMax"),
    *("Concat", "Expand", "Gather", "Slice", "Split", "Tile", "Dropout", "RotaryEmbedding"),
    *(*QUANTIZE, *DEQUANTIZE, "Sum", "Pad", "Trilu"),
}

AnchorByNode = dict[Node, Node]


def attention_nodes(graph: Graph, constants: Collection[Value]) -> AnchorByNode:
    """Maps each node of an attention to its anchor: the softmax or the Attention node."""
    products = {n: n for n in graph.nodes if n.op in _PRODUCTS and not _is_projection(n, constants)}
    between = (
        _walk(products, _readers, _AROUND_PRODUCTS).keys()
        & _walk(products, _sources, _AROUND_PRODUCTS).keys()
    )
    softmaxes = {node: node for node in graph.nodes if node in between and _is_softmax(node)}
    whole = {node: node for node in graph.nodes if node.op in _ATTENTION_OPS}

    before, after = (
        _walk(softmaxes, _sources, _AROUND_PRODUCTS),
        _walk(softmaxes, _readers, _AROUND_PRODUCTS),
    )
    scores = {node: anchor for node, anchor in before.items() if node in products}
    contexts = {node: anchor for node, anchor in after.items() if node in products}
    splitting = _only(
        _AROUND_PRODUCTS, _walk(whole | scores | contexts, _sources, _AROUND_PRODUCTS)
    )
    joining = _only(_LAYOUT, _walk(whole | contexts, _readers, _LAYOUT))
    return (
        joining
        | splitting
        | _only(_AROUND_PRODUCTS, before)
        | contexts
        | scores
        | softmaxes
        | whole
    )


def _is_projection(product: Node, constants: Collection[Value]) -> bool:
    weight = product.inputs[-1]
    return weight in constants and weight.rank == 2


def _is_softmax(node: Node) -> bool:
    """Whether the node is a Softmax, or the Exp of a decomposed one."""
    is_summed = node.op == "Exp" and any(reader.op == "ReduceSum" for reader in _readers(node))
    return is_summed or node.op == "Softmax"


def _only(ops: Collection[str], anchor_by_node: AnchorByNode) -> AnchorByNode:
    return {node: anchor for node, anchor in anchor_by_node.items() if node.op in ops}


def _walk(
    starts: AnchorByNode, neighbours: Callable[[Node], Iterable[Node]], through: Collection[str]
) -> AnchorByNode:
    """Maps each node that is reached through `through` ops to the anchor of its nearest start.

    All starts share one breadth-first search, so a mask that every layer reads is visited once.
    """
    reached: AnchorByNode = {}
    pending = deque(starts.items())
    while pending:
        node, anchor = pending.popleft()
        for other in neighbours(node):
            if other not in reached:
                reached[other] = anchor
                if other.op in through:
                    pending.append((other, anchor))
    return reached


def _sources(node: Node) -> Iterable[Node]:
    data = (value for value in node.inputs if value.dtype not in (*dtypes.INDICES, dtypes.BOOL))
    return (value.producer for value in data if value.producer and value.data is None)


def _readers(node: Node) -> Iterable[Node]:
    return (reader for value in node.outputs for reader in value.readers)
