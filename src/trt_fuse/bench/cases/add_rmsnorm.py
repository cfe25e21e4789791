"""The benchmark cases, peers and targets of `add_rmsnorm`."""

from typing import Any

import numpy as np

from trt_fuse.bench.case import BF16, Case, Function, Peer, Shape, liger_functions, normal
from trt_fuse.plugins.ops.add_rmsnorm.spec import SPEC
from trt_fuse.plugins.spec import Array


class AddRmsNormCase(Case):
    large_target = 0.88

    def eager(self) -> Function:
        from torch.nn import functional

        epsilon = self.attributes["epsilon"]

        def function(x: Any, residual: Any, gamma: Any) -> list[Any]:
            total = x + residual
            return [functional.rms_norm(total, gamma.shape, gamma, epsilon), total]

        return function

    def liger(self) -> Peer:
        kernel, epsilon = liger_functions().liger_fused_add_rms_norm, self.attributes["epsilon"]
        return Peer(lambda x, residual, gamma: list(kernel(x, residual, gamma, epsilon)))


def add_rmsnorm(shape: Shape) -> Case:
    def make_inputs(shape: Shape, random: np.random.Generator) -> list[Array]:
        return [*normal(random, (2, *shape), BF16), normal(random, shape[-1:], BF16)]

    attributes = SPEC.defaults | {"output_sum": 1}
    return AddRmsNormCase(SPEC.name, SPEC.plugin, attributes, shape, BF16, make_inputs, 2)


# Tokens by channels.
CASES = [
    add_rmsnorm((512, 4096)),  # T5-XXL, on FLUX's prompt
    add_rmsnorm((4096, 1024)),  # Qwen3 0.6B
    add_rmsnorm((8192, 4096)),  # Llama 8B
    add_rmsnorm((4096, 8192)),  # Llama 70B
]
