"""Defines ModelOpt's FP8 operators in standard ONNX, so that ONNX Runtime can evaluate them."""

import onnx
import onnx.parser

from trt_fuse.graph_passes.io.proto_walk import model_bodies, model_nodes
from trt_fuse.graph_passes.ir.load import standard_opset
from trt_fuse.graph_passes.ir.order import arrange
from trt_fuse.graph_passes.ir.quantize_ops import TRT_DEQUANTIZE, TRT_DOMAIN, TRT_QUANTIZE

_FIRST_IR_WITH_DEFAULT_ATTRIBUTES = 9

# One scale, or one for each index of `axis`.
_BROADCAST_SCALE = """
    zero = Constant<value_int = 0>()
    one = Constant<value_int = 1>()
    rest = Constant<value_int = -1>()
    axis = Constant<value_int: int = @axis>()
    shape = Shape(x)
    rank = Size(shape)
    axes = Range(zero, rank, one)
    axes_from_end = Sub(axes, rank)
    is_from_start = Equal(axes, axis)
    is_from_end = Equal(axes_from_end, axis)
    is_axis = Or(is_from_start, is_from_end)
    scale_shape = Where(is_axis, rest, one)
    scales = Reshape(scale, scale_shape)
"""
# The FP8 values are held in FP32, as most exports are of an opset that has no FP8 type. E4M3
# saturates at 448, has 8 steps between two powers of two, and is evenly spaced below 2^-6.
_BODIES = {
    TRT_QUANTIZE: """
        scaled = Div(x, scales)
        highest = Constant<value_float = 448.0>()
        lowest = Neg(highest)
        clipped = Clip(scaled, lowest, highest)
        magnitude = Abs(clipped)
        smallest_normal = Constant<value_float = 0.015625>()
        normal = Max(magnitude, smallest_normal)
        two = Constant<value_float = 2.0>()
        ln = Log(normal)
        ln_two = Log(two)
        log2 = Div(ln, ln_two)
        exponent = Floor(log2)
        power = Pow(two, exponent)
        eighth = Constant<value_float = 0.125>()
        step = Mul(power, eighth)
        steps = Div(clipped, step)
        whole_steps = Round(steps)
        y = Mul(whole_steps, step)
    """,
    TRT_DEQUANTIZE: """
        floats = Cast<to = 1>(x)
        y = Mul(floats, scales)
    """,
}


def define_fp8_ops(proto: onnx.ModelProto) -> None:
    """Adds a local function for each operator, to a model that has been widened to FP32."""
    calls = [n for n in model_nodes(proto) if n.domain == TRT_DOMAIN and n.op_type in _BODIES]
    if not calls:
        return
    for call in calls:
        del call.input[2:]  # a zero point, which in FP8 can only be zero
    # ModelOpt declares them as UINT8.
    quantized = {call.output[0] for call in calls if call.op_type == TRT_QUANTIZE}
    for owner in (proto.graph, *proto.functions, *model_bodies(proto)):
        arrange(owner.value_info, [v for v in owner.value_info if v.name not in quantized])

    defined = {function.name for function in proto.functions if function.domain == TRT_DOMAIN}
    header = f'<domain: "{TRT_DOMAIN}", opset_import: ["" : {standard_opset(proto.opset_import)}]>'
    proto.functions.extend(
        onnx.parser.parse_function(
            f"{header} {op} <axis: int = 0> (x, scale) => (y) {{ {_BROADCAST_SCALE} {body} }}"
        )
        for op, body in _BODIES.items()
        if op not in defined
    )
    if all(opset.domain != TRT_DOMAIN for opset in proto.opset_import):
        proto.opset_import.append(onnx.helper.make_opsetid(TRT_DOMAIN, 1))
    proto.ir_version = max(proto.ir_version, _FIRST_IR_WITH_DEFAULT_ATTRIBUTES)
