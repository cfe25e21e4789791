"""Expands the nodes that call a user's op by name, in a model that doesn't define it."""

from collections.abc import Sequence

from trt_fuse.graph_passes.fusions.base import Fusion, functions_of
from trt_fuse.graph_passes.io.model_io import Model
from trt_fuse.graph_passes.io.proto_walk import model_nodes
from trt_fuse.graph_passes.ir import definition
from trt_fuse.graph_passes.ir.commit import commit
from trt_fuse.graph_passes.ir.graph import Fault, callee_of, id_of
from trt_fuse.graph_passes.ir.inline import inline
from trt_fuse.graph_passes.ir.writer import Writer
from trt_fuse.graph_passes.view import copy_of, open_view


def write_out_calls(model: Model, fusions: Sequence[Fusion]) -> Model:
    """Replaces each such node with its fusion's function. `model` is left as it is."""
    functions = functions_of(fusions)
    undefined = functions.keys() - map(id_of, model.proto.functions)
    if undefined.isdisjoint(map(callee_of, model_nodes(model.proto))):
        return model
    model = copy_of(model)
    inline(model.proto, holding=lambda node: callee_of(node) in undefined)
    graph = open_view(model, fusions)
    for part in graph.walk():
        for node in (node for node in part.nodes if callee_of(node.proto) in undefined):
            function = definition.bound(functions[callee_of(node.proto)], node.proto)
            writer = Writer(part, node)
            try:
                body = definition.typed(function, node.inputs)
                results = definition.write(writer, body, node.inputs)
            except Fault as fault:
                node.refuse(str(fault), "Correct the node, or its kernel's definition.")
            writer.replace_outputs(node, results, strict=False)
    commit(graph)
    return model
