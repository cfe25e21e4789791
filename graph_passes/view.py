"""Opens a model as a typed graph (a view), with type rules for the ops that ONNX can't infer."""

import math
from collections.abc import Sequence

import onnx

from trt_fuse.errors import InputError
from trt_fuse.graph_passes.fusions import compiled_node
from trt_fuse.graph_passes.fusions.base import VERSION, Fusion, functions_of
from trt_fuse.graph_passes.fusions.registry import ALL, OPT_IN
from trt_fuse.graph_passes.io.model_io import Model
from trt_fuse.graph_passes.ir import loss_nodes, quantize_ops
from trt_fuse.graph_passes.ir.folding import MAX_ELEMENTS
from trt_fuse.graph_passes.ir.graph import DOMAIN, Graph
from trt_fuse.graph_passes.ir.load import load_graph
from trt_fuse.graph_passes.repairs.onnx_runtime import definitions as onnx_runtime_ops

_COMPILED = compiled_node.compiled_fusion("compiled", match=lambda _: ())
PLUGINS = {f"{DOMAIN}.{fusion.op}": fusion for fusion in (*ALL, *OPT_IN, _COMPILED)}
_TYPE_RULES = (
    {op: fusion.check for op, fusion in PLUGINS.items()}
    | dict.fromkeys(loss_nodes.LOSS_OPS, loss_nodes.output_types)
    | quantize_ops.TYPE_RULES
    | onnx_runtime_ops.TYPE_RULES
)


def open_view(model: Model, extra: Sequence[Fusion] = ()) -> Graph:
    """Returns the model's typed graph. Edits reach the model only through `commit`.

    Raises InputError for an invalid plugin or loss node, which no pass can work around.
    """
    for opset in model.proto.opset_import:
        if opset.domain == DOMAIN and opset.version != VERSION:
            raise InputError(
                f"The model's {DOMAIN} ops are of version {opset.version}, and this release reads "
                f"version {VERSION}. Upgrade trt-fuse, or fuse the original model again."
            )
    graph = load_graph(model, _TYPE_RULES, functions_of(extra))
    for node in (node for part in graph.walk() for node in part.nodes):
        if node.domain == DOMAIN and (node.fault or node.op not in PLUGINS):
            cause = node.fault or "this release has no such op"
            node.refuse(cause, "Upgrade trt-fuse, or fuse the original model again.")
        if node.op in loss_nodes.LOSS_OPS and node.fault:
            node.refuse(node.fault)
    return graph


def copy_of(model: Model) -> Model:
    """Copies the proto. The copy shares the external weights."""
    proto = onnx.ModelProto()
    proto.CopyFrom(model.proto)
    return Model(proto, model.folder)


def without_weights(model: onnx.ModelProto) -> onnx.ModelProto:
    """Returns a cheap copy, whose large initializers have a type and a shape but no data."""
    source = model.graph
    graph = onnx.GraphProto(
        node=source.node, input=source.input, output=source.output, value_info=source.value_info
    )
    graph.sparse_initializer.extend(source.sparse_initializer)
    graph.initializer.extend(
        tensor
        if math.prod(tensor.dims) <= MAX_ELEMENTS
        else onnx.TensorProto(name=tensor.name, dims=tensor.dims, data_type=tensor.data_type)
        for tensor in source.initializer
    )
    return onnx.ModelProto(
        ir_version=model.ir_version,
        opset_import=model.opset_import,
        functions=model.functions,
        graph=graph,
    )


def is_loss(node: onnx.NodeProto) -> bool:
    return node.op_type in loss_nodes.LOSS_OPS and node.domain in ("", "ai.onnx")


def fusion_of(plugin: onnx.NodeProto) -> str:
    if compiled_node.is_compiled(plugin):
        return compiled_node.fusion_of(plugin)
    return PLUGINS[f"{DOMAIN}.{plugin.op_type}"].name


def is_plugin(node: onnx.NodeProto) -> bool:
    return bool(node.domain == DOMAIN)
