"""Reads a constant of any size. The view itself holds only the contents of small ones."""

from typing import Any

from numpy.typing import NDArray

from trt_fuse.graph_passes.io.model_io import read_tensor
from trt_fuse.graph_passes.ir.graph import Graph, Value


def stored_values(graph: Graph, value: Value) -> NDArray[Any] | None:
    """The contents of an initializer or Constant node, also of an outer graph, else None."""
    graph, value = graph.origin(value)
    if value.constant is not None:
        return value.constant
    if copy := value.made_by("Identity"):
        return stored_values(graph, copy.inputs[0])
    constant = value.made_by("Constant")
    # An engine has no input for an initializer, even if the model lists it as one.
    tensor = constant.attrs.get("value") if constant else graph.initializer(value)
    return None if tensor is None else read_tensor(tensor, graph.context.folder)
