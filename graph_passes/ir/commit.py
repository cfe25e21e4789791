"""Patches the nodes that were added to a view into its proto. All else is left as it was."""

from collections.abc import Container
from typing import Any

import onnx

from trt_fuse.graph_passes.ir import dims
from trt_fuse.graph_passes.ir.graph import DOMAIN, Graph, Value
from trt_fuse.graph_passes.ir.order import arrange, names_read, with_dependencies


def commit(graph: Graph) -> None:
    """Writes the added nodes into the proto, and removes those that nothing reads any more."""
    for body in graph.bodies:
        commit(body)
    if any(part.added for part in graph.walk()):
        _patch(graph)
    _declare_plugin_tensors(graph)


def value_info(value: Value) -> onnx.ValueInfoProto:
    shape = None if value.shape is None else [dims.declarable(dim) for dim in value.shape]
    return onnx.helper.make_tensor_value_info(value.name, value.dtype, shape)


def _patch(graph: Graph) -> None:
    producers = _redefine(graph)
    # What was unused to begin with isn't ours to remove.
    unused = [n for n in graph.nodes if not any(v.escapes or v.outputs for v in n.outputs)]
    wanted = [output.name for output in graph.proto.output]
    wanted += [node.output.name for node in unused if node.outputs]
    roots = [producers[name] for name in wanted if name in producers]
    roots += [node.proto for node in unused if not node.outputs or not node.output.name]
    live = {id(node) for node in with_dependencies(roots, producers)}

    # A replacement takes the place of the node that it replaces.
    places = [
        proto
        for node in graph.nodes
        for proto in (*(producers.get(value.name) for value in node.outputs), node.proto)
        if proto is not None and id(proto) in live
    ]
    nodes = with_dependencies(places, producers)
    kept = {*wanted, *(value.name for value in graph.proto.input)}
    kept.update(name for node in nodes for name in (*names_read(node), *node.output))
    gone = {
        name
        for name, value in graph.values.items()
        if name not in kept and (value.outputs or value.escapes or value.producer)
    }
    arrange(graph.proto.node, nodes)
    _undeclare(graph.proto.initializer, gone)
    _undeclare(graph.proto.value_info, gone)


def _redefine(graph: Graph) -> dict[str, onnx.NodeProto]:
    """Returns each tensor's producer. An added node replaces a loaded one with the same output."""
    producers = {}
    for node in graph.added:
        node.proto.input[:] = [value.name for value in node.inputs]
        node.proto.output[:] = [value.name for value in node.outputs]
        producers.update(dict.fromkeys(filter(None, node.proto.output), node.proto))
    for node in graph.nodes:
        for index, name in enumerate(node.proto.output):
            if name in producers:
                node.proto.output[index] = graph.context.names.fresh(f"{name}_unused")
            elif name:
                producers[name] = node.proto
    return producers


def _undeclare(field: Any, names: Container[str]) -> None:
    arrange(field, [item for item in field if item.name not in names])


def _declare_plugin_tensors(graph: Graph) -> None:
    """Adds value_info for the plugins' tensors, which no other tool can infer."""
    present = {name for node in graph.proto.node if node.domain == DOMAIN for name in node.output}
    values = {
        value.name: value
        for node in (*graph.nodes, *graph.added)
        if node.domain == DOMAIN and node.output.name in present
        for value in (*node.inputs, *node.outputs)
    }
    for declared in (*graph.proto.input, *graph.proto.output):
        values.pop(declared.name, None)
    _undeclare(graph.proto.value_info, values)
    graph.proto.value_info.extend(value_info(value) for value in values.values() if value.name)
