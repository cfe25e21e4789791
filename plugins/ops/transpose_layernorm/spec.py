"""Moves axis 1 to the end, and applies a LayerNorm over it."""

import numpy as np

from trt_fuse.plugins.ops.normalization import EPSILON, standardize
from trt_fuse.plugins.spec import FLAG, Array, OpSpec


def _reference(
    x: Array, gamma: Array, beta: Array, *, epsilon: float, output_transposed: int
) -> list[Array]:
    transposed = np.moveaxis(x, 1, -1)
    return [standardize(transposed, epsilon) * gamma + beta, transposed][: 1 + output_transposed]


SPEC = OpSpec(
    name="transpose_layernorm",
    plugin="TransposeLayerNorm",
    attributes={"epsilon": EPSILON, "output_transposed": FLAG},
    min_rank=3,
    reference=_reference,
)
