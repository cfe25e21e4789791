"""The benchmark cases, peers and targets of `groupnorm`."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from trt_fuse.bench.case import BF16, FP16, Case, Function, Shape, normal
from trt_fuse.plugins.host import Format
from trt_fuse.plugins.ops.groupnorm.spec import SPEC
from trt_fuse.plugins.spec import Array


class GroupNormCase(Case):
    small_target = large_target = 0.60  # a large group is read twice, and the floor reads it once

    def eager(self) -> Function:
        import torch
        from torch.nn import functional

        groups, epsilon = self.attributes["groups"], self.attributes["epsilon"]
        with_silu, is_last = self.attributes["activation"] == "silu", self.format == Format.HWC8

        def function(x: Any, gamma: Any, beta: Any, addend: Any = None) -> list[Any]:
            total = x if addend is None else x + addend[:, :, None, None]
            y = functional.group_norm(total, groups, gamma, beta, epsilon)
            y = functional.silu(y) if with_silu else y
            return [y.contiguous(memory_format=torch.channels_last) if is_last else y]

        return function


def groupnorm(shape: Shape, layout: Format, mode: str = "silu", dtype: DTypeLike = FP16) -> Case:
    with_addend = "add" in mode

    def make_inputs(shape: Shape, random: np.random.Generator) -> list[Array]:
        gamma, beta, addend = normal(random, (3, shape[1]), dtype)
        return [normal(random, shape, dtype), gamma, beta, addend[None]][: 3 + with_addend]

    activation = "silu" if "silu" in mode else "none"
    attributes = SPEC.defaults | {"activation": activation, "with_addend": int(with_addend)}
    return GroupNormCase(
        SPEC.name, SPEC.plugin, attributes, shape, dtype, make_inputs, 1, layout, mode
    )


# From the UNets of Stable Diffusion 1.5 and XL, and the VAE.
_GROUP_NORMS = [
    ((2, 320, 64, 64), "silu"),
    ((2, 640, 32, 32), "add silu"),
    ((2, 1280, 16, 16), "silu"),
    ((2, 2560, 8, 8), "silu"),
    ((2, 960, 64, 64), "silu"),
    ((2, 960, 128, 128), "silu"),
    ((1, 128, 512, 512), "silu"),
]

CASES = [
    *(groupnorm(shape, layout, mode) for layout in Format for shape, mode in _GROUP_NORMS),
    # FLUX's VAE, and the same in FP16.
    *(groupnorm((1, 512, 128, 128), Format.HWC8, dtype=dtype) for dtype in (FP16, BF16)),
    groupnorm((1, 128, 512, 512), Format.HWC8, dtype=BF16),
]
