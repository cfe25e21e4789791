"""A kHWC8 tensor's dimensions may or may not count its padding. Both mean the same tensor."""

import numpy as np
import pytest

from support.kernels import FP16, GROUP_NORM, LAYER_NORM, assert_outputs, layer_norm_inputs, normal
from trt_fuse.errors import TrtFuseError
from trt_fuse.plugins.harness.numpy_run import run_plugin, specs_of
from trt_fuse.plugins.host import Format, Layer


def padded(inputs, channels=16):
    x, *others = inputs
    padding = [(0, 0), (0, channels - x.shape[1]), (0, 0), (0, 0)]
    return [np.pad(x, padding, constant_values=np.nan), *others]


@pytest.mark.parametrize(("op", "attributes"), [(GROUP_NORM, {"groups": 4}), (LAYER_NORM, {})])
def test_only_the_padding_of_hwc8_may_exceed_gamma(op, attributes):
    inputs = layer_norm_inputs((2, 12, 3, 5), FP16)
    Layer(op, attributes, specs_of(padded(inputs), Format.HWC8))
    for channels, layout in [(16, Format.LINEAR), (24, Format.HWC8), (14, Format.HWC8)]:
        with pytest.raises(TrtFuseError, match="one value for each channel"):
            Layer(op, attributes, specs_of(padded(inputs, channels), layout))


@pytest.mark.gpu
def test_groupnorm_leaves_the_padding_out_of_its_groups():
    attributes = {"groups": 3, "with_addend": 1}
    inputs = [*layer_norm_inputs((2, 12, 3, 5), FP16), normal((2, 12), FP16)]
    (y,) = run_plugin(GROUP_NORM, attributes, padded(inputs), Format.HWC8)
    assert_outputs([y[:, :12]], GROUP_NORM, attributes, inputs)
    assert not y[:, 12:].any()


@pytest.mark.gpu
def test_layernorm_writes_unpadded_rows():
    inputs = layer_norm_inputs((2, 12, 3, 5), FP16)
    (memory,) = run_plugin(LAYER_NORM, {}, padded(inputs), Format.HWC8)
    y = memory.ravel()[: inputs[0].size].reshape(2, 3, 5, 12)
    assert_outputs([y], LAYER_NORM, {}, inputs)
