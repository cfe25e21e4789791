import torch
from torch.nn import functional

from support.torch_cases import ROWS, X, ones

SAMPLES = ("n", 1, 24)


def adaln(
    x,
    branch=None,
    gate=None,
    gamma=None,
    beta=None,
    scale=None,
    shift=None,
    norm="layer",
    epsilon=1e-5,
):
    if branch is not None:
        x = x + (branch if gate is None else gate * branch)
    normalize = functional.rms_norm if norm == "rms" else functional.layer_norm
    y = normalize(x, x.shape[-1:], gamma, eps=epsilon)
    y = y if beta is None else y + beta
    y = y if scale is None else y * (1 + scale)
    return (y if shift is None else y + shift), x


PLAIN = {"adaln": adaln, "adaln_with_sum": adaln}
CASES = [
    ("adaln", [ROWS, ROWS, ROWS, (24,)], {"norm": "rms"}),
    ("adaln_with_sum", [ROWS, ROWS, SAMPLES, (24,), (24,), SAMPLES, (5, 24)], {"epsilon": 0.5}),
]
REFUSALS = [
    ("adaln", (X, None, X), "a branch for the gate"),
    ("adaln_with_sum", (X,), "a branch to add"),
    ("adaln", (X, X, ones(2, 8, 1)), "gate with x's last axis"),
    ("adaln", (X, X, X, None, None, ones(3, dtype=torch.float32)), "scale in float16"),
]
