"""The benchmark cases, peers and targets of `linear_glu`."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from trt_fuse.bench.case import BF16, FP16, Baseline, Case, Function, Shape, normal
from trt_fuse.bench.cases.matmul import operand_scale
from trt_fuse.plugins.ops.linear_glu.spec import SPEC
from trt_fuse.plugins.spec import Array

_PRODUCT_SCALE = 1 / 8  # small enough that the tensor cores' rounding stays within the check


class LinearGluCase(Case):
    """Its shape is (rows, depth, the columns of the value and the gate together)."""

    baseline = Baseline.COMPILE
    baseline_target = 1.25

    @property
    def item_size(self) -> int:
        return max(self.shape[1:])

    def eager(self) -> Function:
        from torch.nn import functional

        def geglu(x: Any, weight: Any, bias: Any) -> list[Any]:
            value, gate = functional.linear(x, weight, bias).chunk(2, -1)
            return [value * functional.gelu(gate)]

        def swiglu(x: Any, up: Any, gate: Any) -> list[Any]:
            return [functional.linear(x, up) * functional.silu(functional.linear(x, gate))]

        return geglu if self.mode == "geglu" else swiglu


def linear_glu(shape: Shape, dtype: DTypeLike, mode: str) -> Case:
    """The mode "geglu" has a UNet's one weight and bias, and "swiglu" has Llama's two weights."""
    is_geglu = mode == "geglu"

    def make_inputs(shape: Shape, random: np.random.Generator) -> list[Array]:
        rows, depth, columns = shape
        scale = operand_scale(_PRODUCT_SCALE, depth)
        x, weight = (normal(random, (count, depth), dtype, scale) for count in (rows, columns))
        if is_geglu:
            return [x, weight, normal(random, (columns,), dtype, _PRODUCT_SCALE)]
        return [x, *np.split(weight, 2)]

    attributes = SPEC.defaults | {"transpose_weight": 1}
    attributes |= {"with_bias": 1} if is_geglu else {"activation": "silu", "weights": 2}
    return LinearGluCase(SPEC.name, SPEC.plugin, attributes, shape, dtype, make_inputs, mode=mode)


CASES = [
    # Stable Diffusion 1.5 at 512x512 and SDXL at 1024x1024, in a batch of two.
    *(
        linear_glu((rows, width, 8 * width), FP16, "geglu")
        for rows, width in [(8192, 320), (2048, 640), (512, 1280), (8192, 640), (2048, 1280)]
    ),
    linear_glu((2048, 2048, 16384), BF16, "swiglu"),  # Llama 3.2 1B
    linear_glu((2048, 4096, 28672), BF16, "swiglu"),  # Llama 3 8B
]
