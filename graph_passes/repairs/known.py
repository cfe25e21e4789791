"""Looks up values and sizes that are known at build time, from the model or else the profile."""

from trt_fuse.graph_passes.ir.evaluation import Array, evaluate
from trt_fuse.graph_passes.ir.graph import Graph, Value
from trt_fuse.graph_passes.repairs.profile_shapes import ProfileShapes


def known_values(graph: Graph, value: Value, profile: ProfileShapes) -> Array | None:
    """Returns a tensor's contents if they follow from constants and fixed sizes."""
    array = evaluate(graph, value)
    return profile.settled(graph, value).constant if array is None else array


def known_number(graph: Graph, value: Value, profile: ProfileShapes) -> int | None:
    """Returns a count, a position or a condition, if it is known."""
    array = known_values(graph, value, profile)
    return int(array.item()) if array is not None and array.size == 1 else None


def known_size(graph: Graph, value: Value, axis: int, profile: ProfileShapes) -> int | None:
    """Returns the length of an axis, if it is fixed."""
    size = _size(value, axis)
    return _size(profile.settled(graph, value), axis) if size is None else size


def _size(value: Value, axis: int) -> int | None:
    size = value.shape[axis] if value.shape else None
    return size if isinstance(size, int) else None
