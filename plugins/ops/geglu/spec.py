"""Splits the last axis in two, and multiplies one half by the GELU of the other."""

import numpy as np

from trt_fuse.plugins.ops.activations import gelu, gelu_tanh
from trt_fuse.plugins.spec import FLAG, Array, OpSpec, choice


def _reference(x: Array, *, approximate: str, gate_first: int) -> list[Array]:
    value, gate = np.split(x, 2, -1)[:: -1 if gate_first else 1]
    return [value * (gelu_tanh if approximate == "tanh" else gelu)(gate)]


SPEC = OpSpec(
    name="geglu",
    plugin="GeGLU",
    attributes={"approximate": choice("none", "tanh", default="none"), "gate_first": FLAG},
    min_rank=1,
    reference=_reference,
)
