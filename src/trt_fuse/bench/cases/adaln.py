"""The benchmark cases, peers and targets of `adaln`."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from trt_fuse.bench.case import BF16, FP32, Case, Function, Shape, normal
from trt_fuse.plugins.ops.adaln.spec import SPEC
from trt_fuse.plugins.spec import Array


class AdaLnCase(Case):
    large_target = 0.88

    def eager(self) -> Function:
        from torch.nn import functional

        epsilon = self.attributes["epsilon"]

        def modulate(x: Any, scale: Any, shift: Any) -> list[Any]:
            normalized = functional.layer_norm(x.to(scale.dtype), x.shape[-1:], eps=epsilon)
            return [(normalized * (1 + scale) + shift).to(x.dtype)]

        def gated(x: Any, branch: Any, gate: Any, scale: Any, shift: Any) -> list[Any]:
            total = (x + gate * branch).to(x.dtype)
            return [*modulate(total, scale, shift), total]

        return gated if self.attributes["with_gate"] else modulate


def adaln(shape: Shape, gated: bool = True, modulation: DTypeLike = BF16) -> Case:
    """A shape of two axes is the tokens and channels of one sample."""

    def make_inputs(shape: Shape, random: np.random.Generator) -> list[Array]:
        samples = (*shape[:-2], 1, shape[-1])
        rows = normal(random, (1 + gated, *shape), BF16)
        return [*rows, *normal(random, (2 + gated, *samples), modulation)]

    gate = dict.fromkeys(["with_branch", "with_gate", "output_sum"], int(gated))
    attributes = SPEC.defaults | {"epsilon": 1e-6, "with_scale": 1, "with_shift": 1} | gate
    batched = 1 + gated if len(shape) == 2 else 3 + 2 * gated
    mode = " ".join(["gated"] * gated + ["FP32 modulation"] * (modulation == FP32))
    return AdaLnCase(
        SPEC.name, SPEC.plugin, attributes, shape, BF16, make_inputs, batched, mode=mode
    )


CASES = [
    adaln((4608, 3072), gated=False),  # FLUX.1's first single block
    adaln((4096, 3072)),  # FLUX.1
    adaln((2, 4096, 1536)),  # SD3.5 medium
    adaln((32760, 1536), modulation=FP32),  # Wan 1.3B
]
