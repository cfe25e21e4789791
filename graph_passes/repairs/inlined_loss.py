"""Restores a mean SoftmaxCrossEntropyLoss that ONNX Runtime replaced by its function body.

The body builds as it is, but the loss fusions don't match it.
"""

import numpy as np

from trt_fuse.graph_passes.ir import dtypes
from trt_fuse.graph_passes.ir.graph import Graph, Node, Value
from trt_fuse.graph_passes.ir.loss_nodes import SOFTMAX_LOSS
from trt_fuse.graph_passes.ir.writer import Writer
from trt_fuse.graph_passes.match.patterns import (
    Pattern,
    constant,
    either,
    find,
    number,
    op,
    scalar,
    tensor,
)
from trt_fuse.graph_passes.repairs.profile_shapes import ProfileShapes
from trt_fuse.graph_passes.repairs.rule import Fix, rewrite, rule

_FIRST_OPSET_WITH_BODY = 13


def _on_class_axis(op_type: str, *operands: Pattern) -> Pattern:
    return op(op_type, *operands, where=lambda n: n.axes == (1,) or n.attrs.get("axis") == 1)


def _total(operand: Pattern) -> Pattern:
    return op("ReduceSum", operand, where=lambda node: node.output.shape == ())


_LABELS = _on_class_axis("Unsqueeze", tensor("labels"))
_AS_INT64 = op("Cast", _LABELS, where=lambda node: node.output.dtype == dtypes.INT64)
_IS_IGNORED = op("Equal", either(_LABELS, _AS_INT64), scalar("ignore_index"))
_KEEP_TWO_AXES = constant("", lambda shape: np.asarray(shape.constant).tolist() == [0, 0, -1])
_FLAT_LOG_PROBS = _on_class_axis("LogSoftmax", op("Reshape", tensor("scores"), _KEEP_TWO_AXES))
_LOG_PROBS = op("Reshape", _FLAT_LOG_PROBS, tensor("shape"), name="log_probs")
_INDICES = op("Where", tensor("ignored"), op("Sub", _LABELS, _LABELS), _LABELS)
_GATHERED = _on_class_axis("GatherElements", _LOG_PROBS, _INDICES)
_PICKED = op("Where", tensor("ignored"), number(0), _GATHERED)
_ROWS = _on_class_axis("Squeeze", op("Slice", op("Neg", _PICKED), number(0), number(1), number(1)))
_COUNTED = op("Where", _on_class_axis("Squeeze", tensor("ignored")), number(0), number(1))
_MEAN = op("Div", _total(op("Mul", _ROWS, _COUNTED)), _total(_COUNTED))


@rule("inlined_loss", ["Div"])
def inlined_loss(graph: Graph, node: Node, _: ProfileShapes) -> Fix | None:
    match = find(_MEAN, node.output)
    mask = match and find(_IS_IGNORED, match["ignored"], labels=match["labels"])
    if match is None or mask is None or graph.context.opset < _FIRST_OPSET_WITH_BODY:
        return None
    scores, labels, ignored = match["scores"], match["labels"], mask["ignore_index"].scalar
    if scores.shape is None or match["log_probs"].shape != scores.shape:
        return None
    if scores.dtype != node.output.dtype or labels.dtype not in dtypes.INDICES:
        return None

    def write(writer: Writer) -> list[Value]:
        return [writer.op(SOFTMAX_LOSS, scores, labels, ignore_index=ignored)]

    found = f"ends the function body of a {SOFTMAX_LOSS}"
    return rewrite(graph, node, f"{found}. Restored that node, so that it can be fused.", write)
