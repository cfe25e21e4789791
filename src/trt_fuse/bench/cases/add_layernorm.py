"""The benchmark cases, peers and targets of `add_layernorm`."""

from typing import Any

import numpy as np

from trt_fuse.bench.case import FP16, Case, Function, Shape, normal
from trt_fuse.plugins.ops.add_layernorm.spec import SPEC
from trt_fuse.plugins.spec import Array


class AddLayerNormCase(Case):
    def eager(self) -> Function:
        from torch.nn import functional

        epsilon = self.attributes["epsilon"]

        def function(x: Any, residual: Any, gamma: Any, beta: Any, bias: Any = None) -> list[Any]:
            total = x + residual if bias is None else x + bias + residual
            return [functional.layer_norm(total, gamma.shape, gamma, beta, epsilon), total]

        return function


def add_layernorm(shape: Shape, with_bias: bool = False) -> Case:
    def make_inputs(shape: Shape, random: np.random.Generator) -> list[Array]:
        vectors = normal(random, (2 + with_bias, shape[-1]), FP16)
        return [*normal(random, (2, *shape), FP16), *vectors]

    attributes = SPEC.defaults | {"with_bias": int(with_bias), "output_sum": 1}
    mode = "bias" if with_bias else ""
    return AddLayerNormCase(
        SPEC.name, SPEC.plugin, attributes, shape, FP16, make_inputs, 2, mode=mode
    )


CASES = [
    add_layernorm((2, 4096, 320)),
    add_layernorm((2, 256, 1280)),
    add_layernorm((2, 4096, 640), with_bias=True),
    add_layernorm((2, 1024, 1280)),
    add_layernorm((16, 1024, 1280)),
]
