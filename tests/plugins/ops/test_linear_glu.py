import itertools

import numpy as np
import pytest

from support.kernels import (
    BF16,
    FP16,
    LINEAR_GLU,
    assert_agrees,
    assert_outputs,
    floats,
    run_misaligned,
)
from trt_fuse.plugins.harness.device_memory import DeviceMemory
from trt_fuse.plugins.harness.numpy_run import specs_of
from trt_fuse.plugins.host import Format, Layer

pytestmark = pytest.mark.gpu

weight_layouts = pytest.mark.parametrize("transpose_weight", [0, 1])
weight_counts = pytest.mark.parametrize("weights", [1, 2])


def call(sizes, dtype, weights=1, transpose_weight=0, with_bias=1, activation="silu", gate_first=0):
    """Returns attributes and inputs for (rows, depth, the result's columns).

    The numbers are small integers times a power of two, so their sums are exact at any depth.
    """
    rows, depth, columns = sizes
    random, width = np.random.default_rng(0), 2 * columns // weights
    scale = 2.0 ** -round(np.log2(4 * max(depth, 1)) / 2)

    def numbers(shape, scale):
        return (random.integers(-2, 3, shape, np.int8) * np.float32(scale)).astype(dtype)

    shape = (width, depth) if transpose_weight else (depth, width)
    inputs = [numbers((rows, depth), 1), *(numbers(shape, scale) for _ in range(weights))]
    inputs += [numbers(width, 0.25) for _ in range(weights * with_bias)]
    attributes = {
        "activation": activation,
        "weights": weights,
        "gate_first": gate_first,
        "transpose_weight": transpose_weight,
        "with_bias": with_bias,
    }
    return attributes, inputs


@floats
@weight_layouts
@weight_counts
@pytest.mark.parametrize("sizes", [(70, 72, 136), (17, 33, 67)], ids=["aligned", "odd"])
def test_every_mode(dtype, transpose_weight, weights, sizes):
    for mode in itertools.product([0, 1], ["gelu", "gelu_tanh", "silu"], [0, 1]):
        assert_agrees(LINEAR_GLU, *call(sizes, dtype, weights, transpose_weight, *mode))


@floats
@weight_layouts
@weight_counts
def test_sizes_around_vectors_and_tiles(dtype, transpose_weight, weights):
    for sizes in itertools.product([1, 129], [1, 8, 65], [1, 4, 7, 64, 130]):
        assert_agrees(LINEAR_GLU, *call(sizes, dtype, weights, transpose_weight))


# Ragged products, by the tiling that they get on 132 multiprocessors.
TILINGS = {
    "64x128": (9, 136, 56),
    "64x256": (9, 136, 10232),
    "128x128": (130, 136, 3064),
    "128x256": (70, 136, 16376),
    "64x128 stacked": (70, 136, 10232),
    "128x128 stacked": (200, 136, 12280),
    "128x256 stacked": (2800, 136, 1272),
    "64x128 in 2 parts": (70, 776, 56),
    "64x256 in 2 parts": (130, 5128, 2552),
    "128x128 in 2 parts": (130, 5128, 1528),
    "64x128 in 4 parts": (9, 1288, 56),
}


@weight_layouts
@pytest.mark.parametrize(("dtype", "weights"), [(FP16, 1), (BF16, 2)], ids=str)
@pytest.mark.parametrize("sizes", TILINGS.values(), ids=TILINGS)
def test_each_tiling(dtype, transpose_weight, weights, sizes):
    assert_agrees(LINEAR_GLU, *call(sizes, dtype, weights, transpose_weight))


@pytest.mark.parametrize("rows", [(), (2, 3, 5)])
def test_any_rank(rows):
    attributes, (x, *parameters) = call((int(np.prod(rows)), 16, 24), FP16)
    assert_agrees(LINEAR_GLU, attributes, [x.reshape(*rows, 16), *parameters])


def test_the_value_and_the_gate_are_never_rounded_to_fp16():
    """The value is beyond FP16's range, and the gate brings the result back into it."""
    weight = np.tile(np.array([60000, 2**-7], FP16).repeat(8), (8, 1))
    (y,) = assert_agrees(LINEAR_GLU, {"activation": "silu"}, [np.ones((3, 8), FP16), weight])
    assert np.isfinite(y).all()


@floats
@weight_layouts
@weight_counts
def test_each_tensor_may_be_misaligned_and_nothing_strays(dtype, transpose_weight, weights):
    attributes, inputs = call((70, 24, 40), dtype, weights, transpose_weight)
    for offsets in np.eye(len(inputs) + 2, len(inputs) + 1, dtype=int).tolist():  # the last is 0
        outputs = run_misaligned(LINEAR_GLU, attributes, inputs, offsets)
        assert_outputs(outputs, LINEAR_GLU, attributes, inputs)


@floats
def test_nan_spoils_only_its_row_and_column(dtype):
    attributes, (x, weight, bias) = call((20, 24, 16), dtype)
    x[3, 23] = weight[0, 16 + 5] = np.nan
    (y,) = assert_agrees(LINEAR_GLU, attributes, [x, weight, bias])
    assert np.isnan(y.astype(np.float32)).sum() == 20 + 16 - 1


@weight_counts
@pytest.mark.parametrize("sizes", [(0, 8, 8), (8, 0, 8), (8, 8, 0)])
def test_empty_tensors_with_null_pointers(weights, sizes):
    assert_agrees(LINEAR_GLU, *call(sizes, FP16, weights))


@pytest.mark.slow
def test_a_weight_of_more_than_2_to_the_31_elements():
    """The gate's half starts beyond that. Eight rows repeat throughout, but for the last eight."""
    depth, columns = 1024, 2**21 + 8
    attributes, (x, *pair) = call((3, depth, 8), FP16, 2, 1, with_bias=0)
    specs = specs_of([x, np.broadcast_to(FP16.type(0), (2 * columns, depth))], Format.LINEAR)
    layer = Layer(LINEAR_GLU, attributes | {"weights": 1}, specs)
    source, weight = DeviceMemory.holding(x), DeviceMemory(specs[1].nbytes)
    weight.fill_with(pair[0])
    weight.write(pair[1], offset=weight.nbytes - pair[1].nbytes)
    y = DeviceMemory(layer.outputs[0].nbytes)
    layer.enqueue([source.address, weight.address], [y.address], 0, 0)
    assert_outputs([y.read(FP16).reshape(3, columns)[:, -8:]], LINEAR_GLU, attributes, [x, *pair])
