"""Rewrites the nodes that ONNX Runtime can't evaluate as they are defined."""

import onnx

from trt_fuse.builder.checks.modelopt_fp8 import define_fp8_ops
from trt_fuse.graph_passes.io.model_io import Model
from trt_fuse.graph_passes.io.proto_walk import model_nodes
from trt_fuse.graph_passes.ir.graph import Graph, Node
from trt_fuse.graph_passes.repairs.driver import repair_for_tensorrt
from trt_fuse.graph_passes.repairs.function_body import inline_body
from trt_fuse.graph_passes.repairs.profile_shapes import ProfileShapes
from trt_fuse.graph_passes.repairs.rule import Decline, Fix, rule


def fill_gaps(widened: Model) -> Model:
    """Takes a model that was widened to FP32, which it may edit, and returns the one to run."""
    if any(map(_is_unusual_attention, model_nodes(widened.proto))):
        widened = repair_for_tensorrt(widened, rules=[_attention_as_defined]).model
    define_fp8_ops(widened.proto)
    return widened


def _is_unusual_attention(node: onnx.NodeProto) -> bool:
    """Its kernel gives masked scores a finite value, and refuses a mask shorter than the keys."""
    gives_scores = any(node.output[3:])
    may_pad_its_mask = any(node.input[3:4]) and any(node.input[6:])
    return node.op_type == "Attention" and not node.domain and (gives_scores or may_pad_its_mask)


@rule("reference", ["Attention"])
def _attention_as_defined(graph: Graph, node: Node, _: ProfileShapes) -> Fix | Decline | None:
    return inline_body(graph, node, "is unusual") if _is_unusual_attention(node.proto) else None
