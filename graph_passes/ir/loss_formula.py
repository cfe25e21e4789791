"""Cross entropy in standard ops, for the plugin's definition and for ONNX's own loss nodes."""

import math

from trt_fuse.graph_passes.ir import dtypes
from trt_fuse.graph_passes.ir.graph import Value
from trt_fuse.graph_passes.ir.writer import Writer

REDUCTIONS = ("none", "sum", "mean")
# Before it, Softmax and LogSoftmax cover their axis and all that follow.
FIRST_OPSET_WITH_SOFTMAX_AXIS = 13


def softmax(writer: Writer, op: str, logits: Value, axis: int) -> Value:
    """Softmax or LogSoftmax along one axis, at any opset."""
    if writer.opset >= FIRST_OPSET_WITH_SOFTMAX_AXIS or logits.rank == axis + 1:
        return writer.op(op, logits, axis=axis)
    centred = writer.op("Sub", logits, writer.along("ReduceMax", logits, [axis]))
    total = writer.along("ReduceSum", writer.op("Exp", centred), [axis])
    log_probs = writer.op("Sub", centred, writer.op("Log", total))
    return log_probs if op == "LogSoftmax" else writer.op("Exp", log_probs)


def cross_entropy(
    writer: Writer,
    log_probs: Value,
    labels: Value,
    weights: Value | None = None,
    *,
    axis: int,
    reduction: str,
    ignore_index: int | None = None,
    smoothing: float = 0.0,
) -> Value:
    """The loss, in the type of `log_probs`. It is a scalar unless `reduction` is "none"."""
    weights = weights and writer.cast(weights, log_probs.dtype)
    if labels.dtype in dtypes.FLOATS:
        labels = writer.cast(labels, log_probs.dtype)
        if smoothing:
            labels = _smoothed(writer, labels, None, log_probs, axis, smoothing)
        products = _weighted(writer, writer.op("Mul", log_probs, labels), weights, log_probs, axis)
        rows = writer.op("Neg", writer.along("ReduceSum", products, [axis], keepdims=0))
        count = writer.op("Div", writer.op("Size", log_probs), writer.size(log_probs, axis))
    else:
        rows, row_weights = _hard_rows(
            writer, log_probs, labels, weights, axis, ignore_index, smoothing
        )
        count = writer.op("ReduceSum", row_weights, keepdims=0)
    if reduction == "none":
        return rows
    total = writer.op("ReduceSum", rows, keepdims=0)
    return total if reduction == "sum" else writer.op("Div", total, writer.cast(count, total.dtype))


def _hard_rows(
    writer: Writer,
    log_probs: Value,
    labels: Value,
    weights: Value | None,
    axis: int,
    ignore_index: int | None,
    smoothing: float,
) -> tuple[Value, Value]:
    """Returns each row's loss, and what it adds to the divisor of the mean."""
    zero, one, nan = (writer.constant(number, log_probs.dtype) for number in (0, 1, math.nan))
    labels = writer.cast(labels, dtypes.INT64)
    in_range = writer.op(
        "And",
        writer.op("Greater", labels, writer.ints(-1)),
        writer.op("Less", labels, writer.size(log_probs, axis)),
    )
    classes = writer.op("Where", in_range, labels, writer.ints(0))
    indices = writer.along("Unsqueeze", classes, [axis])
    rows = writer.along(
        "Squeeze", writer.op("GatherElements", log_probs, indices, axis=axis), [axis]
    )
    if weights:
        row_weights = writer.op("Gather", weights, classes)
        rows = writer.op("Mul", rows, row_weights)
    else:
        row_weights = writer.op("Expand", one, writer.op("Shape", labels))
    if smoothing:
        weighted = _weighted(writer, log_probs, weights, log_probs, axis)
        totals = writer.along("ReduceSum", weighted, [axis], keepdims=0)
        rows = _smoothed(writer, rows, totals, log_probs, axis, smoothing)
    rows = writer.op("Where", in_range, writer.op("Neg", rows), nan)
    if ignore_index is None:
        return rows, row_weights
    # Selected, not multiplied: an ignored row may hold NaN.
    ignored = writer.op("Equal", labels, writer.ints(ignore_index))
    return writer.op("Where", ignored, zero, rows), writer.op("Where", ignored, zero, row_weights)


def _smoothed(
    writer: Writer, exact: Value, uniform: Value | None, log_probs: Value, axis: int, amount: float
) -> Value:
    """(1 - amount) * exact + amount / classes * uniform, where None stands for ones."""
    classes = writer.cast(writer.size(log_probs, axis), exact.dtype)
    share = writer.op("Div", writer.constant(amount, exact.dtype), classes)
    kept = writer.op("Mul", exact, writer.constant(1 - amount, exact.dtype))
    return writer.op("Add", kept, writer.op("Mul", uniform, share) if uniform else share)


def _weighted(writer: Writer, x: Value, weights: Value | None, like: Value, axis: int) -> Value:
    """Multiplies `x` by the weights, if there are any, along the class axis of `like`."""
    if weights and (trailing := range(1, (like.rank or 0) - axis)):
        weights = writer.along("Unsqueeze", weights, trailing)
    return writer.op("Mul", x, weights) if weights else x
