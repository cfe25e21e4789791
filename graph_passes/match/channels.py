"""Follows the channels of a tensor through nodes that only move data, however they spell that.

The outer axes (batch, tokens, heads) may be dynamic, so a node may reorder them but must keep each
whole. The other axes are small and static, and NumPy moves a label for each of their elements.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from trt_fuse.graph_passes.ir import dims
from trt_fuse.graph_passes.ir.dims import Dim, Shape
from trt_fuse.graph_passes.ir.evaluation import Array, evaluate
from trt_fuse.graph_passes.ir.graph import Graph, Node, Value
from trt_fuse.graph_passes.match.slices import is_whole, spans_of
from trt_fuse.graph_passes.match.walks import CASTS, RESHAPES, is_float_cast, permutation, trace


@dataclass(frozen=True, eq=False)
class Channels:
    """What each channel of a tensor holds, which is the same at every index of its outer axes."""

    labels: Array  # of the tensor's rank, with length 1 on the outer axes
    axes: tuple[int | None, ...]  # for each axis, which of the source's outer axes it is, if any
    outer: Shape  # the lengths of those, in the source

    @classmethod
    def of(cls, labels: Array, outer: Shape) -> "Channels":
        """Returns the channels of a source whose outer axes come first."""
        axes = (*range(len(outer)), *[None] * labels.ndim)
        return cls(labels.reshape(*[1] * len(outer), *labels.shape), axes, outer)

    @property
    def shape(self) -> Shape:
        sizes = zip(self.axes, self.labels.shape, strict=True)
        return tuple(size if axis is None else self.outer[axis] for axis, size in sizes)

    @property
    def has_outer_axes_first(self) -> bool:
        return None not in self.axes[: len(self.outer)]

    def holding(self, labels: Array) -> "Channels":
        return Channels(labels, self.axes, self.outer)

    def is_outer(self, axis: int) -> bool:
        return self.axes[axis] is not None


Known = Mapping[Value, Channels]


def moved(graph: Graph, value: Value, known: Known) -> Channels | None:
    """Returns the channels of `value`, if its node only moves those of `known` tensors."""
    node = value.made_by(*_RULES)
    if node is None or node.inputs[2 if node.op == "ScatterND" else 0] not in known:
        return None
    try:
        found = _RULES[node.op](_Step(graph, node, value, known))
    except (IndexError, ValueError):
        return None  # the node fails when it runs
    return None if found is None or dims.conflict(found.shape, value.shape) else found


def is_move(node: Node) -> bool:
    return node.op in _RULES


def alike(a: Dim, b: Dim) -> bool:
    """Whether two lengths are equal, or one is the other broadcast with a dynamic axis."""
    if isinstance(a, int) or isinstance(b, int):
        return a == b
    return dims.broadcast((a,), (b,))[0] in (a, b)


def keeps_outer_axes(before: Shape, after: Shape, count: int) -> bool:
    """Whether a reshape from `before` to `after` leaves its first `count` axes as they are."""
    if min(len(before), len(after)) < count:
        return False
    unproven = sum(not alike(a, b) for a, b in zip(before[:count], after, strict=False))
    # The number of elements doesn't change, which proves one more length.
    rest_is_equal = dims.product(before[count:]) == dims.product(after[count:])
    return unproven <= rest_is_equal


@dataclass(frozen=True)
class _Step:
    graph: Graph
    node: Node
    result: Value
    known: Known

    @property
    def x(self) -> Channels:
        return self.known[self.node.inputs[0]]


def _cast(step: _Step) -> Channels | None:
    return step.x if is_float_cast(step.node) else None


def _transpose(step: _Step) -> Channels:
    x, order = step.x, permutation(step.node)
    return Channels(x.labels.transpose(order), tuple(x.axes[axis] for axis in order), x.outer)


def _reshape(step: _Step) -> Channels | None:
    x, shape, count = step.x, step.result.shape, len(step.x.outer)
    if shape is None or not x.has_outer_axes_first or not keeps_outer_axes(x.shape, shape, count):
        return None
    inner = [size if isinstance(size, int) else -1 for size in shape[count:]]
    axes = (*x.axes[:count], *[None] * len(inner))
    return Channels(x.labels.reshape(*[1] * count, *inner), axes, x.outer)


def _squeeze(step: _Step) -> Channels | None:
    x, gone = step.x, step.node.axes
    if x.has_outer_axes_first or gone is None or any(map(x.is_outer, gone)):
        return _reshape(step)
    axes = tuple(role for axis, role in enumerate(x.axes) if axis not in gone)
    return Channels(x.labels.squeeze(gone), axes, x.outer)


def _expand(step: _Step) -> Channels | None:
    x, shape = step.x, step.result.shape
    is_no_op = shape is not None and len(shape) == len(x.axes) and all(map(alike, shape, x.shape))
    return x if is_no_op else None


def _cut(step: _Step) -> Channels | None:
    x, spans = step.x, spans_of(step.node, step.result)
    index = [slice(None)] * len(x.axes)
    for axis, span in spans or ():
        if not x.is_outer(axis):
            index[axis] = span
        elif not is_whole(span, x.shape[axis]):
            return None
    return x.holding(x.labels[tuple(index)]) if spans else None


def _gather(step: _Step) -> Channels | None:
    x, axis = step.x, step.node.attrs["axis"] % len(step.x.axes)
    if x.is_outer(axis) or (indices := evaluate(step.graph, step.node.inputs[1])) is None:
        return None
    axes = (*x.axes[:axis], *[None] * indices.ndim, *x.axes[axis + 1 :])
    return Channels(np.take(x.labels, indices, axis), axes, x.outer)


def _concat(step: _Step) -> Channels | None:
    x, axis = step.x, step.node.attrs["axis"]
    parts = [step.known[value] for value in step.node.inputs if value in step.known]
    if len(parts) < len(step.node.inputs) or x.is_outer(axis):
        return None
    if any(part.axes != x.axes for part in parts):
        return None
    return x.holding(np.concatenate([part.labels for part in parts], axis))


def _scatter(step: _Step) -> Channels | None:
    """Follows `out[..., 0::2] = y`. What is left of a tensor that isn't followed is None."""
    data, indices, updates = step.node.inputs
    y = step.known[updates]
    before = step.known.get(data) or _unlabelled(data, y)
    if (
        before is None
        or before.axes != y.axes
        or step.node.attrs.get("reduction", "none") != "none"
    ):
        return None
    if (grid := _grid(step.graph, indices)) is None:
        return None
    index = [np.arange(size) for size in before.labels.shape]
    for axis, ramp in enumerate(grid):
        if y.is_outer(axis):
            if not _counts_to(ramp, y.shape[axis]):
                return None
        elif isinstance(ramp, str) or len(ramp) != y.shape[axis]:
            return None
        else:
            index[axis] = ramp
    labels = before.labels.copy()
    labels[np.ix_(*index)] = y.labels
    return y.holding(labels)


def _unlabelled(data: Value, like: Channels) -> Channels | None:
    if data.shape is None or len(data.shape) != len(like.axes):
        return None
    sizes: list[Any] = [1 if like.is_outer(axis) else n for axis, n in enumerate(data.shape)]
    if not all(isinstance(size, int) for size in sizes):
        return None
    found = like.holding(np.full(sizes, None))
    return found if all(map(alike, found.shape, data.shape)) else None


# The indices along one axis: a vector, or the dynamic length up to which they count from 0.
_Ramp = Array | str


def _counts_to(ramp: _Ramp, size: Dim) -> bool:
    if isinstance(ramp, str):
        return alike(ramp, size)
    return isinstance(size, int) and np.array_equal(ramp, np.arange(size))


def _grid(graph: Graph, indices: Value) -> Sequence[_Ramp] | None:
    """Returns the ramp of each axis, if ScatterND's indices are every combination of those."""
    count = (indices.rank or 0) - 1
    if not indices.shape or indices.shape[-1] != count:
        return None
    ramps: list[_Ramp | None]
    if (concat := indices.made_by("Concat")) and concat.attrs["axis"] in (-1, count):
        ramps = [_ramp(graph, part, axis, count) for axis, part in enumerate(concat.inputs)]
    elif (stored := evaluate(graph, indices)) is not None:
        ramps = [_along(stored[..., axis], axis) for axis in range(count)]
    else:
        return None
    found = [ramp for ramp in ramps if ramp is not None]
    return found if len(found) == count else None


def _ramp(graph: Graph, part: Value, axis: int, rank: int) -> _Ramp | None:
    """Reads one coordinate of a grid of `rank` axes, which may vary along `axis` alone."""
    unsqueeze = part.made_by("Unsqueeze")
    if unsqueeze is None or unsqueeze.axes != (rank,):
        stored = evaluate(graph, part)
        return None if stored is None or stored.shape[-1] != 1 else _along(stored[..., 0], axis)
    vector, _ = trace(unsqueeze.inputs[0], lambda node: node.op == "Expand")
    if vector.shape is None:
        return None
    shape: Any = (1,) * (rank - len(vector.shape)) + vector.shape
    if (stored := evaluate(graph, vector)) is not None:
        return _along(stored.reshape(shape), axis)
    counter = trace(vector, lambda node: node.op in RESHAPES)[0].made_by("Range")
    if counter is None or (counter.inputs[0].scalar, counter.inputs[2].scalar) != (0, 1):
        return None
    is_along = isinstance(shape[axis], str) and set(dims.without(shape, axis)) <= {1}
    return str(shape[axis]) if is_along else None


def _along(array: Array, axis: int) -> Array | None:
    rows = np.moveaxis(array, axis, -1).reshape(math.prod(np.delete(array.shape, axis)), -1)
    return np.asarray(rows[0]) if (rows == rows[0]).all() else None


_RULES: dict[str, Callable[[_Step], Channels | None]] = {
    **dict.fromkeys(CASTS, _cast),
    **dict.fromkeys(RESHAPES, _reshape),
    **dict.fromkeys(("Slice", "Split"), _cut),
    "Concat": _concat,
    "Expand": _expand,
    "Gather": _gather,
    "ScatterND": _scatter,
    "Squeeze": _squeeze,
    "Transpose": _transpose,
}
