from torch.nn import functional

from support.torch_cases import ROWS, Labels, X, int_ones
from support.torch_cases.softmax import softmax


def cross_entropy(
    logits,
    labels,
    weights=None,
    axis=1,
    reduction="mean",
    ignore_index=-100,
    label_smoothing=0.0,
    from_probabilities=False,
    log=False,
):
    scores = (logits.log() if from_probabilities else logits).movedim(axis, 1)
    labels = labels.movedim(axis, 1) if labels.is_floating_point() else labels.long()
    options = {"reduction": reduction, "label_smoothing": label_smoothing}
    loss = functional.cross_entropy(scores, labels, weights, ignore_index=ignore_index, **options)
    return loss, *softmax(logits, axis, log)


PLAIN = {
    "softmax_cross_entropy": cross_entropy,
    "softmax_cross_entropy_with_softmax": cross_entropy,
}
CASES = [
    ("softmax_cross_entropy", [("n", 11, 5), Labels(("n", 5), 11)], {"ignore_index": 2}),
    (
        "softmax_cross_entropy_with_softmax",
        [ROWS, Labels(("n", 5), 24)],
        {"axis": -1, "reduction": "none", "label_smoothing": 0.125, "log": True},
    ),
]
REFUSALS = [
    ("softmax_cross_entropy", (X, int_ones(2, 8)), "labels of the logits' shape less"),
    ("softmax_cross_entropy", (X, int_ones(2, 3).byte()), "labels in int32 or int64"),
    ("softmax_cross_entropy", (X, int_ones(2, 3), None, 1, "mean", 2**31), "32-bit integer"),
]
