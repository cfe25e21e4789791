"""The benchmark cases, peers and targets of `softmax`."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from trt_fuse.bench.case import FP16, FP32, Case, Function, Shape, normal
from trt_fuse.plugins.ops.softmax.spec import SPEC
from trt_fuse.plugins.spec import Array


class SoftmaxCase(Case):
    large_target = 0.85

    def eager(self) -> Function:
        import torch

        axis, scale = self.attributes["axis"], self.attributes["scale"]
        function: Any = torch.log_softmax if self.attributes["log"] else torch.softmax
        return lambda x: [function(x if scale == 1 else x * scale, axis)]


def softmax(
    shape: Shape, dtype: DTypeLike, axis: int = -1, log: bool = False, scale: float = 1.0
) -> Case:
    def make_inputs(shape: Shape, random: np.random.Generator) -> list[Array]:
        # Spread out, or every probability of a long row would be below the check's tolerance.
        return [normal(random, shape, dtype, 3 / scale)]

    attributes = {"axis": axis, "log": int(log), "scale": scale}
    words = {f"axis={axis}": axis != -1, "log": log, "scaled": scale != 1}
    mode = " ".join(word for word, applies in words.items() if applies)
    return SoftmaxCase(SPEC.name, SPEC.plugin, attributes, shape, dtype, make_inputs, mode=mode)


CASES = [
    softmax((32768, 1024), FP16),
    softmax((4096, 128256), FP16),
    softmax((8192, 50257), FP16),
    softmax((16, 4096, 77), FP16),
    softmax((2, 12, 1024, 1024), FP16, scale=0.125),
    softmax((8, 19, 512, 1024), FP16, axis=1),
    softmax((4096, 32000), FP32, log=True),
    softmax((1024, 1000), FP16),
]
