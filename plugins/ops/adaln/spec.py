"""Adaptive normalization over the last axis, after an optional gated residual.

    sum = x + gate * branch
    modulated = (norm(sum) * gamma + beta) * (1 + scale) + shift

Gamma and beta are vectors. The others broadcast against each other along all axes but the last.
With an `fp8_scale`, the first output is modulated / fp8_scale in FP8 E4M3, which saturates.
"""

import numpy as np

from trt_fuse.plugins.ops.normalization import EPSILON, divide_by_rms, standardize
from trt_fuse.plugins.spec import FLAG, FLOAT32_MAX, FP8_MAX, Array, Attribute, OpSpec, choice

# The optional inputs, in the order in which they follow X. Each has a flag, `with_NAME`.
OPERANDS = ("branch", "gate", "gamma", "beta", "scale", "shift")
# The members of each group have one type, which is FP32 or X's.
AFFINE = ("gamma", "beta")
MODULATION = ("gate", "scale", "shift")


def _reference(
    x: Array,
    *operands: Array,
    norm: str,
    epsilon: float,
    with_branch: int,
    with_gate: int,
    with_gamma: int,
    with_beta: int,
    with_scale: int,
    with_shift: int,
    output_sum: int,
    fp8_scale: float,
) -> list[Array]:
    given = iter(operands)
    branch = next(given) if with_branch else 0.0
    gate = next(given) if with_gate else 1.0
    gamma = next(given) if with_gamma else 1.0
    beta = next(given) if with_beta else 0.0
    scale = next(given) if with_scale else 0.0
    shift = next(given) if with_shift else 0.0
    total = x + gate * branch
    normalized = standardize(total, epsilon) if norm == "layer" else divide_by_rms(total, epsilon)
    modulated = (normalized * gamma + beta) * (1 + scale) + shift
    if fp8_scale:
        modulated = np.clip(modulated / fp8_scale, -FP8_MAX, FP8_MAX)
    return [modulated, total][: 1 + output_sum]


SPEC = OpSpec(
    name="adaln",
    plugin="AdaLN",
    attributes={
        "norm": choice("layer", "rms", default="layer"),
        "epsilon": EPSILON,
        **{f"with_{operand}": FLAG for operand in OPERANDS},
        "output_sum": FLAG,
        "fp8_scale": Attribute(0.0, (0, FLOAT32_MAX), requirement="finite and at least 0"),
    },
    min_rank=1,
    reference=_reference,
)
