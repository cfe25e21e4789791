"""What a user can do about a node that TensorRT refuses."""

import re

import onnx

from trt_fuse.builder.common.backends import Backend
from trt_fuse.graph_passes.ir.graph import Node
from trt_fuse.graph_passes.pointwise.fusion import is_unparsable

FLOAT_FILE = (
    "The model was quantized for ONNX Runtime. Build the float file that it was made from "
    "(often model.onnx, beside it), with --precision fp16 if you want a smaller engine."
)
INTEGER_SIZES = (
    "Export the model with the sizes as an INT64 input and pass --inputs with their smallest and "
    "largest values, or export it with fixed sizes."
)
EXPORT_AGAIN = "Change that part of the model and export it again."

# ONNX Runtime's dynamic, operator-oriented and weight-only quantization.
_QUANTIZED_OPS = re.compile(
    r"DynamicQuantize\w+|(MatMul|Conv)Integer\w*|QLinear\w+|QAttention|QGemm|QOrdered\w+"
    r"|QEmbedLayerNormalization|MatMulNBits|MatMulBnb4|GatherBlockQuantized"
)
_Q_DQ = ("QuantizeLinear", "DequantizeLinear")
_SYMMETRIC = (
    "Build the float file, or quantize it again to symmetric INT8: in ONNX Runtime, the QDQ "
    "format with QInt8 types, ActivationSymmetric and WeightSymmetric."
)
_SCATTERS = ("ScatterND", "ScatterElements")

# In the operator table of TensorRT 10's ONNX parser, and refused by TensorRT-RTX.
_ONLY_IN_FULL_TENSORRT = ("DeformConv", "NonMaxSuppression", "NonZero")
_FULL_TENSORRT = "Pass --backend tensorrt: full TensorRT has it."

_SPECTRUM = "Compute the transform outside the engine, or as a Conv with fixed Fourier weights."
_BY_OP = {
    "DFT": _SPECTRUM,
    "STFT": _SPECTRUM,
    "Compress": "Keep the tensor's shape and mask it with Where, or select outside the engine.",
    "Unique": "Find the unique values outside the engine.",
    "Multinomial": "Make the probabilities an output, and sample outside the engine.",
}
_BY_PREFIX = {
    ("Sequence", "SplitToSequence", "ConcatFromSequence"): (
        "TensorRT has no lists of tensors. Keep the items in one tensor, or export the model "
        "with a list of fixed length that is not itself an output."
    ),
    ("Optional",): "Export the model with that tensor always present, or always absent.",
    ("String", "Regex", "TfIdf"): "Process the text outside the engine, and pass it numbers.",
}


def is_quantized_op(node: Node) -> bool:
    return bool(_QUANTIZED_OPS.fullmatch(node.proto.op_type))


def parses_but_never_builds(node: onnx.NodeProto, backend: Backend) -> bool:
    """TensorRT-RTX's parser makes a layer for which its builder then has no kernel."""
    return node.op_type == "NonMaxSuppression" and not backend.takes_plugins


def scatter_reduction(node: Node) -> str | None:
    reduction = node.attrs.get("reduction", "none") if node.op in _SCATTERS else "none"
    return None if reduction == "none" else str(reduction)


def for_missing_op(node: Node, backend: Backend) -> str:
    if node.op in _ONLY_IN_FULL_TENSORRT and not backend.takes_plugins:
        return _FULL_TENSORRT
    if is_quantized_op(node):
        return FLOAT_FILE
    if node.domain.startswith(("com.microsoft", "com.ms.")):
        return "It is ONNX Runtime's own. Build the file from before ONNX Runtime optimized it."
    if remedy := _for_op(node):
        return remedy
    remedy = "Export the model without it, or write that step in operators that TensorRT supports."
    if not is_unparsable(node.proto):
        return remedy
    if backend.takes_plugins:
        return f"{remedy} Or pass --fusions all; `trt-fuse fuse` says why a node is not fused."
    return f"{remedy} Or pass --backend tensorrt, which runs it as a plugin."


def for_refused_node(node: Node, backend: Backend, is_quantized: bool) -> str:
    """`is_quantized` says that the model also has ONNX Runtime's quantized operators."""
    if node.op in _Q_DQ:
        return FLOAT_FILE if is_quantized else _SYMMETRIC
    if scatter_reduction(node):
        if node.op == "ScatterElements" and not backend.takes_plugins:
            return f"{_FULL_TENSORRT} Or scatter outside the engine."
        return "Scatter outside the engine, or write a sum as a MatMul with one-hot rows."
    return _for_op(node) or EXPORT_AGAIN


def _for_op(node: Node) -> str | None:
    by_prefix = (remedy for starts, remedy in _BY_PREFIX.items() if node.op.startswith(starts))
    return _BY_OP.get(node.op) or next(by_prefix, None)
