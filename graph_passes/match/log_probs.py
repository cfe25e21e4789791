"""Matches a log-softmax, and the factors and reshapes between it and the sum of a loss."""

import math
from dataclasses import dataclass, replace
from typing import Literal

from trt_fuse.graph_passes.ir import dims
from trt_fuse.graph_passes.ir.graph import Node, Value
from trt_fuse.graph_passes.ir.loss_formula import FIRST_OPSET_WITH_SOFTMAX_AXIS
from trt_fuse.graph_passes.match.patterns import find, op, tensor
from trt_fuse.graph_passes.match.walks import is_float_cast, origin, trace

_MINUS_LOG_SUM_EXP = op("Sub", tensor("x"), op("ReduceLogSumExp", tensor("x")))
_MAX_FACTORS = 2  # soft labels and class weights


@dataclass(frozen=True)
class LogProbs:
    """scale * view(log_softmax(logits)) * factors, element by element."""

    nodes: tuple[Node, ...]
    logits: Value
    # The class axis, after `view`. None for a plain Log of probabilities, where any axis may be it.
    axis: int | None
    shape: dims.Shape | None
    from_probabilities: bool = False
    # The first tensor to hold the softmax or its logarithm, and which of them it holds.
    written: tuple[Value, Literal["softmax", "log_softmax"]] | None = None
    view: Node | None = None
    scale: float = 1.0
    factors: tuple[tuple[Node, Value], ...] = ()  # each Mul, and its other operand


def start(node: Node, opset: int) -> LogProbs | None:
    """Starts a match at a node that takes the logarithm of probabilities."""
    if node.op == "LogSoftmax":
        return _of_softmax(node, (node,), "log_softmax", opset)
    if node.op == "Log":
        source, casts = trace(node.inputs[0], is_float_cast)
        if softmax := source.made_by("Softmax"):
            return _of_softmax(softmax, (softmax, *casts, node), "softmax", opset)
        return LogProbs((node,), node.inputs[0], None, source.shape, from_probabilities=True)
    if node.op == "Sub" and (match := find(_MINUS_LOG_SUM_EXP, node.output)):
        total = next(n for n in match.nodes if n.op == "ReduceLogSumExp")
        if total.axes and len(total.axes) == 1 and total.attrs["keepdims"]:
            x, written = match["x"], (node.output, "log_softmax")
            return LogProbs(match.nodes[::-1], x, total.axes[0], x.shape, written=written)  # type: ignore[arg-type]
    return None


def extend(form: LogProbs, value: Value, node: Node) -> LogProbs | None:
    """Extends the match by `node`, which reads its result `value`. Returns None if it can't."""
    longer = replace(form, nodes=(*form.nodes, node))
    if (factor := constant_factor(node, value)) is not None:
        return replace(longer, scale=form.scale * factor)
    if node.op == "Mul" and len(form.factors) < _MAX_FACTORS:
        return replace(longer, factors=(*form.factors, (node, other_operand(node, value))))
    if form.view or form.factors or form.axis is None or not form.shape or not node.output.shape:
        return None
    viewed = replace(longer, view=node, shape=node.output.shape, written=None)
    if node.op == "Transpose":
        perm = list(node.attrs.get("perm", range(len(form.shape))[::-1]))
        return replace(viewed, axis=perm.index(form.axis))
    if node.op == "Slice":
        axes = node.input(3)
        if axes is None or axes.constant is None:
            return None
        return None if form.axis in axes.constant % len(form.shape) else viewed
    is_last = form.axis == len(form.shape) - 1
    if node.op in ("Reshape", "Flatten") and is_last and node.output.shape[-1] == form.shape[-1]:
        return replace(viewed, axis=len(node.output.shape) - 1)
    return None


def constant_factor(node: Node, value: Value) -> float | None:
    """Returns c if all that `node` does is multiply `value` by the constant c."""
    if node.op == "Neg":
        return -1.0
    if is_float_cast(node) and node.inputs[0] is value:
        return 1.0
    if node.op != "Mul" and not (node.op == "Div" and node.inputs[0] is value):
        return None
    number = other_operand(node, value).scalar
    if not number or not math.isfinite(number) or node.output.rank != value.rank:
        return None
    return float(number if node.op == "Mul" else 1 / number)


def other_operand(node: Node, value: Value) -> Value:
    return node.inputs[node.inputs[0] is value]


def same_source(a: LogProbs, b: LogProbs) -> bool:
    keys = [(origin(f.logits), f.view, f.axis, f.from_probabilities) for f in (a, b)]
    return keys[0] == keys[1]


def _of_softmax(
    node: Node, nodes: tuple[Node, ...], kind: Literal["softmax", "log_softmax"], opset: int
) -> LogProbs | None:
    logits, axis = node.inputs[0], node.attrs["axis"]
    if logits.rank:
        axis %= logits.rank
    if opset < FIRST_OPSET_WITH_SOFTMAX_AXIS and logits.rank != axis + 1:
        return None
    return LogProbs(nodes, logits, axis, logits.shape, written=(node.output, kind))
