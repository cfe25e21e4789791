"""Cuts a model down to some of its outputs."""

from collections import Counter
from collections.abc import Collection

import onnx

from trt_fuse.errors import InputError
from trt_fuse.graph_passes.ir.graph import id_of
from trt_fuse.graph_passes.ir.inline import called_functions
from trt_fuse.graph_passes.ir.order import arrange, names_read, producers_of, with_dependencies


def keep_outputs(model: onnx.ModelProto, names: Collection[str] | None) -> None:
    """Drops the other outputs, and all that only they need, in place. None keeps every one.

    What stays is in the order that it had.
    """
    graph = model.graph
    real = [output.name for output in graph.output]
    if unknown := [name for name in names or () if name not in real]:
        raise InputError(
            f"The model has no output named {unknown[0]!r}. "
            f"Pass --outputs some of: {','.join(real)}."
        )
    if names is None or set(names) == set(real):
        return
    producers = producers_of(graph.node)
    # A tensor with two writers keeps both, so that the model is refused and not given one meaning.
    writers = Counter(name for node in graph.node for name in node.output if name)
    wanted = {*names, *(name for name, count in writers.items() if count > 1)}
    nodes = with_dependencies((n for n in graph.node if not wanted.isdisjoint(n.output)), producers)
    live = {id(node) for node in nodes}
    needed = {*names, *(name for node in nodes for name in (*names_read(node), *node.output))}
    used = {*real, *producers, *(name for node in graph.node for name in names_read(node))}
    gone = used - needed

    arrange(graph.node, [node for node in graph.node if id(node) in live])
    # What an op that we don't know gives may be declared nowhere else.
    declared = {*names, *(value.name for value in graph.value_info)}
    graph.value_info.extend(v for v in graph.output if v.name in writers and v.name not in declared)
    arrange(graph.output, [output for output in graph.output if output.name in names])
    for field in (graph.input, graph.initializer, graph.value_info):
        arrange(field, [item for item in field if item.name not in gone])
    sparse = graph.sparse_initializer
    arrange(sparse, [tensor for tensor in sparse if tensor.values.name not in gone])
    called = called_functions(graph.node, model.functions)
    arrange(model.functions, [f for f in model.functions if id_of(f) in called])
