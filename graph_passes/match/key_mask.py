"""Proves that an attention's mask only keeps or drops whole keys, and rebuilds it at that size."""

import itertools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx

from trt_fuse.graph_passes.ir import dtypes
from trt_fuse.graph_passes.ir.evaluation import Array, evaluate
from trt_fuse.graph_passes.ir.graph import Graph, Node, Value
from trt_fuse.graph_passes.ir.writer import Writer
from trt_fuse.graph_passes.match.layouts import Layout
from trt_fuse.graph_passes.match.site import Decline
from trt_fuse.graph_passes.match.walks import CASTS, MAX_STEPS, RESHAPES, trace

_DROPPED = -9984.0  # the mildest score that models give a dropped key: -10000, in BF16
_MOST_LEVELS = 4
_MOVES = (*RESHAPES, "Expand", "Tile", "Slice", "Gather", "Transpose", "Identity")
_ELEMENTWISE: dict[str, Callable[..., float]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Not": operator.not_,
    "And": lambda a, b: a and b,
    "Or": lambda a, b: a or b,
    "Equal": operator.eq,
    "Where": lambda condition, a, b: a if condition else b,
}

Levels = frozenset[float] | None  # every number that a tensor may hold, if they are few and known


@dataclass(frozen=True)
class KeyMask:
    """A mask, and how to compute it without its repetition for each query and head."""

    value: Value
    keeps_nonzero: bool
    # Operands come first. Each tensor is small already, one number, or made of earlier ones.
    parts: dict[Value, Value | float | Node]

    @property
    def inputs(self) -> list[Value]:
        return [part for part in self.parts.values() if isinstance(part, Value)]

    def write(self, writer: Writer) -> Value:
        """Returns a tensor that is true for the kept keys, which are on its last axis."""
        small: dict[Value, Value] = {}
        for value, part in self.parts.items():
            if not isinstance(part, Node):
                is_small = isinstance(part, Value)
                small[value] = value if is_small else writer.constant(part, value.dtype)
            elif part.op == "Expand" or part.op in CASTS:
                small[value] = writer.cast(small[part.inputs[0]], value.dtype)
            else:
                small[value] = writer.op(part.op, *(small[x] for x in part.inputs))
        is_nonzero = writer.cast(small[self.value], dtypes.BOOL)
        return is_nonzero if self.keeps_nonzero else writer.op("Not", is_nonzero)


class MaskReader:
    """Each method returns no mask if every key is kept, and raises Decline for any other kind."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._known: dict[Value, Levels] = {}

    def added(self, anchor: Node, mask: Value, scores: Layout, scale: float) -> list[KeyMask]:
        """Reads a tensor that is added to the scores, which are then multiplied by `scale`."""
        levels = self._levels(mask)
        masks = [] if levels == frozenset([0]) else [self._of_keys(anchor, mask, scores, False)]
        if levels is None or not _are_dropped(levels - {0}, scale):
            reason = f"it adds {mask.name!r} to the scores, which may do more than drop keys"
            raise Decline(anchor, "operand", reason)
        return masks

    def chosen(self, anchor: Node, mask: Value, scores: Layout, keeps: bool) -> list[KeyMask]:
        """Reads a boolean tensor that equals `keeps` where a key is kept."""
        return (
            []
            if self._levels(mask) == frozenset([keeps])
            else [self._of_keys(anchor, mask, scores, keeps)]
        )

    def require_dropping(self, anchor: Node, fill: Value, scale: float) -> None:
        if (levels := self._levels(fill)) is None or not _are_dropped(levels, scale):
            reason = f"it replaces scores with {fill.name!r}, which may do more than drop keys"
            raise Decline(anchor, "operand", reason)

    def _of_keys(self, anchor: Node, mask: Value, scores: Layout, keeps_nonzero: bool) -> KeyMask:
        parts: dict[Value, Value | float | Node] = {}

        def add(value: Value, depth: int) -> None:
            node, levels = value.made_by("Expand", *CASTS, *_ELEMENTWISE), self._levels(value)
            if value in parts:
                return
            if levels and len(levels) == 1:
                parts[value] = min(levels)
            elif _varies_only_with_keys(value, scores):
                parts[value] = value
            elif node and depth < MAX_STEPS:
                for operand in _operands(node):
                    add(operand, depth + 1)
                parts[value] = node
            else:
                reason = f"its mask {mask.name!r} may differ between queries or heads"
                raise Decline(anchor, "operand", f"{reason}, as a causal or full mask does")

        add(mask, 0)
        return KeyMask(mask, keeps_nonzero, parts)

    def _levels(self, value: Value, depth: int = 0) -> Levels:
        if value not in self._known:
            levels = self._derived(value, depth) if depth < 2 * MAX_STEPS else None
            if levels is None or len(levels) > _MOST_LEVELS:
                levels = frozenset((0, 1)) if value.dtype == dtypes.BOOL else None
            self._known[value] = levels
        return self._known[value]

    def _derived(self, value: Value, depth: int) -> Levels:
        node = value.made_by(*_MOVES, *CASTS, *_ELEMENTWISE, "ConstantOfShape", "GreaterOrEqual")
        if node is None or value.constant is not None:
            return _levels_of(evaluate(self._graph, value))
        if node.op == "ConstantOfShape":
            fill = node.attrs.get("value")
            return frozenset([0]) if fill is None else _levels_of(_stored(fill))
        if node.op == "GreaterOrEqual":
            return frozenset([1]) if _is_position_from_zero(node) else None
        operands = [self._levels(x, depth + 1) for x in _operands(node)]
        if node.op == "Where" and _is_nonzero_of(node.inputs[0], node.inputs[2]):
            operands[2] = frozenset([0])  # as in x.masked_fill(x.bool(), lowest)
        known = [levels for levels in operands if levels is not None]
        if len(known) < len(operands):
            return None
        if node.op in _ELEMENTWISE:
            return frozenset(itertools.starmap(_ELEMENTWISE[node.op], itertools.product(*known)))
        if value.dtype == dtypes.BOOL:
            return frozenset(level != 0 for level in known[0])
        return known[0] if value.dtype in dtypes.FLOATS or known[0] <= {0, 1} else None


def _operands(node: Node) -> Sequence[Value]:
    return node.inputs if node.op in _ELEMENTWISE else node.inputs[:1]


def _stored(tensor: onnx.TensorProto) -> Array | None:
    is_inline = tensor.data_location != onnx.TensorProto.EXTERNAL
    return onnx.numpy_helper.to_array(tensor) if is_inline else None


def _levels_of(array: Array | None) -> Levels:
    return None if array is None else frozenset(np.unique(array.astype(np.float64)).tolist())


def _are_dropped(levels: frozenset[float], scale: float) -> bool:
    return all(level * scale <= _DROPPED for level in levels)


def _is_nonzero_of(condition: Value, x: Value) -> bool:
    cast = trace(condition, lambda node: node.op in CASTS and node.output.dtype == dtypes.BOOL)
    return cast[0] is x


def _is_position_from_zero(comparison: Node) -> bool:
    """Whether it is `arange(n) >= 0`, with which transformers lets every query attend."""
    positions = trace(comparison.inputs[0], _keeps_positions)[0].made_by("Range")
    counts_up = positions and [x.scalar for x in positions.inputs[::2]] == [0, 1]
    return bool(counts_up) and comparison.inputs[1].scalar == 0


def _keeps_positions(node: Node) -> bool:
    return node.op in _MOVES or (node.op == "Add" and node.inputs[1].scalar == 0)


def _varies_only_with_keys(value: Value, scores: Layout) -> bool:
    if value.shape is None or len(value.shape) > len(scores.axes):
        return False
    pairs = zip(value.shape[::-1], scores.axes[::-1], strict=False)
    return all(size == 1 or axis in ("b", "t") for size, axis in pairs)
