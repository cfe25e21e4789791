"""A matched cross-entropy loss, and the ops that may follow its sum over the classes."""

from dataclasses import dataclass, replace

from trt_fuse.graph_passes.ir import dims, dtypes
from trt_fuse.graph_passes.ir.graph import Node, Value
from trt_fuse.graph_passes.match.log_probs import LogProbs, constant_factor, same_source
from trt_fuse.graph_passes.match.walks import CASTS, RESHAPES, is_exact_cast, origin, trace


@dataclass(frozen=True)
class Ignore:
    """Rows count as zero where `labels` equals `index`."""

    labels: Value
    index: int


@dataclass(frozen=True)
class Loss:
    """Each row is picked * sum(w * labels * logp) + uniform * sum(w * logp), over the classes.

    Being linear, the form absorbs signs and constant factors wherever they were written, and
    label smoothing is just a sum of two losses. A row's plain loss has picked = -1.
    """

    anchor: Node
    nodes: tuple[Node, ...]
    output: Value
    log_probs: LogProbs
    axis: int
    labels: Value | None
    weights: Value | None
    picked: float
    uniform: float = 0.0
    reduction: str = "none"
    ignore: Ignore | None = None
    # The labels index GatherElements: they have a class axis, and count from the end if negative.
    gathered: bool = False
    # Whether the labels are known to have a row for each row of logits, and no more.
    aligned: bool = True

    @property
    def shape(self) -> dims.Shape:
        assert self.log_probs.shape is not None
        return self.log_probs.shape

    @property
    def rows(self) -> dims.Shape:
        return dims.without(self.shape, self.axis)

    @property
    def is_soft(self) -> bool:
        return self.labels is not None and self.labels.dtype in dtypes.FLOATS


def extend(loss: Loss, node: Node) -> Loss | None:
    """Extends the match by a node that reads the loss. A reduction or mask becomes the anchor."""
    value = loss.output
    longer = replace(loss, nodes=(*loss.nodes, node), output=node.output)
    if node.op == "Div" and node.inputs[0] is value and _is_row_count(node.inputs[1], loss):
        return replace(longer, anchor=node, reduction="mean")
    if (factor := constant_factor(node, value)) is not None:
        return replace(longer, picked=loss.picked * factor, uniform=loss.uniform * factor)
    if loss.reduction != "none":
        return None
    if node.inputs[0] is value and _drops_class_axis(node, loss):
        return longer
    if not loss.aligned and not loss.is_soft:
        return None
    if node.op in ("ReduceSum", "ReduceMean") and node.axes == tuple(range(value.rank or 0)):
        if node.op == "ReduceSum":
            return replace(longer, anchor=node, reduction="sum")
        if loss.is_soft or not (loss.weights or loss.ignore):
            return replace(longer, anchor=node, reduction="mean")
    if node.op == "Where" and not (loss.is_soft or loss.ignore) and value.rank == len(loss.rows):
        mask, if_true, if_false = node.inputs
        ignore = _ignored_by(mask, keeps=if_true is value)
        is_zeroed = (if_false if if_true is value else if_true).is_filled_with(0)
        if ignore and is_zeroed and ignore.labels.shape == node.output.shape == loss.rows:
            return replace(longer, anchor=node, ignore=ignore)
    return None


def combine(a: Loss, b: Loss, node: Node) -> Loss | None:
    """Matches label smoothing: a hard-label loss plus the same loss against every class."""
    sign = -1 if node.op == "Sub" else 1
    b = replace(b, picked=sign * b.picked, uniform=sign * b.uniform)
    exact, flat = (a, b) if a.labels else (b, a)
    if flat.labels or not exact.labels or exact.is_soft or not exact.aligned:
        return None
    keys = [(x.axis, x.reduction, x.ignore, _weights(x), x.output.rank) for x in (exact, flat)]
    if keys[0] != keys[1] or not same_source(a.log_probs, b.log_probs):
        return None
    if exact.picked * flat.uniform <= 0 or not isinstance(exact.shape[exact.axis], int):
        return None
    nodes = (*dict.fromkeys((*exact.nodes, *flat.nodes)), node)
    uniform = exact.uniform + flat.uniform
    return replace(exact, anchor=node, nodes=nodes, output=node.output, uniform=uniform)


def _weights(loss: Loss) -> Value | None:
    return loss.weights and trace(loss.weights, lambda n: n.op in RESHAPES or is_exact_cast(n))[0]


def _drops_class_axis(node: Node, loss: Loss) -> bool:
    if loss.output.rank != len(loss.shape):
        return False
    if node.op == "Gather":
        index = node.inputs[1]
        is_only = index.shape == () and index.scalar in (0, -1)
        return is_only and node.attrs["axis"] % len(loss.shape) == loss.axis
    return node.op == "Squeeze" and node.axes == (loss.axis,)


def _ignored_by(mask: Value, *, keeps: bool) -> Ignore | None:
    """Finds the ignore_index behind a mask of the rows to keep (`keeps`) or to ignore."""
    mask, steps = trace(mask, lambda n: n.op == "Not" or _keeps_truth(n))
    negated = sum(step.op == "Not" for step in steps) % 2 == 1
    equal = mask.made_by("Equal")
    if equal is None or negated != keeps:
        return None
    for labels, index in (equal.inputs, equal.inputs[::-1]):
        if labels.dtype in dtypes.INDICES and index.scalar is not None and labels.rank == mask.rank:
            return Ignore(origin(labels), index.scalar)
    return None


def _keeps_truth(node: Node) -> bool:
    return node.op in CASTS and node.inputs[0].dtype == dtypes.BOOL


def _is_row_count(divisor: Value, loss: Loss) -> bool:
    """Whether dividing the sum by `divisor` gives the mean as ONNX and PyTorch define it."""
    if loss.reduction != "sum" or divisor.rank != 0 or (loss.weights and not loss.is_soft):
        return False
    count, _ = trace(divisor, _keeps_count)
    if loss.ignore is None:
        size = None if count.data is None else count.data.item()
        return loss.aligned and size == dims.product(loss.rows)
    total = count.made_by("ReduceSum")
    if total is None or not _is_wide(count):
        return False
    flags, _ = trace(total.inputs[0], lambda n: is_exact_cast(n) and not _keeps_truth(n))
    return _ignored_by(flags, keeps=True) == loss.ignore


def _keeps_count(node: Node) -> bool:
    return node.op in CASTS and _is_wide(node.output)


def _is_wide(value: Value) -> bool:
    return value.dtype in (*dtypes.FLOATS, *dtypes.INDICES)
