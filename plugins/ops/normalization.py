"""What the specs of the normalizations share."""

import numpy as np

from trt_fuse.plugins.spec import FLOAT32_MAX, Array, Attribute

EPSILON = Attribute(1e-5, (0, FLOAT32_MAX), requirement="finite and not negative")


def standardize(rows: Array, epsilon: float) -> Array:
    """Gives the last axis a mean of 0 and a variance of 1."""
    centred = rows - rows.sum(-1, keepdims=True) / rows.shape[-1]
    variance = np.square(centred).sum(-1, keepdims=True) / rows.shape[-1]
    return np.asarray(centred / np.sqrt(variance + epsilon))
