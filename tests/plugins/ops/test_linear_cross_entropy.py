import itertools

import numpy as np
import pytest

from support.kernels import FP16, assert_agrees, assert_outputs, floats, normal, run_misaligned
from trt_fuse.plugins.harness.numpy_run import run_plugin
from trt_fuse.plugins.host import Layer, TensorSpec

HEAD = "LinearCrossEntropy"
PER_ROW = {"reduction": "none"}
# Rows of whole vectors take Hopper's main loop, and the others the portable one.
main_loops = pytest.mark.parametrize("hidden", [72, 21])


def head_inputs(rows, hidden, classes, dtype=FP16, label_dtype=np.int64):
    labels = np.random.default_rng(2).integers(0, classes, rows).astype(label_dtype)
    weight = normal((classes, hidden), dtype, seed=1, scale=2 * max(hidden, 1) ** -0.5)
    return [normal((*labels.shape, hidden), dtype), weight, labels]


@pytest.mark.parametrize(("rows", "hidden", "classes"), [(8192, 768, 50257), (4096, 4096, 128256)])
def test_the_workspace_is_under_2_percent_of_the_logits(rows, hidden, classes):
    specs = [TensorSpec((rows, hidden), FP16), TensorSpec((classes, hidden), FP16)]
    layer = Layer(HEAD, {}, [*specs, TensorSpec((rows,), np.dtype(np.int64))])
    assert 0 < layer.workspace_bytes < 0.02 * rows * classes * FP16.itemsize


@pytest.mark.gpu
class TestOnAGpu:
    @floats
    @main_loops
    def test_every_mode(self, dtype, hidden):
        modes = itertools.product(["none", "sum", "mean"], [0, 1], [np.int32, np.int64])
        for reduction, with_bias, label_dtype in modes:
            inputs = head_inputs((3, 47), hidden, 1001, dtype, label_dtype)
            inputs[2].flat[::3] = -100
            inputs += [normal(1001, dtype, seed=3)] * with_bias
            attributes = {"reduction": reduction, "with_bias": with_bias, "ignore_index": -100}
            assert_agrees(HEAD, attributes, inputs)

    @main_loops
    @pytest.mark.parametrize("classes", [1, 2, 127, 128, 129, 255, 256, 257, 513])
    def test_every_class_can_be_the_label(self, hidden, classes):
        x, weight, _ = head_inputs(classes, hidden, classes)
        assert_agrees(HEAD, PER_ROW, [x, weight, np.arange(classes)])

    @main_loops
    @pytest.mark.parametrize(("rows", "classes"), [(1, 50257), (300, 50257), (2200, 4001)])
    def test_many_tiles(self, hidden, rows, classes):
        assert_agrees(HEAD, PER_ROW, head_inputs(rows, hidden, classes))

    @main_loops
    def test_a_bias_that_masks_whole_tiles(self, hidden):
        x, weight, labels = head_inputs(9, hidden, 1000)
        bias = np.full(1000, -np.inf, FP16)
        bias[600:603] = 0
        assert_agrees(HEAD, {**PER_ROW, "with_bias": 1}, [x, weight, labels % 3 + 600, bias])

    @main_loops
    def test_logits_beyond_fp16(self, hidden):
        x, weight, labels = head_inputs(9, hidden, 700)
        x, weight = np.sign(x) * FP16.type(256), np.sign(weight) * FP16.type(256)
        assert np.isfinite(assert_agrees(HEAD, PER_ROW, [x, weight, labels])[0]).all()

    @main_loops
    @pytest.mark.parametrize("label", [-1, 300, 2**32, -(2**31)])
    def test_a_bad_label_or_a_nan_spoils_its_row_alone(self, hidden, label):
        inputs = head_inputs(20, hidden, 300)
        inputs[2][4], inputs[0][11, 0] = label, np.nan
        (loss,) = assert_agrees(HEAD, PER_ROW, inputs)
        assert np.flatnonzero(np.isnan(loss)).tolist() == [4, 11]

    def test_each_tensor_may_be_misaligned(self):
        inputs, attributes = [*head_inputs(70, 64, 300), normal(300, FP16)], {"with_bias": 1}
        for offsets in np.eye(5, dtype=int).tolist():
            assert_outputs(
                run_misaligned(HEAD, attributes, inputs, offsets), HEAD, attributes, inputs
            )

    @pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
    @pytest.mark.parametrize(("rows", "hidden"), [(0, 8), (3, 0)])
    def test_empty_tensors_with_null_pointers(self, reduction, rows, hidden):
        assert_agrees(HEAD, {"reduction": reduction}, head_inputs(rows, hidden, 5))

    def test_a_mean_is_the_same_from_run_to_run(self):
        inputs = head_inputs(3000, 64, 5000)
        assert len({run_plugin(HEAD, {}, inputs)[0].tobytes() for _ in range(5)}) == 1
