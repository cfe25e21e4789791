"""Edits the graphsurgeon graph that Polygraphy holds, and will save, in place."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnx
import onnx_graphsurgeon as gs

from trt_fuse.graph_passes.io.model_io import Model


def model_of(graph: gs.Graph) -> Model:
    # Polygraphy doesn't say where the model came from. By default it has loaded every weight.
    return Model(gs.export_onnx(graph, do_type_check=False), Path())


class LiveGraph:
    """Updates a graph, keeping its tensor objects and other plugins' edits for Polygraphy."""

    def __init__(self, graph: gs.Graph) -> None:
        self.original = model_of(graph)
        self._graph = graph
        self._tensors = graph.tensors()
        self._nodes = _by_content(self.original.proto, graph)

    def update(self, model: onnx.ModelProto) -> None:
        """Applies what differs between `model` and the last one, at first the original."""
        graph, source = self._graph, gs.import_onnx(model)
        wanted = _by_content(model, source)
        dropped = [self._nodes.pop(key) for key in self._nodes.keys() - wanted.keys()]
        added = {key: node for key, node in wanted.items() if key not in self._nodes}
        for name, tensor in source.tensors().items():
            ours = self._tensors.setdefault(name, tensor)
            if isinstance(ours, gs.Variable):
                ours.dtype, ours.shape = tensor.dtype, tensor.shape
        for node in dropped:
            node.inputs, node.outputs = [], []
        for node in added.values():
            node.inputs = [self._tensors.get(tensor.name, tensor) for tensor in node.inputs]
            node.outputs = [self._tensors.get(tensor.name, tensor) for tensor in node.outputs]
        self._nodes |= added

        dropped_ids = set(map(id, dropped))
        graph.nodes = [*(n for n in graph.nodes if id(n) not in dropped_ids), *added.values()]
        graph.functions = source.functions
        graph.import_domains = source.import_domains
        graph.toposort()


def _by_content(model: onnx.ModelProto, graph: gs.Graph) -> dict[bytes, gs.Node]:
    pairs = zip(model.graph.node, graph.nodes, strict=True)
    return {proto.SerializeToString(): node for proto, node in pairs}


def before_next_use(graph: gs.Graph, action: Callable[[], None]) -> None:
    """Runs `action` once, just before any attribute of `graph` is next read.

    This has to swap the object's class. `polygraphy plugin replace` creates the graph itself, calls
    us once per site, and exports the graph straight after the last call. It has no closing hook,
    and shows us neither the config nor which site is the last. Applying each site at once would
    rerun the passes per site, which is quadratic in the model's size.
    """
    plain = type(graph)

    class Intercepting(plain):  # type: ignore[misc, valid-type]
        def __getattribute__(self, name: str) -> Any:
            object.__setattr__(self, "__class__", plain)
            action()
            return getattr(self, name)

    graph.__class__ = Intercepting
