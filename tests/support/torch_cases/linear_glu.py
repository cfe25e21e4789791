import functools

import torch
from torch.nn import functional

from support.torch_cases import X, ones

ACTIVATIONS = {
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
}


def linear_glu(
    x,
    weight,
    weight2=None,
    bias=None,
    bias2=None,
    activation="gelu",
    gate_first=False,
    transpose_weight=False,
):
    results = [
        functional.linear(x, matrix if transpose_weight else matrix.T, addend)
        for matrix, addend in [(weight, bias), (weight2, bias2)]
        if matrix is not None
    ]
    value, gate = torch.cat(results, -1).chunk(2, -1)[:: -1 if gate_first else 1]
    return [value * ACTIVATIONS[activation](gate)]


PLAIN = {"linear_glu": linear_glu}
CASES = [
    ("linear_glu", [("n", 5, 7), (7, 18)], {"gate_first": True}),
    (
        "linear_glu",
        [("n", 5, 8), (16, 8), (16, 8), (16,), (16,)],
        {"activation": "silu", "transpose_weight": True},
    ),
]
W = ones(3, 4)
REFUSALS = [
    ("linear_glu", (X, ones(4, 4)), r"weight of shape \(K,N\)"),
    ("linear_glu", (X, ones(3, 5)), "one with an even N"),
    ("linear_glu", (X, W, ones(3, 6)), "weight2 of weight's shape"),
    ("linear_glu", (X, W, W, ones(4)), "a bias for each weight"),
    ("linear_glu", (X, W, None, None, ones(4)), "a bias for each weight"),
    ("linear_glu", (X, W, None, ones(2)), r"bias of shape \(N\)"),
]
