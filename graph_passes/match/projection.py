"""Logits as a projection of hidden states, however their rows are moved or cut on the way.

What happens to the rows of the logits can as well happen to the rows of the hidden states, which
are far narrower. So each step is read as a move of a tensor that always has its hidden axis last.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from trt_fuse.graph_passes.ir import dims
from trt_fuse.graph_passes.ir.graph import Node, Value
from trt_fuse.graph_passes.ir.writer import Writer
from trt_fuse.graph_passes.match.product import PRODUCTS, Product, product_of
from trt_fuse.graph_passes.match.site import Decline
from trt_fuse.graph_passes.match.walks import (
    CASTS,
    MAX_STEPS,
    RESHAPES,
    is_float_cast,
    is_vector_along,
    permutation,
)

Move = Callable[[Writer, Value], Value]
Route = list[tuple[Node, Value]]  # each node after the product, and the logits as it reads them

_ARITHMETIC = ("Add", "Mul", "Div", "Sub", "Tanh")
_ON_THE_WAY = (*CASTS, *RESHAPES, *_ARITHMETIC, "Transpose", "Slice", "Gather")


@dataclass(frozen=True)
class Stage:
    """The logits after `node`."""

    node: Node
    shape: dims.Shape
    axis: int  # of the classes
    move: Move | None = None  # what `node` does to the hidden states, if anything


@dataclass(frozen=True)
class Projection:
    product: Product
    bias: Value | None
    stages: Sequence[Stage]  # the first is the product's


def route_to(logits: Value) -> tuple[Node, Route] | None:
    """The product with one matrix that the logits come from, if there is one."""
    route: Route = []
    while len(route) < MAX_STEPS and (node := logits.made_by(*_ON_THE_WAY)):
        operands = node.inputs if node.op in ("Add", "Mul") else node.inputs[:1]
        logits = max(operands, key=_likeness_to_logits)
        route.insert(0, (node, logits))
    node = logits.made_by(*PRODUCTS)
    if node is None or node.inputs[1].rank != 2 or (node.inputs[0].rank or 0) < 2:
        return None
    return node, route


def _likeness_to_logits(operand: Value) -> tuple[int, int, bool]:
    shape = operand.shape or ()
    return sum(size != 1 for size in shape), len(shape), operand.producer is not None


def projection_of(start: Node, route: Route) -> Projection:
    """Raises Decline if a step does more to the logits than add a bias, or move or drop rows."""
    product, shape = product_of(start), _shape_after(start)
    stages = [Stage(start, shape, len(shape) - 1)]
    bias = product.addend and _as_bias(product.addend, start, stages[0])
    for node, logits in route:
        last = stages[-1]
        if node.op == "Add" and bias is None:
            bias = _as_bias(node.inputs[node.inputs[0] is logits], node, last)
            stages.append(Stage(node, last.shape, last.axis))
        elif is_float_cast(node):
            stages.append(Stage(node, last.shape, last.axis))
        elif node.op in _MOVES:
            stages.append(_MOVES[node.op](node, last))
        else:
            reason = f"the {node.op} {node.label!r} changes the logits after their projection"
            raise Decline(node, "operand", reason)
    return Projection(product, bias, stages)


def _shape_after(node: Node) -> dims.Shape:
    if node.output.shape is None:
        raise Decline(node, "shape", f"the rank of {node.output.name!r} is unknown")
    return node.output.shape


def _as_bias(addend: Value, node: Node, stage: Stage) -> Value:
    if not is_vector_along(addend, stage.axis, Value("", shape=stage.shape)):
        shape = dims.describe(addend.shape)
        raise Decline(node, "operand", f"{addend.name!r}, of shape {shape}, isn't one bias a class")
    return addend


def _row_axis(axis: int, stage: Stage) -> int:
    return axis - (axis > stage.axis)


def _transposed(node: Node, last: Stage) -> Stage:
    perm = permutation(node)
    rows = [_row_axis(axis, last) for axis in perm if axis != last.axis]

    def move(writer: Writer, x: Value) -> Value:
        return x if rows == sorted(rows) else writer.op("Transpose", x, perm=[*rows, len(rows)])

    return Stage(node, _shape_after(node), perm.index(last.axis), move)


def _sliced(node: Node, last: Stage) -> Stage:
    given = node.input(3)
    if given is None or given.constant is None:
        raise Decline(node, "axis", f"the Slice {node.label!r} doesn't name constant axes")
    axes = _cut_axes(given.constant.tolist(), node, last)

    def move(writer: Writer, x: Value) -> Value:
        rows = writer.constant(axes, given.dtype)
        return writer.op("Slice", x, *node.inputs[1:3], rows, *filter(None, [node.input(4)]))

    shape = list(_shape_after(node))
    shape[last.axis] = last.shape[last.axis]
    return Stage(node, tuple(shape), last.axis, move)


def _gathered(node: Node, last: Stage) -> Stage:
    (axis,), shape = _cut_axes([node.attrs["axis"]], node, last), _shape_after(node)
    added = len(shape) - len(last.shape)
    return Stage(
        node,
        shape,
        last.axis + added * (axis < last.axis),
        lambda writer, x: writer.op("Gather", x, node.inputs[1], axis=axis),
    )


def _cut_axes(axes: list[int], node: Node, last: Stage) -> list[int]:
    axes = [axis % len(last.shape) for axis in axes]
    if last.axis in axes:
        raise Decline(node, "axis", f"the {node.op} {node.label!r} takes only some of the classes")
    return [_row_axis(axis, last) for axis in axes]


def _reshaped(node: Node, last: Stage) -> Stage:
    shape = _shape_after(node)
    wanted = last.shape[last.axis], dims.product(last.shape[last.axis + 1 :])
    axes = [i for i, size in enumerate(shape) if (size, dims.product(shape[i + 1 :])) == wanted]
    if not axes or not (move := _regrouping(node, last, shape, axes[-1])):
        reason = f"the {node.op} {node.label!r} isn't known to keep each row of classes whole"
        raise Decline(node, "shape", reason)
    return Stage(node, shape, axes[-1], move)


def _regrouping(node: Node, last: Stage, shape: dims.Shape, axis: int) -> Move | None:
    """Gives the hidden states the rows of `shape`, in the same order."""
    rows = [size if isinstance(size, int) else -1 for size in dims.without(shape, axis)]
    if rows.count(-1) <= 1 and 0 not in rows:
        return lambda writer, x: _with_rows(writer, x, writer.ints(rows))
    if node.op in ("Squeeze", "Unsqueeze") and node.axes:
        classes = last.axis if node.op == "Squeeze" else axis
        axes = [each - (each > classes) for each in node.axes]
        return None if classes in node.axes else lambda writer, x: writer.along(node.op, x, axes)
    if node.op != "Reshape":
        return None
    # A 0 copies a size by its place, and only the axes before the classes have kept theirs.
    target, allowzero = node.inputs[1], node.attrs.get("allowzero")
    later = [] if target.data is None else target.data.tolist()[min(axis, last.axis) :]
    if not allowzero and 0 in later[axis <= last.axis :]:
        return None
    places = [i for i in range(len(shape)) if i != axis]
    attrs = {"allowzero": 1} if allowzero else {}
    return lambda writer, x: _with_rows(
        writer, x, writer.op("Gather", target, writer.ints(places)), **attrs
    )


def _with_rows(writer: Writer, x: Value, rows: Value, **attrs: int) -> Value:
    hidden = writer.along("Unsqueeze", writer.size(x, -1), [0])
    target = writer.op("Concat", rows, hidden, axis=0)
    if target.constant is not None:
        target = writer.ints(target.constant)
    return writer.op("Reshape", x, target, **attrs)


_MOVES: dict[str, Callable[[Node, Stage], Stage]] = {
    **dict.fromkeys(RESHAPES, _reshaped),
    "Gather": _gathered,
    "Slice": _sliced,
    "Transpose": _transposed,
}
