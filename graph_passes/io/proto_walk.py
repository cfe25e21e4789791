"""Visits every node, tensor and string of an ONNX model, wherever it is kept."""

from collections.abc import Iterable, Iterator

import onnx
from google.protobuf.message import Message


def subgraphs(attributes: Iterable[onnx.AttributeProto]) -> Iterator[onnx.GraphProto]:
    for attribute in attributes:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def nested_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """Yields `nodes` and the nodes of their subgraphs, at any depth."""
    for node in nodes:
        yield node
        for graph in subgraphs(node.attribute):
            yield from nested_nodes(graph.node)


def model_nodes(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    """Yields the nodes of the graph, the local functions and all of their subgraphs."""
    for owner in (model.graph, *model.functions):
        yield from nested_nodes(owner.node)


def model_bodies(model: onnx.ModelProto) -> list[onnx.GraphProto]:
    """Lists the subgraphs of the graph and of the local functions, each before those in it."""
    return [body for node in model_nodes(model) for body in subgraphs(node.attribute)]


def all_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """Yields every tensor, including the sparse ones and functions' defaults that onnx skips."""
    yield from _graph_tensors(model.graph)
    for function in model.functions:
        yield from _attribute_tensors(function.attribute_proto)
        for node in function.node:
            yield from _attribute_tensors(node.attribute)
    for training in model.training_info:
        yield from _graph_tensors(training.initialization)
        yield from _graph_tensors(training.algorithm)


def all_text(message: Message) -> Iterator[str | bytes]:
    """Yields the value of every string field. Protobuf gives bytes for one that isn't UTF-8."""
    if isinstance(message, onnx.TensorProto):  # listing its fields would copy its data
        yield from (message.name, message.doc_string)
        for entry in (*message.external_data, *message.metadata_props):
            yield from all_text(entry)
        return
    for field, value in message.ListFields():
        values = [value] if isinstance(value, str | bytes | Message) else value
        if field.type == field.TYPE_STRING:
            yield from values
        elif field.type == field.TYPE_MESSAGE:
            for child in values:
                yield from all_text(child)


def _graph_tensors(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    yield from graph.initializer
    yield from _sparse_parts(graph.sparse_initializer)
    for node in graph.node:
        yield from _attribute_tensors(node.attribute)


def _attribute_tensors(attributes: Iterable[onnx.AttributeProto]) -> Iterator[onnx.TensorProto]:
    for attribute in attributes:
        if attribute.HasField("t"):
            yield attribute.t
        if attribute.HasField("sparse_tensor"):
            yield from _sparse_parts([attribute.sparse_tensor])
        yield from attribute.tensors
        yield from _sparse_parts(attribute.sparse_tensors)
        for graph in subgraphs([attribute]):
            yield from _graph_tensors(graph)


def _sparse_parts(tensors: Iterable[onnx.SparseTensorProto]) -> Iterator[onnx.TensorProto]:
    for sparse in tensors:
        yield sparse.values
        if sparse.HasField("indices"):
            yield sparse.indices
