"""Writes value * activation(gate) in standard ONNX, for the definitions of the gated ops."""

from trt_fuse.graph_passes.ir import dtypes
from trt_fuse.graph_passes.ir.graph import Value
from trt_fuse.graph_passes.ir.writer import Writer
from trt_fuse.graph_passes.match.gated_activation import ERF_SLOPE, TANH_CUBIC, TANH_SLOPE
from trt_fuse.graph_passes.match.slices import TO_THE_END


def halves(writer: Writer, x: Value) -> list[Value]:
    """Cuts the last axis in two."""
    middle = writer.op("Div", writer.reshape(writer.size(x, -1), [1]), writer.ints([2]))
    return [
        writer.op("Slice", x, start, stop, writer.ints([-1]))
        for start, stop in ((writer.ints([0]), middle), (middle, writer.ints([TO_THE_END])))
    ]


def gated(writer: Writer, pair: list[Value], gate_first: int, activation: str) -> Value:
    """Multiplies one of two FP32 tensors by the activation of the other."""

    def apply(op: str, value: Value, number: float) -> Value:
        return writer.op(op, value, writer.constant(number, dtypes.FP32))

    value, gate = pair[::-1] if gate_first else pair
    if activation == "silu":
        return writer.op("Mul", value, writer.op("Mul", gate, writer.op("Sigmoid", gate)))
    if activation == "gelu_tanh":
        cubic = apply("Mul", apply("Pow", gate, 3), TANH_CUBIC)
        curve = writer.op("Tanh", apply("Mul", writer.op("Add", gate, cubic), TANH_SLOPE))
    else:
        curve = writer.op("Erf", apply("Div", gate, 1 / ERF_SLOPE))
    gelu = apply("Mul", writer.op("Mul", gate, apply("Add", curve, 1)), 0.5)
    return writer.op("Mul", value, gelu)
