"""Projects the last axis to a value and a gate, and multiplies the value by the activated gate."""

import numpy as np

from trt_fuse.plugins.ops.activations import gelu, gelu_tanh, silu
from trt_fuse.plugins.spec import FLAG, Array, Attribute, OpSpec, choice

_ACTIVATIONS = {"gelu": gelu, "gelu_tanh": gelu_tanh, "silu": silu}


def _reference(
    x: Array,
    *parameters: Array,
    activation: str,
    weights: int,
    gate_first: int,
    transpose_weight: int,
    with_bias: int,
) -> list[Array]:
    matrices = [weight.T if transpose_weight else weight for weight in parameters[:weights]]
    both = x @ np.concatenate(matrices, -1)
    if with_bias:
        both += np.concatenate(parameters[weights:])
    value, gate = np.split(both, 2, -1)[:: -1 if gate_first else 1]
    return [value * _ACTIVATIONS[activation](gate)]


SPEC = OpSpec(
    name="linear_glu",
    plugin="LinearGLU",
    attributes={
        "activation": choice(*_ACTIVATIONS, default="gelu"),
        "weights": Attribute(1, (1, 2), requirement="1 or 2"),
        "gate_first": FLAG,
        "transpose_weight": FLAG,
        "with_bias": FLAG,
    },
    min_rank=1,
    reference=_reference,
    opt_in=True,
)
