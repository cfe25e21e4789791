"""A softmax or log-softmax of `scale * x`, over any axis."""

import numpy as np

from trt_fuse.plugins.spec import FLAG, FLOAT32_MAX, Array, Attribute, OpSpec, integer


def log_softmax(x: Array, axis: int) -> Array:
    shifted = x - x.max(axis, keepdims=True, initial=-np.inf)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis, keepdims=True)))


def _reference(x: Array, *, axis: int, log: int, scale: float) -> list[Array]:
    log_p = log_softmax(scale * x, axis)
    return [log_p if log else np.exp(log_p)]


SPEC = OpSpec(
    name="softmax",
    plugin="AxisSoftmax",
    attributes={
        "axis": integer(-1),
        "log": FLAG,
        "scale": Attribute(1.0, (-FLOAT32_MAX, FLOAT32_MAX), requirement="finite"),
    },
    min_rank=1,
    reference=_reference,
    opt_in=True,
)
