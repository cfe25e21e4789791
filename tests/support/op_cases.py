"""What each file of support/ops gives to the tests that all ops share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from support.kernels import FP16
from trt_fuse.plugins.host import Format, TensorSpec

INT32, INT64 = np.dtype(np.int32), np.dtype(np.int64)


@dataclass(frozen=True, kw_only=True)
class OpCases:
    # For graph capture and changing shapes: attributes, and `make_inputs(shape, dtype, seed=0)`.
    attributes: dict
    make_inputs: Callable
    # Over 2^31 elements: (attributes, shape of one item, indices of the inputs with a batch axis).
    large: Sequence
    # Every field as an engine stores it, which later releases must read, and inputs that suit them.
    stored_fields: dict
    stored_inputs: Sequence
    outputs: Sequence = ()  # (attributes, inputs, the single output)
    declined: Sequence = ()  # inputs whose types or formats the plugin doesn't take
    refused: Sequence = ()  # (attributes, inputs, a pattern for the error)
    # The string attributes that have no usable default, for a first input of that rank.
    required_attributes: Callable = lambda rank: {}
    # Returns models with a site of the op, if the sample models and tests/data have none.
    unfused: Callable = list


def tensors(*shapes, dtype=FP16):
    return [TensorSpec(shape, dtype) for shape in shapes]


def layer_norm(shape=(2, 12, 3, 5), dtype=FP16, layout=Format.LINEAR, gamma=None, beta=None):
    parameters = [TensorSpec(shape[1:2], wanted or dtype) for wanted in (gamma, beta)]
    return [TensorSpec(shape, dtype, layout), *parameters]
