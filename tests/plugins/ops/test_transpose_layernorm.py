import itertools

import numpy as np
import pytest

from support.kernels import (
    FLOATS,
    FP16,
    FP32,
    LAYER_NORM,
    assert_agrees,
    assert_outputs,
    layer_norm_inputs,
    layouts,
    run_misaligned,
)
from trt_fuse.plugins.host import Format

pytestmark = pytest.mark.gpu

BOTH = {"output_transposed": 1}


@layouts
@pytest.mark.parametrize("parameter_dtype", [None, FP32])
@pytest.mark.parametrize("output_transposed", [0, 1])
def test_every_mode(dtype, input_format, parameter_dtype, output_transposed):
    attributes = {"epsilon": 0.25, "output_transposed": output_transposed}
    for shape in [(2, 320, 8, 8), (3, 21, 5, 7)]:
        inputs = layer_norm_inputs(shape, dtype, parameter_dtype)
        assert_agrees(LAYER_NORM, attributes, inputs, input_format)


@layouts
@pytest.mark.parametrize(
    "channels", [1, 2, 4, 6, 7, 8, 12, 13, 24, 25, 96, 100, 104, 504, 512, 768, 776, 1280]
)
def test_channels_and_pixels_around_whole_vectors_and_tiles(dtype, input_format, channels):
    for pixels in [1, 2, 7, 8, 9, 31, 32, 33, 64, 255, 264]:
        inputs = layer_norm_inputs((3, channels, 1, pixels), dtype)
        assert_agrees(LAYER_NORM, BOTH, inputs, input_format)


@layouts
@pytest.mark.parametrize(
    "channels", [2**power + odd for power in range(11, 17) for odd in (-8, 0, 1, 8, 2**power // 2)]
)
def test_channels_that_outgrow_a_block_and_then_a_cluster(dtype, input_format, channels):
    for pixels in (3, 12):
        inputs = layer_norm_inputs((2, channels, 1, pixels), dtype)
        assert_agrees(LAYER_NORM, BOTH, inputs, input_format)


@layouts
@pytest.mark.parametrize(
    "shape",
    [
        (2, 320, 64, 64),
        (2, 640, 32, 32),
        (2, 1280, 16, 16),
        (8, 96, 57, 57),
        (16, 10, 128, 128),
        (1, 2304, 40, 40),
        (1, 2312, 40, 40),
        (98, 512, 4, 4),
        (99, 512, 4, 4),
        # Large blocks, for one full wave and from six waves, on 132 multiprocessors.
        *((1, 96, tiles, 256) for tiles in (98, 99, 132, 133, 660)),
        (1, 96, 661, 258),
    ],
)
def test_enough_pixels_to_fill_the_gpu(dtype, input_format, shape):
    assert_agrees(LAYER_NORM, BOTH, layer_norm_inputs(shape, dtype), input_format)


@pytest.mark.parametrize("shape", [(2, 12, 9), (2, 12, 3, 2, 5), (2, 5, 2, 1, 3, 1, 2, 2)])
def test_any_rank(shape):
    assert_agrees(LAYER_NORM, BOTH, layer_norm_inputs(shape, FP16))


@layouts
@pytest.mark.parametrize("rows", [65535, 65536, 65537])
def test_more_rows_than_a_grid_axis_holds(dtype, input_format, rows):
    for shape in [(rows, 8, 1, 1), (1, 8, 1, rows)]:
        assert_agrees(LAYER_NORM, BOTH, layer_norm_inputs(shape, dtype), input_format)


@layouts
@pytest.mark.parametrize("shape", [(2, 16, 4, 8), (2, 11, 3, 3)])
def test_each_tensor_may_be_misaligned(dtype, input_format, shape):
    inputs = layer_norm_inputs(shape, dtype)
    for offsets in [*np.eye(5, dtype=int).tolist(), [3, 1, 2, 5, 7]]:
        outputs = run_misaligned(LAYER_NORM, BOTH, inputs, offsets, input_format)
        assert_outputs(outputs, LAYER_NORM, BOTH, inputs)


@pytest.mark.parametrize(("size", "input_format"), list(itertools.product([1000, 60000], Format)))
def test_squares_that_overflow_fp16(size, input_format):
    _, gamma, beta = layer_norm_inputs((1, 12, 3, 5), FP16)
    x = np.resize([size, -size], (1, 12, 3, 5)).astype(FP16)
    normalized, _ = assert_agrees(LAYER_NORM, BOTH, [x, gamma, beta], input_format)
    assert np.isfinite(normalized).all()


@layouts
def test_a_mean_far_above_the_deviation(dtype, input_format):
    x = np.full((1, 10240, 1, 2), 256, dtype)
    x[0, -1, 0, 0] = 255  # the other pixel is constant
    _, gamma, beta = layer_norm_inputs(x.shape, dtype)
    normalized, _ = assert_agrees(LAYER_NORM, BOTH, [x, gamma, beta], input_format)
    np.testing.assert_array_equal(normalized[0, 0, 1], beta)


@layouts
def test_an_outlier_in_the_first_channel(dtype, input_format):
    inputs = layer_norm_inputs((1, 1280, 4, 4), dtype)
    inputs[0][:, 0] = 30000
    assert_agrees(LAYER_NORM, BOTH, inputs, input_format)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_value_that_is_not_finite_spoils_only_its_pixel(dtype, poison):
    inputs = layer_norm_inputs((1, 21, 4, 4), dtype)
    inputs[0][0, 5, 2, 1] = poison
    normalized, _ = assert_agrees(LAYER_NORM, BOTH, inputs)
    assert np.isnan(normalized.astype(FP32)).sum() == 21


@layouts
@pytest.mark.parametrize("shape", [(0, 8, 4, 4), (2, 8, 0, 4)])
def test_empty_tensors_with_null_pointers(dtype, input_format, shape):
    normalized, _ = assert_agrees(LAYER_NORM, BOTH, layer_norm_inputs(shape, dtype), input_format)
    assert normalized.shape == (shape[0], shape[2], 4, 8)
