"""The benchmark cases, peers and targets of `transpose`."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

from trt_fuse.bench.case import DISTINCT_ELEMENTS, FP16, FP32, Case, Function, Shape, normal
from trt_fuse.plugins.ops.transpose.spec import SPEC
from trt_fuse.plugins.spec import Array


class TransposeCase(Case):
    large_target = 0.85

    def expected(self, inputs: Sequence[Array]) -> list[Array]:
        (x,) = inputs
        axis = int(self.attributes["perm"].partition(",")[0])
        count = max(DISTINCT_ELEMENTS * x.shape[axis] // x.size, 1)
        return super().expected([x.take(range(x.shape[axis])[-count:], axis)])

    def eager(self) -> Function:
        perm = tuple(map(int, self.attributes["perm"].split(",")))
        return lambda x: [x.permute(perm).contiguous()]


def transpose(shape: Shape, dtype: DTypeLike, perm: Shape = (1, 0)) -> Case:
    def make_inputs(shape: Shape, random: np.random.Generator) -> list[Array]:
        period = 2**19 - 1  # a prime, so that no two rows or columns are alike
        return [np.resize(normal(random, (period,), dtype), shape)]

    axes = list(map(str, perm))
    attributes, mode = {"perm": ",".join(axes)}, f"perm={''.join(axes)}"
    batched = int(perm[0] == 0)
    return TransposeCase(
        SPEC.name, SPEC.plugin, attributes, shape, dtype, make_inputs, batched, mode=mode
    )


CASES = [
    transpose((8192, 8192), FP16),
    transpose((16, 320, 128, 128), FP16, (0, 2, 3, 1)),
    transpose((8, 1024, 16, 64), FP16, (0, 2, 1, 3)),
    transpose((4097, 4099), FP16),
    transpose((4096, 4096), FP32),
    transpose((1024, 1024), FP16),
]
