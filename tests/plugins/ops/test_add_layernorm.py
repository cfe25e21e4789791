import itertools

import numpy as np
import pytest

from support.kernels import (
    ADD_LAYER_NORM,
    FP16,
    FP32,
    add_layer_norm_inputs,
    assert_agrees,
    assert_outputs,
    floats,
    normal,
    run_misaligned,
)

pytestmark = pytest.mark.gpu

BOTH = {"output_sum": 1}


@floats
@pytest.mark.parametrize("channels", [320, 21])
def test_every_mode(dtype, channels):
    for with_bias, output_sum, parameter_dtype in itertools.product([0, 1], [0, 1], [None, FP32]):
        inputs = add_layer_norm_inputs((2, 19, channels), dtype, parameter_dtype)
        inputs += [normal(channels, dtype, seed=7)] * with_bias
        attributes = {"epsilon": 0.25, "with_bias": with_bias, "output_sum": output_sum}
        assert_agrees(ADD_LAYER_NORM, attributes, inputs)


@floats
@pytest.mark.parametrize(
    "channels", [1, 7, 8, *(24 * 2**p + more for p in range(11) for more in (0, 1, 8))]
)
def test_channels_around_each_team_size(dtype, channels):
    assert_agrees(ADD_LAYER_NORM, BOTH, add_layer_norm_inputs((5, channels), dtype))


@pytest.mark.parametrize("rows", [0, 65535, 65536, 65537])
def test_no_rows_and_more_than_a_grid_axis_holds(rows):
    assert_agrees(ADD_LAYER_NORM, BOTH, add_layer_norm_inputs((rows, 8), FP16))


@pytest.mark.parametrize(("x", "residual"), [((2, 5), (5,)), ((1, 5), (3, 1)), ((2, 0), (1, 1))])
def test_the_terms_broadcast(x, residual):
    shapes = [(*x, 16), (*residual, 16), (16,), (16,)]
    inputs = [normal(shape, FP16, seed) for seed, shape in enumerate(shapes)]
    assert_agrees(ADD_LAYER_NORM, BOTH, inputs)


@floats
def test_each_tensor_may_be_misaligned(dtype):
    attributes = {"with_bias": 1, **BOTH}
    inputs = [*add_layer_norm_inputs((3, 32), dtype), normal(32, dtype)]
    for offsets in np.eye(7, dtype=int).tolist():
        outputs = run_misaligned(ADD_LAYER_NORM, attributes, inputs, offsets)
        assert_outputs(outputs, ADD_LAYER_NORM, attributes, inputs)


@floats
@pytest.mark.parametrize("channels", [10240, 10241])
def test_a_mean_far_above_the_deviation(dtype, channels):
    x = np.full((2, channels), 128, dtype)
    residual = x.copy()
    residual[0, -1] = 127  # the other row is constant
    assert_agrees(ADD_LAYER_NORM, BOTH, [x, residual, *add_layer_norm_inputs(x.shape, dtype)[2:]])


def test_a_sum_that_overflows_fp16_is_still_normalized():
    x = np.resize([60000, -60000], (3, 16)).astype(FP16)
    (y,) = assert_agrees(ADD_LAYER_NORM, {}, [x, x, *add_layer_norm_inputs(x.shape, FP16)[2:]])
    assert np.isfinite(y).all()
