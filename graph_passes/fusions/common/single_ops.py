"""What the fusions of a single op share. They are opt-in, as TensorRT runs each op well."""

from collections.abc import Callable, Collection, Iterator

from trt_fuse.graph_passes.ir import dims
from trt_fuse.graph_passes.ir.graph import Graph, Node, Value
from trt_fuse.graph_passes.ir.quantize_ops import DEQUANTIZE
from trt_fuse.graph_passes.match.attention import attention_nodes
from trt_fuse.graph_passes.match.site import Decline, Site, attempt
from trt_fuse.graph_passes.pointwise.folded import constant_tensors, shape_tensors


def match_each(
    graph: Graph, is_wanted: Callable[[Node], bool], site_of: Callable[[Node], Site | None]
) -> Iterator[Site | Decline]:
    """Matches each wanted node, except those that TensorRT folds or fuses into attention."""
    nodes = [node for node in graph.nodes if not node.fault and is_wanted(node)]
    if not nodes:
        return
    constants, shapes = constant_tensors(graph), shape_tensors(graph)
    anchor_by_node = attention_nodes(graph, constants)
    for node in nodes:
        result = node.output
        if result in constants or result in shapes or not (result.readers or result.escapes):
            continue
        if anchor := anchor_by_node.get(node):
            reason = f"it is part of the attention at {anchor.label!r}, which TensorRT fuses whole"
            yield Decline(node, "attention", reason)
        elif any(value.made_by(*DEQUANTIZE) for value in node.inputs):
            yield Decline(node, "dtype", "it reads a quantized tensor, which TensorRT keeps narrow")
        else:
            yield from attempt(site_of, node)


def in_attention(graph: Graph) -> Collection[Node]:
    return attention_nodes(graph, constant_tensors(graph))


def known_shape(node: Node, value: Value, ranks: range) -> dims.Shape:
    if value.shape is None or value.rank not in ranks:
        reason = f"the rank of {value.name!r} is {'unknown' if value.rank is None else value.rank}"
        raise Decline(node, "shape", f"{reason}, not {ranks[0]} to {ranks[-1]}")
    return value.shape
