"""Finds every cross-entropy loss, by following log-probabilities forward through the graph."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from trt_fuse.graph_passes.ir import dims
from trt_fuse.graph_passes.ir.graph import Graph, Node, Value
from trt_fuse.graph_passes.ir.loss_nodes import LIKELIHOOD_LOSS, LOSS_OPS, SOFTMAX_LOSS
from trt_fuse.graph_passes.match import log_probs, loss
from trt_fuse.graph_passes.match.log_probs import LogProbs
from trt_fuse.graph_passes.match.loss import Ignore, Loss
from trt_fuse.graph_passes.match.patterns import either, find, op, scalar, tensor
from trt_fuse.graph_passes.match.site import Decline
from trt_fuse.graph_passes.match.walks import is_vector_along, origin

_MAX_NODES = 64  # in one match, which keeps matching linear in the graph's size
_NEGATED = op("Neg", tensor("labels"))
_SMOOTHED = op("Add", op("Mul", tensor("labels"), scalar("picked")), scalar("uniform"))
_PICKED = op("GatherElements", tensor("x"), tensor("labels"))
_PICKED_ROWS = either(op("Squeeze", _PICKED), _PICKED)
_TOTAL = op("ReduceLogSumExp", tensor("x"))


def losses(graph: Graph) -> Iterator[Loss | Decline]:
    """Yields each loss that the rest of the graph reads, and each near miss."""
    forms: dict[Value, LogProbs | Loss] = {}
    for node in graph.nodes:
        if node.fault or not node.outputs:
            continue
        try:
            if form := _read(node, forms, graph.context.opset):
                forms[node.output] = form
        except Decline as decline:
            yield decline

    # Multiples of one loss share a plugin.
    multiples: dict[Node, list[Loss]] = defaultdict(list)
    for form in forms.values():
        if isinstance(form, Loss) and form.labels and _is_needed(form, forms):
            multiples[form.anchor].append(form)
    for anchor, group in multiples.items():
        first = forms[anchor.output]
        assert isinstance(first, Loss)
        yield group[0] if len(group) == 1 else first


def _is_needed(form: Loss, forms: dict[Value, LogProbs | Loss]) -> bool:
    def absorbs(reader: Node) -> bool:
        longer = forms.get(reader.output) if reader.outputs else None
        return isinstance(longer, Loss) and form.output.producer in longer.nodes

    return form.output.escapes or not all(map(absorbs, form.output.outputs))


def _read(node: Node, forms: dict[Value, LogProbs | Loss], opset: int) -> LogProbs | Loss | None:
    if node.op in LOSS_OPS:
        return _of_loss_node(node, forms.get(node.inputs[0]))
    if started := log_probs.start(node, opset) or _of_log_sum_exp(node):
        return started
    operands = [
        (value, form)
        for value in node.inputs
        if (form := forms.get(value)) and len(form.nodes) < _MAX_NODES
        # The rows of a loss must exist for their shape to be read.
        if not (isinstance(form, Loss) and value.shape_readers)
    ]
    if node.op in ("Add", "Sub"):
        terms = [form for _, form in operands if isinstance(form, Loss)]
        return loss.combine(terms[0], terms[1], node) if len(terms) == 2 else None
    # In t * log(t) * log_softmax(x), the plain Log is part of the labels.
    operands.sort(key=lambda operand: getattr(operand[1], "from_probabilities", False))
    for value, form in operands:
        longer: LogProbs | Loss | None
        if isinstance(form, Loss):
            longer = loss.extend(form, node)
        elif node.op in ("GatherElements", "ReduceSum", "ReduceMean") and node.inputs[0] is value:
            longer = _over_classes(form, value, node)
        else:
            longer = log_probs.extend(form, value, node)
        if longer:
            return longer
    return None


def _of_loss_node(node: Node, form: LogProbs | Loss | None) -> Loss:
    scores, labels = node.inputs[:2]
    if node.op == SOFTMAX_LOSS:
        extra = node.outputs[1] if node.outputs[1:] and node.outputs[1].name else None
        form = LogProbs((), scores, 1, scores.shape, written=extra and (extra, "log_softmax"))
    elif not isinstance(form, LogProbs) or form.factors or form.axis not in (1, None):
        reason = f"{scores.name!r} isn't a log-softmax or a logarithm with classes on axis 1"
        raise Decline(node, "operand", f"{reason}, so this {LIKELIHOOD_LOSS} is only a look-up")
    if form.shape is None:
        raise Decline(node, "shape", f"the rank of {form.logits.name!r} is unknown")
    found = Loss(
        node, (*form.nodes, node), node.output, form, 1, labels, node.input(2), -form.scale
    )
    index = None if found.is_soft else node.attrs.get("ignore_index")
    ignore = None if index is None else Ignore(origin(labels), index)
    return replace(found, ignore=ignore, reduction=node.attrs.get("reduction", "mean"))


def _over_classes(form: LogProbs, value: Value, node: Node) -> Loss | None:
    try:
        if not form.shape:
            raise Decline(node, "shape", f"the rank of {form.logits.name!r} is unknown")
        if value.rank != len(form.shape):
            raise Decline(node, "shape", "its labels have more axes than its logits")
        return _gathered(form, node) if node.op == "GatherElements" else _summed(form, node)
    except Decline:
        if form.from_probabilities or not (form.factors or node.op == "GatherElements"):
            return None  # too unlike a loss to report as a near miss
        raise


def _gathered(form: LogProbs, node: Node) -> Loss:
    assert form.shape is not None
    labels, axis = node.inputs[1], node.attrs["axis"] % len(form.shape)
    if form.axis not in (axis, None):
        raise Decline(node, "axis", f"it picks along axis {axis}, but the classes are {form.axis}")
    if labels.shape is None or labels.rank != len(form.shape) or labels.shape[axis] != 1:
        reason = f"its indices {dims.describe(labels.shape)} aren't known to be one for each row"
        raise Decline(node, "shape", reason)
    weights = _class_weights([factor for _, factor in form.factors], form, axis, node)
    found = Loss(node, (*form.nodes, node), node.output, form, axis, labels, weights, form.scale)
    return replace(found, gathered=True, aligned=dims.without(labels.shape, axis) == found.rows)


def _summed(form: LogProbs, node: Node) -> Loss:
    assert form.shape is not None
    axes = node.axes or ()
    axis = form.axis if form.axis is not None else max(axes, default=0)
    is_total = axes != (axis,)
    if is_total and axes != tuple(range(len(form.shape))):
        reason = f"it sums over axes {list(axes)}, not over the class axis {axis} or over all"
        raise Decline(node, "axis", reason)
    scale, classes = form.scale, form.shape[axis]
    if node.op == "ReduceMean":
        if not isinstance(classes, int) or not classes:
            raise Decline(node, "shape", "it averages over a number of classes that isn't fixed")
        scale /= classes
    factors = [factor for _, factor in form.factors]
    labels = next((f for f in factors if _may_be_soft_labels(f, form.shape, axis)), None)
    if labels:
        factors.remove(labels)
    weights = _class_weights(factors, form, axis, node)
    reduction = {"ReduceSum": "sum", "ReduceMean": "mean"}[node.op] if is_total else "none"
    found = Loss(node, (*form.nodes, node), node.output, form, axis, labels, weights, scale)
    if labels is None:
        if reduction == "mean" and weights:
            raise Decline(node, "operand", "it has class weights but no labels")
        return replace(found, reduction=reduction, picked=0.0, uniform=scale)
    if form.from_probabilities and origin(labels) is origin(form.logits):
        raise Decline(node, "operand", "it is an entropy")
    return _with_plain_labels(
        replace(found, reduction=reduction, aligned=labels.shape == form.shape)
    )


def _may_be_soft_labels(factor: Value, shape: dims.Shape, axis: int) -> bool:
    if factor.shape is None or dims.conflict(factor.shape, shape):
        return False
    # The other axes can be broadcast when the model runs, but that would change a softmax.
    classes, pairs = shape[axis], zip(factor.shape, shape, strict=True)
    is_fixed = isinstance(classes, int) and classes > 1
    is_broadcast = any(1 in pair and pair[0] != pair[1] for pair in pairs)
    return (is_fixed or factor.shape[axis] == classes) and not is_broadcast


def _class_weights(factors: list[Value], form: LogProbs, axis: int, node: Node) -> Value | None:
    like = Value("", shape=form.shape)
    for index, factor in enumerate(factors):
        if index or not is_vector_along(factor, axis, like):
            reason = (
                f"{factor.name!r}, of shape {dims.describe(factor.shape)}, isn't known to be the "
                f"labels or class weights of {dims.describe(form.shape)}"
            )
            raise Decline(node, "operand", reason)
    return factors[0] if factors else None


def _with_plain_labels(found: Loss) -> Loss:
    """Moves a negation and label smoothing from soft labels into the loss's coefficients."""
    assert found.labels is not None
    if match := find(_NEGATED, found.labels):
        found = replace(found, labels=match["labels"], picked=-found.picked)
    assert found.labels is not None
    match = find(_SMOOTHED, found.labels)
    if match and match["labels"].shape == found.labels.shape:
        picked, uniform = (float(match[name].scalar) for name in ("picked", "uniform"))
        if 0 < picked <= 1 and 0 < uniform <= 1 and isinstance(found.shape[found.axis], int):
            labels, scale = match["labels"], found.picked
            return replace(found, labels=labels, picked=scale * picked, uniform=scale * uniform)
    return found


def _of_log_sum_exp(node: Node) -> Loss | None:
    """Matches x[label] - logsumexp(x), or its negative."""
    if node.op != "Sub":
        return None
    for scale, (picked, total) in ((1.0, node.inputs), (-1.0, node.inputs[::-1])):
        first = find(_PICKED_ROWS, picked)
        second = first and find(_TOTAL, total, x=first["x"])
        if not first or not second:
            continue
        x, gather, reduce = first["x"], first.nodes[-1], second.nodes[-1]
        if not x.rank or reduce.axes != (gather.attrs["axis"] % x.rank,):
            return None
        squeezes = [n.axes for n in first.nodes if n.op == "Squeeze"]
        if squeezes not in ([], [reduce.axes]) or not picked.shape or picked.shape != total.shape:
            return None
        nodes = (*first.nodes, *second.nodes, node)
        found = _gathered(LogProbs((), x, reduce.axes[0], x.shape, scale=scale), gather)
        return replace(found, anchor=node, nodes=nodes, output=node.output)
    return None
