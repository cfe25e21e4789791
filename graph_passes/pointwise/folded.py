"""The tensors that TensorRT folds, or computes on the host. No plugin should write one."""

import math

from trt_fuse.graph_passes.ir.folding import MAX_ELEMENTS
from trt_fuse.graph_passes.ir.graph import DOMAIN, Graph, Node, Value
from trt_fuse.graph_passes.pointwise import ops

# The inputs whose values TensorRT needs on the host, where no plugin's output can be.
_SHAPE_OPERANDS = {
    **dict.fromkeys(("ConstantOfShape", "Loop"), (0,)),
    **dict.fromkeys(("Expand", "OneHot", "Reshape", "Split", "Tile", "TopK"), (1,)),
    **dict.fromkeys(("Squeeze", "Unsqueeze", "Upsample"), (1,)),
    "NonMaxSuppression": (2,),
    "Pad": (1, 3),
    "Range": (0, 1, 2),
    "Resize": (1, 2, 3),
    "Slice": (1, 2, 3, 4),
}


def constant_tensors(graph: Graph) -> set[Value]:
    """Returns the weights, and every tensor that is computed from weights alone."""
    found = {graph.values[tensor.name] for tensor in graph.proto.initializer}
    found.update(value for value in graph.captured if _is_weight(*graph.origin(value)))
    for node in graph.nodes:
        given = [value for value in (*ops.operands(node), *node.captures) if value.name]
        if _can_fold(node) and all(value in found or value.constant is not None for value in given):
            found.update(node.outputs)
    return found


def _can_fold(node: Node) -> bool:
    return not (node.domain == DOMAIN or node.op in ops.UNPARSABLE or node.op.startswith("Random"))


def _is_weight(graph: Graph, value: Value) -> bool:
    if value.producer:
        return value.producer.op == "Constant"
    return all(given.name != value.name for given in graph.proto.input)


def shape_tensors(graph: Graph) -> set[Value]:
    """Returns the small tensors that decide a shape, which TensorRT computes on the host."""
    in_bodies = (value for body in graph.bodies for value in shape_tensors(body))
    found = {graph.values[v.name] for v in in_bodies if not v.producer and v.name in graph.values}
    for node in reversed(graph.nodes):
        given = map(node.input, _SHAPE_OPERANDS.get(node.op, ()))
        found.update(value for value in given if value is not None)
        if node.op not in ("Shape", "Size") and not found.isdisjoint(node.outputs):
            found.update(filter(_may_be_small, ops.operands(node)))
    return found


def _may_be_small(value: Value) -> bool:
    sizes = [size for size in value.shape or () if isinstance(size, int)]
    return math.prod(sizes) <= MAX_ELEMENTS and (len(sizes) == value.rank or (value.rank or 0) < 2)
