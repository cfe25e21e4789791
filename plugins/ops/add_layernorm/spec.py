"""Adds a residual and an optional bias, and applies a LayerNorm over the last axis.

X and the residual broadcast against each other along all axes but the last.
"""

from trt_fuse.plugins.ops.normalization import EPSILON, standardize
from trt_fuse.plugins.spec import FLAG, Array, OpSpec


def _reference(
    x: Array,
    residual: Array,
    gamma: Array,
    beta: Array,
    bias: Array | float = 0.0,
    *,
    epsilon: float,
    with_bias: int,
    output_sum: int,
) -> list[Array]:
    total = x + residual + bias if with_bias else x + residual
    return [standardize(total, epsilon) * gamma + beta, total][: 1 + output_sum]


SPEC = OpSpec(
    name="add_layernorm",
    plugin="AddLayerNorm",
    attributes={"epsilon": EPSILON, "with_bias": FLAG, "output_sum": FLAG},
    min_rank=2,
    reference=_reference,
)
