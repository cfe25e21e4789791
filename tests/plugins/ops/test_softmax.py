import itertools

import ml_dtypes
import numpy as np
import pytest

from support.kernels import (
    FP16,
    FP32,
    SOFTMAX,
    assert_agrees,
    assert_outputs,
    floats,
    run_misaligned,
    softmax_inputs,
)

pytestmark = pytest.mark.gpu

# With the axis at 1, a shape for each walk: short rows; long ones in whole vectors, with loose ends
# and across a cluster; columns of few classes, in pieces, by elements and across a cluster.
WALKS = [(37, 77), (9, 64), (5, 1001), (3, 20001), (3, 3, 16), (2, 19, 36), (2, 19, 5), (2, 700, 8)]


def assert_both_forms(shape, dtype, axis=1):
    """Small probabilities pass any absolute tolerance, so their logarithms are checked too."""
    inputs = softmax_inputs(shape, dtype)
    for log in (0, 1):
        assert_agrees(SOFTMAX, {"axis": axis, "log": log}, inputs)


@floats
def test_every_axis(dtype):
    for axis in range(-4, 4):
        assert_both_forms((3, 10, 7, 24), dtype, axis)
    assert_agrees(SOFTMAX, {}, softmax_inputs((3, 10, 7), dtype))
    assert_agrees(SOFTMAX, {}, softmax_inputs((11,), dtype))


@floats
def test_short_rows_at_the_capacity_of_each_team(dtype):
    for slots, lanes, beyond in itertools.product([4, 14, 20], [1, 2, 4, 8, 16, 32], [-1, 0, 1]):
        assert_both_forms((131, slots * lanes + beyond), dtype)
    assert_both_forms((131, 1), dtype)


@floats
@pytest.mark.parametrize("vectors", [1, 2, 5, 64, 128, 512, 1024, 2048, 4096, 16384, 32768])
def test_long_rows_around_each_team_cluster_and_batch(dtype, vectors):
    """Past 32768 vectors, no cluster holds a row."""
    width = 16 // dtype.itemsize
    for beyond in (-1, 0, 1, width):
        assert_both_forms((9 if vectors < 4096 else 2, vectors * width + beyond), dtype)


@pytest.mark.parametrize("dtype", [FP16, FP32], ids=str)
@pytest.mark.parametrize(
    "shape",
    [(65537, 8), (65537, 77), (600001, 3), (4501, 1024), (1101, 4104), (99, 50257), (37, 128256)],
    ids=str,
)
def test_enough_rows_for_full_batches_and_tiles(dtype, shape):
    assert_agrees(SOFTMAX, {"log": 1}, softmax_inputs(shape, dtype))


@floats
@pytest.mark.parametrize("inner", [2, 3, 4, 8, 33, 136])
def test_columns_around_each_batch_team_and_cluster(dtype, inner):
    for classes in [1, 2, 4, 5, 8, 9, 12, 13, 33, 129, 257, 1025]:
        assert_both_forms((3, classes, inner), dtype)


@pytest.mark.parametrize("dtype", [FP16, FP32], ids=str)
@pytest.mark.parametrize(
    "shape",
    [(2, 12, 40000), (2, 13, 40001), (3, 19, 16384), (2, 1000, 520), (1, 6145, 72), (2, 3100, 35)],
    ids=str,
)
def test_enough_columns_for_full_batches_and_more_classes_than_they_hold(dtype, shape):
    assert_both_forms(shape, dtype)


@floats
@pytest.mark.parametrize("scale", [0.125, 30.0, -0.75, 0.0])
def test_any_scale(dtype, scale):
    for shape, log in itertools.product(WALKS, [0, 1]):
        (x,) = softmax_inputs(shape, dtype)
        x = (np.round(x.astype(FP32) * 8) / 8).astype(dtype)  # so that scores are exact in FP32
        assert_agrees(SOFTMAX, {"axis": 1, "log": log, "scale": scale}, [x])


@floats
@pytest.mark.parametrize("log", [0, 1])
def test_masked_values_count_for_nothing_and_a_masked_row_is_nan(dtype, log):
    for shape in WALKS:
        (x,) = softmax_inputs(shape, dtype)
        x[0] = x[1, :-1] = x[2:, ::2] = -np.inf
        (y,) = assert_agrees(SOFTMAX, {"axis": 1, "log": log, "scale": 0.5}, [x])
        assert np.isnan(y[0].astype(FP32)).all()
        assert not np.isnan(y[1:].astype(FP32)).any()


@floats
@pytest.mark.parametrize("scale", [1.0, 0.3, -0.3])
def test_a_row_masked_with_the_least_finite_value_is_uniform(dtype, scale):
    for shape in WALKS:
        x = np.full(shape, ml_dtypes.finfo(dtype).min, dtype)
        assert_agrees(SOFTMAX, {"axis": 1, "log": 1, "scale": scale}, [x])


@floats
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_nan_or_infinity_spoils_its_own_row_alone(dtype, value):
    for shape in WALKS:
        (x,) = softmax_inputs(shape, dtype)
        x[1, 2] = value
        assert_agrees(SOFTMAX, {"axis": 1}, [x])


@floats
@pytest.mark.parametrize("offsets", [[1, 0], [0, 1], [1, 1], [4, 4]], ids=str)
def test_each_tensor_may_be_misaligned(dtype, offsets):
    attributes = {"axis": 1, "log": 1}
    for shape in [*WALKS, (5, 512)]:
        inputs = softmax_inputs(shape, dtype)
        outputs = run_misaligned(SOFTMAX, attributes, inputs, offsets)
        assert_outputs(outputs, SOFTMAX, attributes, inputs)


@pytest.mark.parametrize("shape", [(0, 8), (3, 0), (3, 8, 0)], ids=str)
def test_empty_tensors(shape):
    assert_both_forms(shape, FP16)
