"""A GroupNorm, with an optional per-channel addend before it and an optional SiLU after it."""

import math

import numpy as np

from trt_fuse.plugins.ops.activations import silu
from trt_fuse.plugins.ops.normalization import EPSILON, standardize
from trt_fuse.plugins.spec import FLAG, Array, OpSpec, choice, integer

MAX_HWC8_CHANNELS = 4096  # with more, the plugin takes only kLINEAR


def _reference(
    x: Array,
    gamma: Array,
    beta: Array,
    addend: Array | float = 0.0,
    *,
    groups: int,
    epsilon: float,
    activation: str,
    with_addend: int,
) -> list[Array]:
    images, channels, pixels = *x.shape[:2], math.prod(x.shape[2:])
    rows = x.reshape(images, channels, pixels) + (np.expand_dims(addend, -1) if with_addend else 0)
    grouped = standardize(rows.reshape(images, groups, channels // groups * pixels), epsilon)
    y = (grouped.reshape(rows.shape) * gamma[:, None] + beta[:, None]).reshape(x.shape)
    return [silu(y) if activation == "silu" else y]


SPEC = OpSpec(
    name="groupnorm",
    plugin="GroupNorm",
    attributes={
        "groups": integer(32, lowest=1),
        "epsilon": EPSILON,
        "activation": choice("none", "silu", default="none"),
        "with_addend": FLAG,
    },
    min_rank=3,
    reference=_reference,
)
