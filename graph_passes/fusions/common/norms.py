"""What the normalisation fusions share: checks of gamma, beta and epsilon, and the formulas."""

import numpy as np

from trt_fuse.graph_passes.ir import dims, dtypes
from trt_fuse.graph_passes.ir.graph import Node, Value, require
from trt_fuse.graph_passes.ir.writer import Writer
from trt_fuse.graph_passes.match.layer_norm import LayerNorm
from trt_fuse.graph_passes.match.site import Decline
from trt_fuse.graph_passes.match.walks import is_vector_along, origin
from trt_fuse.plugins.ops.normalization import EPSILON

_FIRST_OPSET_WITH_LAYER_NORM = 17


def require_epsilon(anchor: Node, epsilon: float) -> None:
    if not EPSILON.accepts(epsilon):
        raise Decline(anchor, "operand", f"its epsilon is {epsilon}")


def row_length(norm: LayerNorm, source: Value, channel_axis: int) -> int:
    """Returns the number of channels, if each normalised row is the channels of `source`.

    A reshape that keeps the length of the last axis keeps every row, whatever else it does.
    """
    assert source.shape is not None and norm.input.shape is not None
    axis = norm.axes[0]
    channels, row = source.shape[channel_axis], norm.input.shape[axis]
    # LayerNormalization fails on a row of any other length than its scale's.
    scale = norm.gamma.shape if norm.gamma else None
    if isinstance(row, str) and scale and isinstance(scale[-1], int) and scale[-1] > 1:
        channels, row = scale[-1] if channels == row else channels, scale[-1]
    if channels != row or not isinstance(row, int) or row == 0:
        reason = (
            f"the rows of {dims.describe(norm.input.shape)} aren't known to be the channels of "
            f"{dims.describe(source.shape)}, or to have a fixed length"
        )
        raise Decline(norm.anchor, "shape", reason)
    sized = Value("", shape=(*norm.input.shape[:axis], row, *norm.input.shape[axis + 1 :]))
    for operand in filter(None, (norm.gamma, norm.beta)):
        if not is_vector_along(operand, axis, sized):
            reason = f"{operand.name!r} has shape {dims.describe(operand.shape)}, not [{row}]"
            raise Decline(norm.anchor, "operand", reason)
    return row


def affine(
    writer: Writer, gamma: Value | None, beta: Value | None, channels: int, x: Value
) -> list[Value]:
    """Returns gamma and beta for a plugin: flat, and both FP32 unless both are of x's type."""
    gamma, beta = (value and origin(value) for value in (gamma, beta))
    narrow = all(value.dtype == x.dtype for value in (gamma, beta) if value)
    dtype = x.dtype if narrow else dtypes.FP32
    return [
        writer.cast(writer.reshape(value, [channels]), dtype)
        if value
        else writer.constant(np.full(channels, neutral), dtype)
        for value, neutral in ((gamma, 1), (beta, 0))
    ]


def check_parameters(node: Node, gamma: Value, beta: Value, channels: dims.Dim) -> None:
    require(
        gamma.dtype == beta.dtype and gamma.dtype in (dtypes.FP32, node.inputs[0].dtype),
        "gamma and beta to be both FP32, or both of X's type",
    )
    fit = not any(dims.conflict(value.shape, (channels,)) for value in (gamma, beta))
    require(fit, "gamma and beta to have one element for each channel")


def write_layer_norm(
    writer: Writer, rows: Value, gamma: Value | None, beta: Value | None, epsilon: float
) -> Value:
    """Normalises over the last axis, in FP32."""
    rows = writer.cast(rows, dtypes.FP32)
    gamma, beta = (value and writer.cast(value, dtypes.FP32) for value in (gamma, beta))
    has_node = writer.opset >= _FIRST_OPSET_WITH_LAYER_NORM
    if has_node and gamma is None and rows.shape and isinstance(rows.shape[-1], int):
        gamma = writer.constant(np.ones(rows.shape[-1]), dtypes.FP32)
    if has_node and gamma:
        weights = filter(None, (gamma, beta))
        return writer.op("LayerNormalization", rows, *weights, axis=-1, epsilon=epsilon)
    centred = writer.op("Sub", rows, writer.along("ReduceMean", rows, [-1]))
    y = write_rms_norm(writer, centred, epsilon)
    y = writer.op("Mul", y, gamma) if gamma else y
    return writer.op("Add", y, beta) if beta else y


def write_rms_norm(writer: Writer, rows: Value, epsilon: float) -> Value:
    """Divides FP32 rows by their root mean square."""
    squared = writer.op("Pow", rows, writer.constant(2, dtypes.FP32))
    mean_square = writer.along("ReduceMean", squared, [-1])
    padded = writer.op("Add", mean_square, writer.constant(epsilon, dtypes.FP32))
    return writer.op("Div", rows, writer.op("Sqrt", padded))


def write_group_norm(
    writer: Writer,
    x: Value,
    gamma: Value,
    beta: Value,
    groups: int,
    epsilon: float,
    *,
    with_silu: bool,
) -> Value:
    """Normalises groups of the channels of (N,C,...), in FP32."""
    x, gamma, beta = (writer.cast(value, dtypes.FP32) for value in (x, gamma, beta))
    pixels = [1] * (len(x.shape or ()) - 2)
    neutral = (writer.constant(np.full(groups, number), dtypes.FP32) for number in (1, 0))
    grouped = writer.reshape(x, [0, groups, -1])
    y = writer.op("InstanceNormalization", grouped, *neutral, epsilon=epsilon)
    y = writer.op("Reshape", y, writer.op("Shape", x))
    y = writer.op("Mul", y, writer.reshape(gamma, [-1, *pixels]))
    y = writer.op("Add", y, writer.reshape(beta, [-1, *pixels]))
    return writer.op("Mul", y, writer.op("Sigmoid", y)) if with_silu else y
