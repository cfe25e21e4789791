"""Inputs for the engine of tests/builder/runtime/conftest.py, and the check of its outputs."""

import numpy as np

from support.kernels import LAYER_NORM, assert_outputs, layer_norm_inputs

SHAPE = (2, 24, 4, 6)


def feed(seed=0, shape=SHAPE, dtype=np.float32):
    arrays = layer_norm_inputs(shape, np.dtype(dtype), seed=10 * seed)
    return dict(zip(("x", "gamma", "beta"), arrays, strict=True))


def each(convert, arrays):
    return {name: convert(array) for name, array in arrays.items()}


def assert_right(outputs, inputs):
    """Both hold NumPy arrays."""
    assert list(outputs) == ["y", "t"]
    attributes = {"epsilon": 1e-5, "output_transposed": 1}
    assert_outputs(list(outputs.values()), LAYER_NORM, attributes, list(inputs.values()))
