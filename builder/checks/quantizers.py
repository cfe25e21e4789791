"""What the checks need to know about a model with QuantizeLinear and DequantizeLinear nodes."""

import onnx

from trt_fuse.graph_passes.ir import dtypes
from trt_fuse.graph_passes.model_io import Model
from trt_fuse.graph_passes.proto_walk import model_nodes
from trt_fuse.graph_passes.view import copy_of, open_view

_QUANTIZERS = ("QuantizeLinear", "DynamicQuantizeLinear", "TRT_FP8QuantizeLinear")
_DEQUANTIZERS = ("DequantizeLinear", "TRT_FP8DequantizeLinear")


def quantization_of(model: Model) -> str | None:
    """Returns "int8" or "float8" for a model that quantizes as it runs, and None for others."""
    ops = {node.op_type for node in model_nodes(model.proto)}.intersection(_QUANTIZERS)
    if not ops:
        return None
    nodes = (node for graph in open_view(model).walk() for node in graph.nodes)
    types = {dtypes.name(node.output.dtype) for node in nodes if node.op == "QuantizeLinear"}
    is_float = "TRT_FP8QuantizeLinear" in ops or any("FLOAT" in name for name in types)
    return "float8" if is_float else "int8"


def without_quantizers(model: Model) -> Model:
    """Returns a model in which each pair of quantizer and dequantizer passes its input through."""
    model = copy_of(model)
    nodes = list(model_nodes(model.proto))
    sources = {node.output[0]: node.input[0] for node in nodes if node.op_type in _QUANTIZERS}
    for node in nodes:
        if node.op_type in _DEQUANTIZERS and node.input[0] in sources:
            node.CopyFrom(onnx.helper.make_node("Identity", [sources[node.input[0]]], node.output))
    return model
