"""Splits the last axis in two, and multiplies one half by the GELU of the other."""

import math

import numpy as np

from trt_fuse.plugins.spec import FLAG, Array, OpSpec, choice


def _reference(x: Array, *, approximate: str, gate_first: int) -> list[Array]:
    value, gate = np.split(x, 2, -1)[:: -1 if gate_first else 1]
    if approximate == "tanh":
        cdf = (1 + np.tanh(math.sqrt(2 / math.pi) * (gate + 0.044715 * gate**3))) / 2
    else:
        cdf = np.vectorize(math.erfc, [float])(-gate / math.sqrt(2)) / 2
    return [value * gate * cdf]


SPEC = OpSpec(
    name="geglu",
    plugin="GeGLU",
    attributes={"approximate": choice("none", "tanh", default="none"), "gate_first": FLAG},
    min_rank=1,
    reference=_reference,
)
