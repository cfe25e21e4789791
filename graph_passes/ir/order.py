"""Finds what nodes depend on, and puts them in an order that they can run in."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import onnx

from trt_fuse.errors import InputError
from trt_fuse.graph_passes.io.proto_walk import subgraphs
from trt_fuse.graph_passes.ir.graph import label_of


def arrange(field: Any, items: Sequence[Any]) -> None:
    """Makes a repeated field hold `items`, without copying those it has: they may be weights."""
    present = {id(item): item for item in field}
    placed = []
    for item in items:
        if id(item) not in present:
            field.append(item)
        placed.append(item if id(item) in present else field[-1])
    places = {id(item): index for index, item in enumerate(placed)}
    field.sort(key=lambda item: places.get(id(item), len(placed)))
    del field[len(placed) :]


def given_names(graph: onnx.GraphProto) -> Iterator[str]:
    """The tensors that exist before any node has run."""
    yield from (value.name for value in graph.input)
    yield from (tensor.name for tensor in graph.initializer)
    yield from (sparse.values.name for sparse in graph.sparse_initializer)


def names_read(node: onnx.NodeProto) -> Iterator[str]:
    """The node's inputs, and the outer tensors that its bodies read."""
    yield from filter(None, node.input)
    for body in subgraphs(node.attribute):
        local = {*given_names(body), *(name for inner in body.node for name in inner.output)}
        read = [name for inner in body.node for name in names_read(inner)]
        read += [value.name for value in body.output]
        yield from (name for name in read if name not in local)


def producers_of(nodes: Iterable[onnx.NodeProto]) -> dict[str, onnx.NodeProto]:
    return {name: node for node in nodes for name in node.output if name}


def with_dependencies(
    nodes: Iterable[onnx.NodeProto], producers: Mapping[str, onnx.NodeProto]
) -> list[onnx.NodeProto]:
    """Returns `nodes` and all that they need, each after its needs and otherwise in order."""
    ordered: list[onnx.NodeProto] = []
    finished: dict[int, bool] = {}
    for root in nodes:
        if id(root) in finished:
            continue
        finished[id(root)] = False
        path = [(root, names_read(root))]  # not recursion: models are deeper than Python's stack
        while path:
            node, needs = path[-1]
            name = next(needs, None)
            if name is None:
                finished[id(node)] = True
                ordered.append(path.pop()[0])
            elif (producer := producers.get(name)) is None:
                continue
            elif id(producer) not in finished:
                finished[id(producer)] = False
                path.append((producer, names_read(producer)))
            elif not finished[id(producer)]:
                raise InputError(
                    f"Node {label_of(node)!r} ({node.op_type}) is on a cycle: its input {name!r} "
                    "depends on its own output. Export the model again."
                )
    return ordered
