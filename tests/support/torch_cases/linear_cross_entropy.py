from torch.nn import functional

from support.torch_cases import ROWS, Labels, X, int_ones, ones
from support.torch_cases.softmax_cross_entropy import cross_entropy


def linear_cross_entropy(x, weight, labels, bias=None, reduction="mean", ignore_index=-100):
    logits = functional.linear(x, weight, bias)
    return cross_entropy(logits, labels, None, -1, reduction, ignore_index)


PLAIN = {"linear_cross_entropy": linear_cross_entropy}
CASES = [
    ("linear_cross_entropy", [ROWS, (37, 24), Labels(("n", 5), 37), (37,)], {}),
    ("linear_cross_entropy", [ROWS, (37, 24), Labels(("n", 5), 37)], {"reduction": "none"}),
]
REFUSALS = [
    ("linear_cross_entropy", (X, ones(5, 4), int_ones(2, 8)), "weight of shape"),
    ("linear_cross_entropy", (X, ones(), int_ones(2, 8)), "weight"),
    ("linear_cross_entropy", (X, ones(0, 3), int_ones(2, 8)), "at least one class"),
]
