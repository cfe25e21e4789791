"""Writes out a loss whose operands PyTorch accepts and ONNX doesn't."""

from functools import partial

from trt_fuse.graph_passes.ir import dtypes, loss_nodes
from trt_fuse.graph_passes.ir.graph import Graph, Node
from trt_fuse.graph_passes.repairs.profile_shapes import ProfileShapes
from trt_fuse.graph_passes.repairs.rule import Fix, Stage, rule


@rule("loss_operands", loss_nodes.LOSS_OPS, Stage.VALID_ONNX)
def loss_operands(graph: Graph, node: Node, profile: ProfileShapes) -> Fix | None:
    scores, labels, weights = node.inputs[0], node.inputs[1], node.input(2)
    if labels.dtype in dtypes.FLOATS:
        fault = "float labels, which ONNX doesn't allow. Read them as class probabilities"
    elif weights and scores.dtype and weights.dtype not in (scores.dtype, dtypes.UNKNOWN):
        fault = "weights of another type than its scores. Converted them"
    else:
        return None
    description = f"Node {node.label!r} ({node.op}) has {fault}, as PyTorch does."
    return Fix(description, partial(loss_nodes.write_out, graph, node))
