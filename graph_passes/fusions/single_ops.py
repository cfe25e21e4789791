"""What the opt-in fusions share: each stands for one op that TensorRT has a good kernel for."""

from collections.abc import Callable, Collection, Iterator

from trt_fuse.graph_passes.canonical.attention import attention_nodes
from trt_fuse.graph_passes.fusion import Decline, Site, attempt
from trt_fuse.graph_passes.ir import dims
from trt_fuse.graph_passes.ir.graph import DOMAIN, Graph, Node, Value
from trt_fuse.graph_passes.ir.order import given_names
from trt_fuse.graph_passes.pointwise.candidates import shape_tensors


def match_each(
    graph: Graph, is_wanted: Callable[[Node], bool], site_of: Callable[[Node], Site | None]
) -> Iterator[Site | Decline]:
    """Passes over what TensorRT folds or computes on the host, and declines attention."""
    nodes = [node for node in graph.nodes if not node.fault and is_wanted(node)]
    if not nodes:
        return
    constants, shapes = _constants(graph), shape_tensors(graph)
    hearts = attention_nodes(graph, constants)
    for node in nodes:
        result = node.output
        if result in constants or result in shapes or not (result.readers or result.escapes):
            continue
        if heart := hearts.get(node):
            reason = f"it is part of the attention at {heart.label!r}, which TensorRT fuses whole"
            yield Decline(node, "attention", reason)
        elif any(value.made_by("DequantizeLinear") for value in node.inputs):
            yield Decline(node, "dtype", "it reads a quantized tensor, which TensorRT keeps narrow")
        else:
            yield from attempt(site_of, node)


def in_attention(graph: Graph) -> Collection[Node]:
    return attention_nodes(graph, _constants(graph))


def known_shape(node: Node, value: Value, ranks: range) -> dims.Shape:
    if value.shape is None or value.rank not in ranks:
        reason = f"the rank of {value.name!r} is {'unknown' if value.rank is None else value.rank}"
        raise Decline(node, "shape", f"{reason}, not {ranks[0]} to {ranks[-1]}")
    return value.shape


def _constants(graph: Graph) -> Collection[Value]:
    """Weights, and all that follows from them alone."""
    found = {graph.values[tensor.name] for tensor in graph.proto.initializer}
    if graph.parent is not None:
        own = set(given_names(graph.proto))
        outer = (v for name, v in graph.values.items() if not v.producer and name not in own)
        found.update(value for value in outer if _is_outer_weight(graph.parent, value.name))
    for node in graph.nodes:
        given = [value for value in (*node.inputs, *node.captures) if value.name]
        is_computed = node.domain == DOMAIN or node.op.startswith("Random")
        if not is_computed and all(value in found or value.constant is not None for value in given):
            found.update(node.outputs)
    return found


def _is_outer_weight(graph: Graph, name: str) -> bool:
    if producer := graph.values[name].producer:
        return producer.op == "Constant"
    if any(value.name == name for value in graph.proto.input):
        return False
    is_own = graph.parent is None or name in given_names(graph.proto)
    return is_own or (graph.parent is not None and _is_outer_weight(graph.parent, name))
