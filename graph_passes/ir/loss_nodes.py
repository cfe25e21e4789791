"""ONNX's two loss nodes. TensorRT parses neither, so those that aren't fused are written out."""

from trt_fuse.graph_passes.ir import dims, dtypes, loss_formula
from trt_fuse.graph_passes.ir.graph import Graph, Node, TensorType, Value, require
from trt_fuse.graph_passes.ir.writer import Writer

SOFTMAX_LOSS = "SoftmaxCrossEntropyLoss"
LIKELIHOOD_LOSS = "NegativeLogLikelihoodLoss"
LOSS_OPS = (SOFTMAX_LOSS, LIKELIHOOD_LOSS)


def output_types(node: Node) -> list[TensorType]:
    """Infers a loss node. Unlike ONNX, it accepts the float labels that PyTorch exports."""
    require(len(node.inputs) >= 2 and node.outputs, "scores, labels and an output")
    scores, labels = node.inputs[:2]
    require(scores.dtype in (*dtypes.FLOATS, dtypes.UNKNOWN), "floating-point scores")
    require(
        scores.rank not in (0, 1), f"scores of rank 2 or more, not {dims.describe(scores.shape)}"
    )
    allowed = (*dtypes.INDICES, dtypes.UNKNOWN, *(dtypes.FLOATS if node.op == SOFTMAX_LOSS else ()))
    require(labels.dtype in allowed, f"INT32 or INT64 labels, not {dtypes.name(labels.dtype)}")
    shape = loss_shape(scores, labels, node.input(2), 1, node.attrs.get("reduction", "mean"))
    return [(scores.dtype, shape), (scores.dtype, scores.shape)]


def loss_shape(
    scores: Value, labels: Value, weights: Value | None, axis: int, reduction: str
) -> dims.Shape | None:
    """Checks the operands of a loss against each other, and returns the shape of the loss."""
    require(reduction in loss_formula.REDUCTIONS, f"reduction none, sum or mean, not {reduction!r}")
    is_soft = labels.dtype in dtypes.FLOATS
    require(not is_soft or scores.shape is not None, "scores of a known rank for float labels")
    rows = labels.shape
    if scores.shape is not None:
        rows = dims.without(scores.shape, axis)
        for role, value, shape in (
            ("float labels" if is_soft else "labels", labels, scores.shape if is_soft else rows),
            ("weights", weights, (scores.shape[axis],)),
        ):
            if value and dims.conflict(value.shape, shape):
                wanted, given = dims.describe(shape), dims.describe(value.shape)
                require(False, f"{role} of shape {wanted}, not {given}")
    return rows if reduction == "none" else ()


def write_out(graph: Graph, node: Node) -> None:
    """Decomposes a loss node into standard ops, for each output that no plugin has replaced."""
    if graph.replaced.issuperset(node.outputs):
        return
    writer = Writer(graph, node)
    scores, labels = node.inputs[:2]
    dtype = scores.dtype or node.output.dtype
    if not dtype:
        node.refuse(f"the type of {scores.name!r} is unknown", "Declare it in value_info.")
    log_probs = writer.cast(scores, dtypes.FP64 if dtype == dtypes.FP64 else dtypes.FP32)
    if node.op == SOFTMAX_LOSS:
        log_probs = loss_formula.softmax(writer, "LogSoftmax", log_probs, 1)
    loss = loss_formula.cross_entropy(
        writer,
        log_probs,
        labels,
        node.input(2),
        axis=1,
        reduction=node.attrs.get("reduction", "mean"),
        ignore_index=node.attrs.get("ignore_index"),
    )
    for old, new in zip(node.outputs, (loss, log_probs), strict=False):
        if old.name and old not in graph.replaced:
            writer.replace(old, writer.cast(new, dtype))
