"""What an optimization profile adds to the shapes that a model declares."""

from collections.abc import Mapping, Sequence

import onnx

from trt_fuse.graph_passes.io.model_io import Model
from trt_fuse.graph_passes.ir.evaluation import Array, evaluate
from trt_fuse.graph_passes.ir.graph import Graph, Value
from trt_fuse.graph_passes.view import open_view, without_weights

Shapes = Mapping[str, Sequence[int]]
ShapeRange = tuple[Shapes, Shapes]  # the smallest and the largest shape of each input


class ProfileShapes:
    """Infers a tensor again with the profile's sizes. Ask only where the model's own don't do.

    The first question costs a pass over the model, and a fix that follows from an answer ties
    the model to the profile.
    """

    def __init__(self, model: Model, root: Graph, shapes: ShapeRange | None) -> None:
        self.was_used = False
        self._model, self._root, self._shapes = model, root, shapes
        self._views: dict[tuple[int, int], dict[Graph, Graph]] = {}

    def settled(self, graph: Graph, value: Value) -> Value:
        """Returns `value` with the shape and data that follow from the axes where min == max."""
        return self._inferred(graph, value, 0, 1)

    def ends(self, graph: Graph, value: Value) -> tuple[Value, Value]:
        """Returns `value` as it is at the min shapes and at the max shapes."""
        return self._inferred(graph, value, 0, 0), self._inferred(graph, value, 1, 1)

    def values(self, graph: Graph, value: Value) -> Array | None:
        """Returns a tensor's contents if they follow from constants and fixed sizes."""
        array = evaluate(graph, value)
        return self.settled(graph, value).constant if array is None else array

    def number(self, graph: Graph, value: Value) -> int | None:
        """Returns a count, a position or a condition, if it is known."""
        array = self.values(graph, value)
        return int(array.item()) if array is not None and array.size == 1 else None

    def size(self, graph: Graph, value: Value, axis: int) -> int | None:
        """Returns the length of an axis, if it is fixed."""
        size = _size(value, axis)
        return _size(self.settled(graph, value), axis) if size is None else size

    def _inferred(self, graph: Graph, value: Value, low: int, high: int) -> Value:
        if self._shapes is None:
            return value
        if (low, high) not in self._views:
            trial = without_weights(self._model.proto)
            fix_input_sizes(trial.graph, (self._shapes[low], self._shapes[high]))
            view = open_view(Model(trial, self._model.folder))
            self._views[low, high] = dict(zip(self._root.walk(), view.walk(), strict=True))
        twin = self._views[low, high][graph].values.get(value.name, value)
        self.was_used |= _known(twin) != _known(value)
        return twin


def fix_input_sizes(graph: onnx.GraphProto, shapes: ShapeRange) -> None:
    """Declares the size of each input axis whose smallest and largest sizes are equal."""
    smallest, largest = shapes
    for declared in graph.input:
        sizes = zip(smallest.get(declared.name, ()), largest.get(declared.name, ()), strict=True)
        for dim, (low, high) in zip(declared.type.tensor_type.shape.dim, sizes, strict=False):
            if low == high:
                dim.dim_value = low


def _size(value: Value, axis: int) -> int | None:
    size = value.shape[axis] if value.shape else None
    return size if isinstance(size, int) else None


def _known(value: Value) -> object:
    """The sizes and elements that are numbers. Symbols differ from one view to the next."""
    elements = None if value.data is None else value.data.reshape(-1).tolist()
    return [
        items and [None if isinstance(item, str) else item for item in items]
        for items in (value.shape, elements)
    ]
