"""Which nodes of a graph may join a group. TensorRT must keep its constants and shapes."""

import math
from collections.abc import Iterator

from trt_fuse.graph_passes.fusion import Decline
from trt_fuse.graph_passes.ir import dtypes
from trt_fuse.graph_passes.ir.folding import MAX_ELEMENTS
from trt_fuse.graph_passes.ir.graph import Graph, Node, Value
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


def candidates(graph: Graph) -> Iterator[Node | Decline]:
    """Each elementwise node in order, or why it can't join. What TensorRT folds is passed over."""
    shapes, constants = shape_tensors(graph), _constants(graph)
    for node in graph.nodes:
        if node.op not in ops.OPS or not node.outputs:
            continue
        result, is_needed = node.output, node.op in ops.UNPARSABLE
        # TensorRT can't fold what it has no type for.
        is_folded = result in constants and result.dtype not in dtypes.UNSIGNED
        if is_needed and result in shapes:
            yield Decline(node, "shape", "its result decides a shape, which no plugin's can")
        elif is_needed or not (is_folded or result in shapes or result.data is not None):
            try:
                ops.require_supported(node, graph.context.opset)
            except Decline as decline:
                yield decline
            else:
                yield node


def is_inlined(node: Node, operand: Value) -> bool:
    """Whether the operand becomes a literal. One that would add an axis must stay a tensor."""
    if operand.scalar is None:
        return False
    others = (value for value in ops.operands(node) if value.name and value.scalar is None)
    return any((value.rank or 0) >= (operand.rank or 0) for value in others)


def _constants(graph: Graph) -> set[Value]:
    found = {graph.values[tensor.name] for tensor in graph.proto.initializer}
    for node in graph.nodes:
        given = [value for value in (*ops.operands(node), *node.captures) if value.name]
        is_computed = node.op in ops.UNPARSABLE or node.op.startswith("Random")
        if not is_computed and all(value in found or value.constant is not None for value in given):
            found.update(node.outputs)
    return found


def shape_tensors(graph: Graph) -> set[Value]:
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
