"""The quantization operators: ONNX's, and the FP8 pair that NVIDIA's ModelOpt exports."""

from onnx import TensorProto

from trt_fuse.graph_passes.ir.graph import Node, TensorType, require

FIRST_OPSET_WITH_FP8 = 19
TRT_DOMAIN = "trt"
TRT_QUANTIZE, TRT_DEQUANTIZE = "TRT_FP8QuantizeLinear", "TRT_FP8DequantizeLinear"
QUANTIZE = ("QuantizeLinear", f"{TRT_DOMAIN}.{TRT_QUANTIZE}")
DEQUANTIZE = ("DequantizeLinear", f"{TRT_DOMAIN}.{TRT_DEQUANTIZE}")


def _fp8_output(node: Node) -> list[TensorType]:
    require(len(node.inputs) >= 2, "a tensor and a scale")
    source, scale = node.inputs[:2]
    return [(TensorProto.FLOAT8E4M3FN if node.op in QUANTIZE else scale.dtype, source.shape)]


TYPE_RULES = dict.fromkeys((QUANTIZE[1], DEQUANTIZE[1]), _fp8_output)
