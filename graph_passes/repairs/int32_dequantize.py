"""Replaces a DequantizeLinear of INT32, as ONNX Runtime's quantizer writes for each bias.

TensorRT dequantizes nothing wider than 8 bits. It fuses a quantized layer whose bias is a float
constant, and quantizes that bias itself.
"""

import numpy as np

from trt_fuse.graph_passes.ir import dtypes
from trt_fuse.graph_passes.ir.graph import Graph, Node, Value
from trt_fuse.graph_passes.ir.stored import stored_values
from trt_fuse.graph_passes.ir.writer import Writer
from trt_fuse.graph_passes.repairs.profile_shapes import ProfileShapes
from trt_fuse.graph_passes.repairs.rule import Decline, Fix, rewrite, rule


@rule("int32_dequantize", ["DequantizeLinear"])
def int32_dequantize(graph: Graph, node: Node, _: ProfileShapes) -> Fix | Decline | None:
    quantized, scale = node.inputs[:2]
    if quantized.dtype != dtypes.INT32:
        return None
    if node.attrs.get("block_size"):
        return Decline("it dequantizes INT32 in blocks; store that tensor as floats")
    if quantized.rank is None or scale.shape is None:
        return Decline("it dequantizes INT32 of an unknown rank; store that tensor as floats")
    summary = (
        "reads INT32, which TensorRT can't dequantize. Replaced it with the same values as floats."
    )
    return rewrite(graph, node, summary, lambda writer: [_as_floats(writer, graph, node)])


def _as_floats(writer: Writer, graph: Graph, node: Node) -> Value:
    quantized, scale = node.inputs[:2]
    dtype = node.output.dtype or scale.dtype
    zero_point = node.input(2) or writer.constant(0, dtypes.INT32)
    rank = quantized.rank or 1
    along_axis = [-1] + [1] * (rank - 1 - node.attrs.get("axis", 1) % rank)

    def broadcastable(operand: Value) -> list[int]:
        return [] if operand.shape in ((), (1,)) else along_axis

    values, scales, zeros = (stored_values(graph, v) for v in (quantized, scale, zero_point))
    if values is not None and scales is not None and zeros is not None:
        steps = values.astype(np.int64) - zeros.reshape(broadcastable(zero_point))
        floats = steps.astype(np.float32) * scales.astype(np.float32).reshape(broadcastable(scale))
        return writer.constant(floats, dtype)
    # In FP32, since the integers pass FP16's range.
    shift, factor = (writer.reshape(v, broadcastable(v)) for v in (zero_point, scale))
    difference = writer.cast(writer.op("Sub", quantized, shift), dtypes.FP32)
    return writer.cast(writer.op("Mul", difference, writer.cast(factor, dtypes.FP32)), dtype)
