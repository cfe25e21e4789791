"""The benchmark cases, peers and targets of `geglu`."""

from typing import Any

import numpy as np

from trt_fuse.bench.case import FP16, Case, Function, Shape, normal
from trt_fuse.plugins.ops.geglu.spec import SPEC
from trt_fuse.plugins.spec import Array


class GeGluCase(Case):
    def eager(self) -> Function:
        from torch.nn import functional

        def function(x: Any) -> list[Any]:
            value, gate = x.chunk(2, -1)
            return [value * functional.gelu(gate)]

        return function


def geglu(shape: Shape) -> Case:
    def make_inputs(shape: Shape, random: np.random.Generator) -> list[Array]:
        return [normal(random, shape, FP16)]

    return GeGluCase(SPEC.name, SPEC.plugin, {}, shape, FP16, make_inputs)


CASES = [
    geglu((2, 4096, 2560)),
    geglu((2, 256, 10240)),
    geglu((2, 1024, 10240)),
    geglu((4, 4096, 5120)),
]
