"""The benchmark cases, peers and targets of `linear_cross_entropy`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from trt_fuse.bench.case import FP16, Baseline, Case, Function, Shape, normal
from trt_fuse.bench.cases.matmul import operand_scale
from trt_fuse.plugins.host import TensorSpec
from trt_fuse.plugins.ops.linear_cross_entropy.spec import SPEC
from trt_fuse.plugins.spec import Array

_LOGIT_SCALE = 1 / 2  # small enough that the tensor cores' rounding stays within the check
_DISTINCT_CLASSES = 1021  # a prime, so that no two tiles of the weight are alike


class HeadCase(Case):
    """Its shape is (tokens, hidden, classes). The weight repeats its first rows."""

    baseline = Baseline.COMPILE
    baseline_target = 1.2
    max_workspace_share = 0.02

    @property
    def item_size(self) -> int:
        return max(self.shape[1], _DISTINCT_CLASSES)

    def full_inputs(self, sample: Sequence[TensorSpec]) -> list[TensorSpec]:
        tokens, hidden, classes = self.shape
        shapes = [(tokens, hidden), (classes, hidden), (tokens,)]
        return [replace(spec, shape=shape) for spec, shape in zip(sample, shapes, strict=True)]

    def expected(self, inputs: Sequence[Array]) -> list[Array]:
        x, weight, labels = inputs
        # In a softmax's sum, a class that occurs n times is one class with a bias of log(n).
        bias = np.log(np.bincount(np.arange(self.shape[-1]) % len(weight)))
        labels = labels % len(weight)
        attributes = {**self.attributes, "with_bias": 1}
        (loss,) = SPEC.evaluate(attributes, [x, weight, labels, bias])
        return [loss + bias[labels]]

    def workspace_share(self, workspace_bytes: int) -> float:
        tokens, _, classes = self.shape
        return workspace_bytes / (tokens * classes * np.dtype(self.dtype).itemsize)

    def eager(self) -> Function:
        from torch.nn import functional

        reduction = self.attributes["reduction"]

        def function(x: Any, weight: Any, labels: Any) -> list[Any]:
            logits = functional.linear(x, weight)
            return [functional.cross_entropy(logits, labels, reduction=reduction)]

        return function


def head(shape: Shape, dtype: DTypeLike) -> Case:
    def make_inputs(shape: Shape, random: np.random.Generator) -> list[Array]:
        tokens, hidden, classes = shape
        scale = operand_scale(_LOGIT_SCALE, hidden)
        x = normal(random, (tokens, hidden), dtype, scale)
        weight = normal(random, (min(classes, _DISTINCT_CLASSES), hidden), dtype, scale)
        return [x, weight, random.integers(0, classes, tokens)]

    return HeadCase(SPEC.name, SPEC.plugin, {"reduction": "none"}, shape, dtype, make_inputs)


CASES = [
    head((8192, 768, 50257), FP16),  # GPT-2
    head((4096, 4096, 128256), FP16),  # Llama 3 8B
]
