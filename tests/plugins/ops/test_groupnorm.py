import itertools

import numpy as np
import pytest

from support.kernels import (
    FP16,
    FP32,
    GROUP_NORM,
    Placed,
    addresses,
    assert_agrees,
    assert_outputs,
    layer_norm_inputs,
    layouts,
    normal,
    run_misaligned,
)
from trt_fuse.plugins.harness.device_memory import DeviceMemory
from trt_fuse.plugins.harness.numpy_run import specs_of
from trt_fuse.plugins.host import Format, Layer

pytestmark = pytest.mark.gpu

SILU = {"activation": "silu"}
# (shape, groups) for each way of sharing out a group.
DIVISIONS = {
    "a block": ((2, 20, 3, 5), 2),
    "a cluster": ((2, 80, 32, 32), 8),
    "a cluster in several rounds": ((1, 20, 128, 128), 2),
    "two launches": ((1, 20, 384, 320), 2),
    "two launches, odd": ((2, 10, 385, 321), 1),
}
divisions = pytest.mark.parametrize(("shape", "groups"), DIVISIONS.values(), ids=DIVISIONS.keys())


@layouts
@divisions
def test_every_mode(dtype, input_format, shape, groups):
    modes = zip([0, 1, shape[0]], ["silu", "none", "silu"], [None, FP32, None], strict=True)
    for addend_rows, activation, parameter_dtype in modes:
        inputs = layer_norm_inputs(shape, dtype, parameter_dtype)
        inputs += [normal((addend_rows, shape[1]), dtype, seed=7)] if addend_rows else []
        attributes = {
            "groups": groups,
            "epsilon": 0.25,
            "activation": activation,
            "with_addend": len(inputs) - 3,
        }
        assert_agrees(GROUP_NORM, attributes, inputs, input_format)


@layouts
@pytest.mark.parametrize("per_group", [1, 2, 3, 4, 5, 7, 8, 9, 10, 12, 30, 40, 127])
def test_groups_that_do_not_line_up_with_vectors(dtype, input_format, per_group):
    for groups, pixels in itertools.product([1, 3, 8, 32], [1, 7, 8, 200]):
        inputs = layer_norm_inputs((2, groups * per_group, 1, pixels), dtype)
        assert_agrees(GROUP_NORM, {"groups": groups, "epsilon": 0.01, **SILU}, inputs, input_format)


@pytest.mark.parametrize("input_format", Format)
@pytest.mark.parametrize(
    ("shape", "groups"),
    [
        ((2, 320, 64, 64), 32),
        ((2, 2560, 8, 8), 32),
        ((1, 128, 160, 160), 32),
        ((1, 4096, 3, 3), 1),
        ((1, 4095, 3, 3), 7),
        ((1, 4096, 3, 3), 4096),
        ((1, 4095, 40, 40), 1),
        ((1, 2056, 9, 9), 1),
        ((2, 960, 48, 48), 32),
        ((1, 84, 130, 130), 21),
        *(((images, 32, 72, 72), 2) for images in (132, 133)),
        ((65537, 8, 1, 1), 1),
        *(((1, 8, 1, 2**power + odd), 1) for power in range(7, 18) for odd in (0, 8)),
    ],
)
def test_sizes_around_each_change_of_launch(shape, groups, input_format):
    assert_agrees(GROUP_NORM, {"groups": groups}, layer_norm_inputs(shape, FP16), input_format)


@pytest.mark.parametrize("shape", [(2, 12, 9), (2, 12, 3, 2, 4)])
def test_any_rank(shape):
    assert_agrees(GROUP_NORM, {"groups": 3}, layer_norm_inputs(shape, FP16))


@layouts
def test_each_tensor_may_be_misaligned(dtype, input_format):
    inputs = layer_norm_inputs((2, 20, 4, 8), dtype)
    inputs.append(normal((2, 20), dtype))
    attributes = {"groups": 2, "with_addend": 1}
    for offsets in np.eye(5, dtype=int).tolist():
        outputs = run_misaligned(GROUP_NORM, attributes, inputs, offsets, input_format)
        assert_outputs(outputs, GROUP_NORM, attributes, inputs)


@layouts
@divisions
def test_a_far_mean_an_outlier_and_squares_that_overflow_fp16(dtype, input_format, shape, groups):
    x, gamma, beta = layer_norm_inputs(shape, dtype)
    far, outlier = np.full_like(x, 256), x.copy()
    far[:, ::3, 0] = 254
    outlier[:, 0, 0, 0] = 30000
    for hard in (far, outlier, np.sign(x) * dtype.type(60000)):
        assert_agrees(GROUP_NORM, {"groups": groups}, [hard, gamma, beta], input_format)


@layouts
def test_nan_spoils_only_its_group(dtype, input_format):
    inputs = layer_norm_inputs((2, 30, 4, 4), dtype)
    inputs[0][1, 11, 0, 0] = np.nan
    (y,) = assert_agrees(GROUP_NORM, {"groups": 3}, inputs, input_format)
    assert np.isnan(y.astype(FP32)).sum() == 160


def test_hwc8_padding_is_nan_going_in_and_zero_coming_out():
    inputs = layer_norm_inputs((1, 12, 3, 5), FP16)
    layer = Layer(GROUP_NORM, {"groups": 3, **SILU}, specs_of(inputs, Format.HWC8))
    sources = [Placed(spec).write(array) for spec, array in zip(layer.inputs, inputs, strict=True)]
    result, workspace = Placed(layer.outputs[0]), DeviceMemory(layer.workspace_bytes)
    layer.enqueue(addresses(sources), [result.address], workspace.address, 0)
    np.testing.assert_array_equal(result.read_stored()[..., 12:], np.zeros((1, 3, 5, 4)))


@layouts
@pytest.mark.parametrize("shape", [(0, 8, 4, 4), (2, 8, 0, 4)])
def test_empty_tensors_with_null_pointers(dtype, input_format, shape):
    (y,) = assert_agrees(GROUP_NORM, {"groups": 2}, layer_norm_inputs(shape, dtype), input_format)
    assert y.shape == shape
