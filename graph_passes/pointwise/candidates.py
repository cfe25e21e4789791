"""Chooses the nodes that may join a pointwise group. Constants and shapes stay with TensorRT."""

from collections.abc import Iterator

from trt_fuse.graph_passes.ir import dtypes
from trt_fuse.graph_passes.ir.graph import Graph, Node, Value
from trt_fuse.graph_passes.match.site import Decline
from trt_fuse.graph_passes.pointwise import ops
from trt_fuse.graph_passes.pointwise.folded import constant_tensors, shape_tensors


def candidates(graph: Graph) -> Iterator[Node | Decline]:
    """Yields each elementwise node, or why it can't join a group. Skips what TensorRT folds."""
    shapes, constants = shape_tensors(graph), constant_tensors(graph)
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
