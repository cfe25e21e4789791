"""The cross entropy of logits with hard or soft labels, and optionally their softmax."""

import numpy as np

from trt_fuse.plugins.ops.softmax.spec import log_softmax
from trt_fuse.plugins.spec import FLAG, INT32_MIN, Array, Attribute, OpSpec, choice, integer

NO_IGNORE_INDEX = INT32_MIN
IGNORE_INDEX = integer(NO_IGNORE_INDEX)
REDUCTION = choice("none", "sum", "mean", default="mean")


def _reference(
    logits: Array,
    labels: Array,
    weights: Array | None = None,
    *,
    axis: int,
    weighted: int,
    reduction: str,
    ignore_index: int,
    label_smoothing: float,
    from_probabilities: int,
    extra_output: str,
) -> list[Array]:
    rows = np.moveaxis(logits, axis, -1)
    classes = rows.shape[-1]
    weights = weights if weighted and weights is not None else np.ones(classes)
    log_p = np.log(rows) if from_probabilities else log_softmax(rows, -1)

    if labels.dtype.kind == "i":
        losses, shares = _hard_losses(log_p, labels, weights, ignore_index, label_smoothing)
    else:
        targets = (1 - label_smoothing) * np.moveaxis(labels, axis, -1) + label_smoothing / classes
        losses = -(weights * targets * log_p).sum(-1)
        shares = np.ones_like(losses)

    total = losses.sum().reshape(1)
    loss = {"none": losses, "sum": total, "mean": total / shares.sum()}[reduction]
    if extra_output == "none":
        return [loss]
    return [loss, np.moveaxis(np.exp(log_p) if extra_output == "softmax" else log_p, -1, axis)]


def _hard_losses(
    log_p: Array, labels: Array, weights: Array, ignore_index: int, smoothing: float
) -> tuple[Array, Array]:
    """Returns each row's loss, and what the row adds to the divisor of a mean."""
    classes = log_p.shape[-1]
    ignored = np.asarray(labels == ignore_index) & (ignore_index != NO_IGNORE_INDEX)
    valid = (labels >= 0) & (labels < classes)
    index = np.where(valid, labels, 0)
    picked = np.take_along_axis(log_p, index[..., None], -1)[..., 0]
    losses = -(1 - smoothing) * weights[index] * picked
    if smoothing:
        losses -= smoothing / classes * (weights * log_p).sum(-1)
    losses = np.where(ignored, 0, np.where(valid, losses, np.nan))
    return losses, np.where(valid & ~ignored, weights[index], 0)


SPEC = OpSpec(
    name="softmax_cross_entropy",
    plugin="SoftmaxCrossEntropy",
    attributes={
        "axis": integer(1),
        "weighted": FLAG,
        "reduction": REDUCTION,
        "ignore_index": IGNORE_INDEX,
        "label_smoothing": Attribute(0.0, (0, 1), requirement="from 0 to 1"),
        "from_probabilities": FLAG,
        "extra_output": choice("none", "softmax", "log_softmax", default="none"),
    },
    min_rank=2,
    reference=_reference,
)
