"""One file for each op in plugins/ops/ops.txt, for the tests that all PyTorch operators share.

Each has three tables:

    PLAIN       by operator, a function in plain PyTorch that gives at least its results
    CASES       (operator, the inputs' shapes, keyword arguments); an "n" in a shape is the batch
    REFUSALS    (operator, arguments, a pattern for the error)
"""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Labels:
    shape: tuple
    classes: int


def ones(*shape, dtype=torch.float16):
    return torch.ones(shape, dtype=dtype)


def int_ones(*shape):
    return ones(*shape, dtype=torch.int64)


IMAGE, ROWS = ("n", 16, 5, 7), ("n", 5, 24)
X, C = ones(2, 8, 3), ones(8)
