"""Reads a constant of any size. The view itself holds only the contents of small ones."""

from typing import Any

from numpy.typing import NDArray

from trt_fuse.graph_passes.io.model_io import read_tensor
from trt_fuse.graph_passes.ir.graph import Graph, Value


def stored_values(graph: Graph, value: Value) -> NDArray[Any] | None:
    """The contents of an initializer or Constant node, also of an outer graph, else None."""
    if value.constant is not None:
        return value.constant
    if copy := value.made_by("Identity"):
        return stored_values(graph, copy.inputs[0])
    if constant := value.made_by("Constant"):
        tensor = constant.attrs.get("value")
        return None if tensor is None else read_tensor(tensor, graph.context.folder)
    if value.producer is not None:
        return None
    # An engine has no input for an initializer, even if the model lists it as one.
    for tensor in graph.proto.initializer:
        if tensor.name == value.name:
            return read_tensor(tensor, graph.context.folder)
    if graph.parent is None or any(given.name == value.name for given in graph.proto.input):
        return None
    outer = graph.parent.values.get(value.name)
    return None if outer is None else stored_values(graph.parent, outer)
