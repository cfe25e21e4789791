import itertools

import numpy as np
import pytest

from support.kernels import (
    FP16,
    FP32,
    LOSS,
    assert_agrees,
    assert_outputs,
    floats,
    loss_inputs,
    normal,
    run_misaligned,
)
from trt_fuse.plugins.harness.numpy_run import run_plugin

pytestmark = pytest.mark.gpu

PER_ROW = {"reduction": "none"}
WITH_SOFTMAX = {"reduction": "none", "extra_output": "softmax"}
REDUCTIONS = ["none", "sum", "mean"]

# One shape for each way of walking through memory.
WALKS = {
    "short rows": (70, 7),
    "rows of whole vectors": (70, 64),
    "long rows": (5, 1031),
    "a row over a cluster": (2, 40001),
    "two classes": (1030, 2),
    "columns": (3, 19, 11),
    "columns in vectors": (2, 19, 65536),
    "few columns of many classes": (2, 1000, 3),
}
walks = pytest.mark.parametrize("shape", WALKS.values(), ids=WALKS.keys())


def label_dtypes(dtype):
    return list(dict.fromkeys([np.int32, np.int64, FP32, dtype]))


@walks
@floats
def test_every_label_type_and_reduction(shape, dtype):
    extras = itertools.cycle(["softmax", "none", "log_softmax", "none"])
    for label_dtype, reduction in itertools.product(label_dtypes(dtype), REDUCTIONS):
        attributes = {"reduction": reduction, "extra_output": next(extras)}
        assert_agrees(LOSS, attributes, loss_inputs(shape, dtype, label_dtype))


@walks
@floats
@pytest.mark.parametrize("from_probabilities", [0, 1])
def test_weights_smoothing_and_ignored_labels(shape, dtype, from_probabilities):
    modes = itertools.product([np.int64, dtype], [0.0, 0.25], [None, FP32, dtype])
    for (label_dtype, smoothing, weight_dtype), reduction in zip(
        modes, itertools.cycle(["none", "mean"])
    ):
        inputs = loss_inputs(shape, dtype, label_dtype)
        if from_probabilities:
            inputs[0] = (1 / (1.01 + np.exp(inputs[0].astype(FP32) / 3))).astype(dtype)
        if label_dtype is np.int64:
            inputs[1].flat[::3] = -100
        if weight_dtype:
            inputs.append(np.abs(normal(shape[1], weight_dtype)))
        attributes = {
            "reduction": reduction,
            "weighted": len(inputs) - 2,
            "ignore_index": -100,
            "label_smoothing": smoothing,
            "from_probabilities": from_probabilities,
        }
        assert_agrees(LOSS, attributes, inputs)


@pytest.mark.parametrize("axis", range(-4, 4))
@pytest.mark.parametrize("label_dtype", [np.int32, FP32])
def test_any_axis(axis, label_dtype):
    inputs = loss_inputs((3, 4, 5, 6), FP32, label_dtype, axis)
    assert_agrees(LOSS, {**WITH_SOFTMAX, "axis": axis}, inputs)


AROUND_POWERS_OF_TWO = sorted({2**power + step for power in range(1, 18) for step in (-1, 0, 1)})


@pytest.mark.parametrize("dtype", [FP32, FP16], ids=str)
@pytest.mark.parametrize("classes", [*AROUND_POWERS_OF_TWO, 24, 1000, 50257, 129920])
def test_the_last_class_counts_at_every_row_length(dtype, classes):
    """Team sizes, clusters and walks all change at powers of two, of classes and of rows."""
    for rows in {1, 3, max(2**21 // classes, 1) + 1}:
        logits, labels = loss_inputs((rows, classes), dtype)
        inputs = [-np.abs(logits) - dtype.type(20), np.full_like(labels, classes - 1)]
        assert_agrees(LOSS, PER_ROW, inputs)
        assert_agrees(LOSS, {"extra_output": "log_softmax"}, inputs)


@pytest.mark.parametrize("classes", [1, 2, 7, 8, 9, 16, 17, 150, 1025])
@pytest.mark.parametrize("label_dtype", [np.int64, FP16])
def test_columns_of_every_width(classes, label_dtype):
    for inner in [2, 3, 8, 31, 32, 33, 1024, 2**22 // classes // 8 * 8]:
        assert_agrees(LOSS, WITH_SOFTMAX, loss_inputs((1, classes, inner), FP16, label_dtype))


@pytest.mark.parametrize("rows", [65535, 65536, 65537, 2**21 + 1])
@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_more_rows_than_a_grid_axis_or_the_workspace_holds(rows, reduction):
    for shape in [(rows, 8), (rows, 3), (rows, 2), (rows + 1, 2), (1, 3, rows)]:
        assert_agrees(LOSS, {"reduction": reduction}, loss_inputs(shape, FP16))


@walks
@pytest.mark.parametrize("label_dtype", [np.int32, FP16])
def test_each_tensor_may_be_misaligned(shape, label_dtype):
    inputs = loss_inputs(shape, FP16, label_dtype)
    for offsets in np.eye(4, dtype=int).tolist():
        outputs = run_misaligned(LOSS, WITH_SOFTMAX, inputs, offsets)
        assert_outputs(outputs, LOSS, WITH_SOFTMAX, inputs)
    assert_outputs(run_misaligned(LOSS, {}, inputs, [3, 5, 1]), LOSS, {}, inputs)


@floats
@pytest.mark.parametrize("shape", [(1, 100000), (600, 1000), (1, 1000, 2), (2, 9)])
def test_all_logits_masked_but_the_label(dtype, shape):
    for label in [0, shape[1] // 2, shape[1] - 1]:
        logits = np.full(shape, -np.inf, dtype)
        logits[:, label] = 10
        labels = np.full(np.delete(shape, 1), label)
        loss, _ = assert_agrees(LOSS, WITH_SOFTMAX, [logits, labels])
        assert not loss.any()


@walks
@pytest.mark.parametrize("label_dtype", [np.int64, FP32])
def test_logits_that_share_a_large_offset(shape, label_dtype):
    logits, labels = loss_inputs(shape, FP32, label_dtype)
    assert_agrees(LOSS, WITH_SOFTMAX, [logits + 1e5, labels])


@walks
def test_a_label_whose_probability_underflows(shape):
    logits, labels = loss_inputs(shape, FP16)
    np.put_along_axis(logits, labels[:, None], -60000, 1)
    (loss,) = assert_agrees(LOSS, PER_ROW, [logits, labels])
    assert np.isfinite(loss).all()


@pytest.mark.parametrize(("reduction", "loss"), [("none", [0, 0]), ("sum", 0), ("mean", np.nan)])
def test_every_label_ignored(reduction, loss):
    inputs = [normal((2, 5), FP32), np.array([-100, -100])]
    (actual,) = run_plugin(LOSS, {"reduction": reduction, "ignore_index": -100}, inputs)
    np.testing.assert_array_equal(actual, loss)


@walks
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_logits_that_are_not_finite_spoil_their_row_unless_it_is_ignored(shape, poison):
    logits, labels = loss_inputs(shape, FP32)
    logits[:2, 3 % shape[1]] = poison
    labels[0] = 2
    labels[1] = 1
    (loss,) = assert_agrees(LOSS, {**PER_ROW, "ignore_index": 2}, [logits, labels])
    assert not loss[0].any()
    assert np.isnan(loss[1]).all()


@walks
@pytest.mark.parametrize("from_probabilities", [0, 1])
def test_an_out_of_range_label_gives_nan_for_its_row_alone(shape, from_probabilities):
    logits, labels = loss_inputs(shape, FP32)
    attributes = {**PER_ROW, "weighted": 1, "from_probabilities": from_probabilities}
    for label in [-1, shape[1], 2**32, -(2**31), 2**62]:
        labels.flat[0] = label
        inputs = [np.abs(logits) + 0.1, labels, np.ones(shape[1], FP32)]
        (loss,) = assert_agrees(LOSS, attributes, inputs)
        assert np.flatnonzero(np.isnan(loss)).tolist() == [0]


@pytest.mark.parametrize("shape", [(0, 5), (2, 5, 0)])
@pytest.mark.parametrize(("reduction", "loss"), [("none", []), ("sum", [0]), ("mean", [np.nan])])
def test_empty_tensors_with_null_pointers(shape, reduction, loss):
    (actual,) = run_plugin(LOSS, {"reduction": reduction}, loss_inputs(shape, FP32))
    np.testing.assert_array_equal(actual.ravel(), loss)


def test_a_mean_is_the_same_from_run_to_run():
    inputs = loss_inputs((20000, 100), FP32)
    assert len({run_plugin(LOSS, {}, inputs)[0].tobytes() for _ in range(8)}) == 1
