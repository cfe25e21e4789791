"""What the two loss fusions share: their limits, and the conversion of labels and results."""

import math
from typing import Any

from trt_fuse.graph_passes.fusions.common.casts import require_floats
from trt_fuse.graph_passes.ir import dtypes, loss_formula
from trt_fuse.graph_passes.ir.graph import Node, Value
from trt_fuse.graph_passes.ir.writer import Writer
from trt_fuse.graph_passes.match.loss import Loss
from trt_fuse.graph_passes.match.site import Decline
from trt_fuse.graph_passes.match.walks import origin
from trt_fuse.plugins.ops.softmax_cross_entropy.spec import NO_IGNORE_INDEX, SPEC
from trt_fuse.plugins.spec import INT32_MAX

# TensorRT's parser cuts integer attributes to 32 bits.
_IGNORE_INDICES = range(NO_IGNORE_INDEX + 1, INT32_MAX + 1)


def require_fusible(loss: Loss) -> None:
    assert loss.labels is not None
    if len(loss.shape) not in SPEC.ranks:
        raise Decline(loss.anchor, "shape", f"its logits have rank {len(loss.shape)}, not 2 to 8")
    if loss.shape[loss.axis] == 0:
        raise Decline(loss.anchor, "shape", "it has no classes")
    require_floats(loss.anchor, loss.log_probs.logits, *(node.output for node in loss.nodes))
    if not loss.labels.dtype or loss.labels.shape is None:
        raise Decline(loss.anchor, "shape", f"the type or rank of {loss.labels.name!r} is unknown")
    if not 1e-30 < abs(scale_of(loss)) < 1e30:
        raise Decline(loss.anchor, "operand", f"it is scaled by {scale_of(loss)}")


def scale_of(loss: Loss) -> float:
    """Returns the factor between the plugin's loss and the graph's."""
    return -loss.picked - (loss.uniform and loss.uniform * int(loss.shape[loss.axis]))


def hard_labels(
    writer: Writer, loss: Loss, logits: Value, classes: tuple[Value, int]
) -> tuple[Value, int]:
    """Converts the graph's labels to the plugin's convention. Returns them and ignore_index.

    Only the shape of `logits` is read. `classes` is a tensor and its axis that counts the classes.
    """
    labels, ignore, axis = loss.labels, loss.ignore, loss.axis
    assert labels is not None
    if loss.gathered:
        labels = writer.cast(labels, dtypes.INT64)
        if not loss.aligned:  # GatherElements takes fewer rows than there are
            missing = writer.op("Sub", writer.op("Shape", logits), writer.op("Shape", labels))
            is_row = writer.ints([index != axis for index in range(len(loss.shape))])
            after = writer.op("Mul", missing, is_row)
            pads = writer.op("Concat", writer.ints([0] * len(loss.shape)), after, axis=0)
            labels = writer.op("Pad", labels, pads)
        labels = writer.along("Squeeze", labels, [axis])
        from_end = writer.op("Add", labels, writer.size(*classes))
        labels = writer.op("Where", writer.op("Less", labels, writer.ints(0)), from_end, labels)
    if ignore is None:
        return labels, NO_IGNORE_INDEX
    if ignore.labels is origin(labels) and ignore.index in _IGNORE_INDICES:
        return labels, ignore.index
    tested, labels = (writer.cast(value, dtypes.INT64) for value in (ignore.labels, labels))
    ignored, mark = writer.op("Equal", tested, writer.ints(ignore.index)), _IGNORE_INDICES[0]
    return writer.op("Where", ignored, writer.ints(mark), labels), mark


def replace_loss(writer: Writer, loss: Loss, result: Value) -> None:
    """Replaces the graph's loss with the plugin's, in the former's shape, scale and type."""
    result, scale = _shaped_like_output(writer, result, loss), scale_of(loss)
    if math.isclose(scale, -1, rel_tol=1e-7):
        result = writer.op("Neg", result)
    elif not math.isclose(scale, 1, rel_tol=1e-7):
        result = writer.op("Mul", result, writer.constant(scale, dtypes.FP32))
    writer.replace(loss.output, writer.cast(result, loss.output.dtype))


def _shaped_like_output(writer: Writer, result: Value, loss: Loss) -> Value:
    rank = len(loss.shape)
    if loss.reduction != "none":
        ones = [1] * (loss.output.rank or 0)
        return writer.reshape(result, ones) if ones else writer.along("Squeeze", result, [0])
    if loss.labels and loss.gathered and not loss.aligned:
        rows = writer.ints([index for index in range(rank) if index != loss.axis])
        ends = writer.op("Gather", writer.op("Shape", loss.labels), rows)
        result = writer.op("Slice", result, writer.ints([0] * (rank - 1)), ends)
    return writer.along("Unsqueeze", result, [loss.axis]) if loss.output.rank == rank else result


def define_loss(
    writer: Writer, node: Node, log_probs: Value, labels: Value, axis: int, **extras: Any
) -> Value:
    """Writes a plugin node's loss. `extras` are the class weights and the smoothing, if any."""
    reduction, index = node.attrs["reduction"], node.attrs["ignore_index"]
    ignored = None if index == NO_IGNORE_INDEX else index
    loss = loss_formula.cross_entropy(
        writer, log_probs, labels, axis=axis, reduction=reduction, ignore_index=ignored, **extras
    )
    return loss if reduction == "none" else writer.along("Unsqueeze", loss, [0])
