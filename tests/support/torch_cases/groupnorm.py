from torch.nn import functional

from support.torch_cases import IMAGE, C, X, ones


def groupnorm(x, gamma, beta, addend=None, groups=32, epsilon=1e-5, activation="none"):
    if addend is not None:
        x = x + addend.reshape(*addend.shape, *[1] * (x.ndim - 2))
    y = functional.group_norm(x, groups, gamma, beta, epsilon)
    return [functional.silu(y) if activation == "silu" else y]


PLAIN = {"groupnorm": groupnorm}
CASES = [
    ("groupnorm", [IMAGE, (16,), (16,), ("n", 16)], {"groups": 4, "activation": "silu"}),
    ("groupnorm", [("n", 12, 5, 7), (12,), (12,)], {"groups": 3, "epsilon": 0.5}),
]
REFUSALS = [
    ("groupnorm", (X, C, C, None, 3), "divides the channels, unlike 3"),
    ("groupnorm", (X, C, C, None, 0), "of at least 1, not 0"),
    ("groupnorm", (X, C, C, ones(3, 8), 2), r"addend of shape \(N,C\)"),
    ("groupnorm", (X, C, C, None, 2, 0.1, "relu"), "'none' or 'silu', not 'relu'"),
]
