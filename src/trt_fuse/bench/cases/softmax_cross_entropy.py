"""The benchmark cases, peers and targets of `softmax_cross_entropy`."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from trt_fuse.bench.case import (
    BF16,
    FP16,
    FP32,
    Case,
    Function,
    Peer,
    Shape,
    liger_functions,
    normal,
)
from trt_fuse.plugins.ops.softmax_cross_entropy.spec import SPEC
from trt_fuse.plugins.spec import Array


class CrossEntropyCase(Case):
    def eager(self) -> Function:
        from torch.nn import functional

        reduction = self.attributes["reduction"]
        with_softmax = self.attributes["extra_output"] == "softmax"

        def function(logits: Any, labels: Any) -> list[Any]:
            loss = functional.cross_entropy(logits, labels, reduction=reduction)
            return [loss, logits.softmax(1)] if with_softmax else [loss]

        return function

    def liger(self) -> Peer | None:
        with_softmax = self.attributes["extra_output"] == "softmax"
        if len(self.shape) != 2 or not self.mode.startswith("hard") or with_softmax:
            return None
        loss, reduction = liger_functions().liger_cross_entropy, self.attributes["reduction"]
        return Peer(lambda *inputs: [loss(*inputs, reduction=reduction)], capturable=False)


def cross_entropy(
    shape: Shape, dtype: DTypeLike, soft: bool = False, reduction: str = "none", extra: str = "none"
) -> Case:
    def make_inputs(shape: Shape, random: np.random.Generator) -> list[Array]:
        if soft:
            labels = (random.random(shape, np.float32) * (2 / shape[1])).astype(dtype)
        else:
            labels = random.integers(0, shape[1], (shape[0], *shape[2:]))
        return [normal(random, shape, dtype), labels]

    attributes = {"axis": 1, "reduction": reduction, "extra_output": extra}
    words = ["soft" if soft else "hard", reduction, extra]
    mode = " ".join(word for word in words if word != "none")
    return CrossEntropyCase(
        SPEC.name, SPEC.plugin, attributes, shape, dtype, make_inputs, 2, mode=mode
    )


CASES = [
    cross_entropy((8192, 50257), FP16),
    cross_entropy((4096, 128256), FP16),
    cross_entropy((256, 1000), FP32),
    cross_entropy((8, 19, 512, 1024), FP16),
    cross_entropy((65536, 1000), FP32, soft=True),
    cross_entropy((4096, 32000), FP16, soft=True),
    cross_entropy((4096, 32000), BF16),
    cross_entropy((1, 128256), FP16),
    cross_entropy((1048576, 2), FP32),
    cross_entropy((1048576, 19), FP16),
    cross_entropy((8192, 50257), FP16, reduction="mean"),
    cross_entropy((4096, 32000), FP16, extra="softmax"),
]
