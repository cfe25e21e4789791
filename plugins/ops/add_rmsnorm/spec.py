"""Adds a residual, and applies an RMSNorm over the last axis.

X and the residual broadcast against each other along all axes but the last.
"""

from trt_fuse.plugins.ops.normalization import EPSILON, divide_by_rms
from trt_fuse.plugins.spec import FLAG, Array, OpSpec


def _reference(
    x: Array, residual: Array, gamma: Array, *, epsilon: float, output_sum: int
) -> list[Array]:
    total = x + residual
    return [divide_by_rms(total, epsilon) * gamma, total][: 1 + output_sum]


SPEC = OpSpec(
    name="add_rmsnorm",
    plugin="AddRMSNorm",
    attributes={"epsilon": EPSILON, "output_sum": FLAG},
    min_rank=1,
    reference=_reference,
)
