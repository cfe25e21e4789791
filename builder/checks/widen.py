"""Rewrites a model to compute in FP32 where it computes in FP16 or BF16.

ONNX Runtime's CPU provider has few BF16 kernels, and rounds FP16 at places of its own choosing.
In FP32 the same weights give a reference that is more exact than anything compared with it.
"""

from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import onnx

from trt_fuse.graph_passes.io.external_data import is_external
from trt_fuse.graph_passes.io.model_io import Model, read_tensor
from trt_fuse.graph_passes.io.proto_walk import model_bodies, model_nodes, nested_nodes, subgraphs
from trt_fuse.graph_passes.ir.order import arrange
from trt_fuse.graph_passes.view import copy_of

_FLOAT = onnx.TensorProto.FLOAT
_NARROW = {onnx.TensorProto.BFLOAT16: "bfloat16", onnx.TensorProto.FLOAT16: "float16"}
_TYPE_ATTRIBUTES = {
    "dtype",
    "output_datatype",
    "output_dtype",
    "precision",
    "softmax_precision",
    "stash_type",
    "to",
}


def widen(model: Model) -> tuple[Model, str]:
    """Returns the FP32 model, and the name of the coarsest float type that was in it."""
    proto = copy_of(model).proto
    _constants_to_initializers(proto.graph)
    found: set[int] = set()
    nodes, bodies = list(model_nodes(proto)), model_bodies(proto)
    for graph in (proto.graph, *bodies):
        found.update(_widen_declarations([*graph.input, *graph.output, *graph.value_info]))
    for function in proto.functions:
        found.update(_widen_declarations(function.value_info))
    for attribute in (a for node in nodes if not _is_weight(node) for a in node.attribute):
        if attribute.name in _TYPE_ATTRIBUTES and attribute.i in _NARROW:
            found.add(attribute.i)
            attribute.i = _FLOAT
        elif attribute.t.data_type in _NARROW:
            found.add(attribute.t.data_type)
            values = read_tensor(attribute.t, model.folder).astype(np.float32)
            attribute.t.CopyFrom(onnx.numpy_helper.from_array(values, attribute.t.name))
    for graph in (*reversed(bodies), proto.graph):
        found.update(_cast_initializers(graph), _cast_constants(graph))
    for function in proto.functions:
        found.update(_cast_constants(function))
    coarsest = next((name for dtype, name in _NARROW.items() if dtype in found), "float32")
    return Model(proto, model.folder), coarsest


def round_again(proto: onnx.ModelProto, types: Mapping[str, int]) -> None:
    """Has a widened model round each of these results to its ONNX type, and go on in FP32."""
    bodies = [body for node in nested_nodes(proto.graph.node) for body in subgraphs(node.attribute)]
    for graph in (*reversed(bodies), proto.graph):
        nodes = []
        for node in list(graph.node):
            nodes.append(node)
            for index, name in enumerate(node.output):
                if name in types:
                    exact, rounded = f"{name}::exact", f"{name}::rounded"
                    node.output[index] = exact
                    nodes.append(onnx.helper.make_node("Cast", [exact], [rounded], to=types[name]))
                    nodes.append(onnx.helper.make_node("Cast", [rounded], [name], to=_FLOAT))
        arrange(graph.node, nodes)


def _constants_to_initializers(graph: onnx.GraphProto) -> None:
    """ONNX Runtime maps an initializer's external data, but copies a Constant node's."""
    nodes = []
    for node in graph.node:
        if node.op_type == "Constant" and any(is_external(a.t) for a in node.attribute):
            graph.initializer.append(node.attribute[0].t)
            graph.initializer[-1].name = node.output[0]
        else:
            nodes.append(node)
    arrange(graph.node, nodes)


def _widen_declarations(values: Iterable[onnx.ValueInfoProto]) -> Iterator[int]:
    for value in values:
        for tensor in (value.type.tensor_type, value.type.sequence_type.elem_type.tensor_type):
            if tensor.elem_type in _NARROW:
                yield tensor.elem_type
                tensor.elem_type = _FLOAT


def _is_weight(node: onnx.NodeProto) -> bool:
    return node.op_type == "Constant" and any(a.t.data_type in _NARROW for a in node.attribute)


def _cast_constants(owner: onnx.GraphProto | onnx.FunctionProto) -> Iterator[int]:
    """Adds a Cast after each 16-bit Constant, which may hold as much as an initializer."""
    nodes = []
    for node in list(owner.node):
        nodes.append(node)
        if _is_weight(node):
            yield node.attribute[0].t.data_type
            name, node.output[0] = node.output[0], f"{node.output[0]}::stored"
            nodes.append(onnx.helper.make_node("Cast", node.output, [name], to=_FLOAT))
    if len(nodes) > len(owner.node):
        arrange(owner.node, nodes)


def _cast_initializers(graph: onnx.GraphProto) -> Iterator[int]:
    """Adds a Cast after each weight, so that external data can stay on disk as it is."""
    inputs = {value.name: value for value in graph.input}
    for tensor in graph.initializer:
        if tensor.data_type in _NARROW:
            yield tensor.data_type
            name = tensor.name
            tensor.name = f"{name}::stored"
            # ONNX Runtime sorts the main graph itself, but wants a subgraph in order.
            graph.node.insert(0, onnx.helper.make_node("Cast", [tensor.name], [name], to=_FLOAT))
            if name in inputs:
                inputs[name].name = tensor.name
                inputs[name].type.tensor_type.elem_type = tensor.data_type
