import itertools

import numpy as np
import pytest

from support.kernels import (
    BF16,
    FP16,
    assert_agrees,
    assert_outputs,
    floats,
    normal,
    run_misaligned,
)
from trt_fuse.plugins.harness.device_memory import DeviceMemory
from trt_fuse.plugins.harness.numpy_run import run_plugin, specs_of
from trt_fuse.plugins.host import Format, Layer

pytestmark = pytest.mark.gpu

MATMUL, BMM = "DenseMatMul", "BatchedMatMul"
layouts_of_b = pytest.mark.parametrize("transpose_b", [0, 1])


def operands(rows, depth, columns, dtype, transpose_b, batch=()):
    b_shape = (columns, depth) if transpose_b else (depth, columns)
    b = normal((*batch, *b_shape), dtype, seed=1, scale=max(depth, 1) ** -0.5)
    return [normal((*batch, rows, depth), dtype), b]


@floats
@layouts_of_b
@pytest.mark.parametrize("depth", [1, 7, 8, 33, 64, 72, 328])
def test_sizes_around_vectors_tiles_and_clusters(dtype, transpose_b, depth):
    for rows, columns in itertools.product([1, 17, 128, 129, 300], [1, 7, 8, 130, 256, 264, 1032]):
        inputs = operands(rows, depth, columns, dtype, transpose_b)
        assert_agrees(MATMUL, {"transpose_b": transpose_b}, inputs)


@floats
@layouts_of_b
@pytest.mark.parametrize("sizes", [(5, 3, 7), (130, 64, 72), (257, 40, 520), (130, 8, 1024)])
@pytest.mark.parametrize("batch", [(1,), (2, 3), (70,)])
def test_each_batch_keeps_to_its_own_matrices(dtype, transpose_b, sizes, batch):
    assert_agrees(BMM, {"transpose_b": transpose_b}, operands(*sizes, dtype, transpose_b, batch))


def assert_exact(dtype, transpose_b, sizes):
    """Small integers add up exactly, however deep the product."""
    rows, depth, columns = sizes
    random = np.random.default_rng(0)
    a, b = (random.integers(-2, 3, (n, depth), np.int8).astype(np.float32) for n in (rows, columns))
    stored = [a.astype(dtype), (b if transpose_b else b.T).astype(dtype, order="C")]
    (y,) = run_plugin(MATMUL, {"transpose_b": transpose_b}, stored)
    np.testing.assert_array_equal(y.astype(np.float32), (a @ b.T).astype(dtype).astype(np.float32))


@pytest.mark.parametrize("dtype", [FP16, BF16], ids=str)
@layouts_of_b
@pytest.mark.parametrize(
    "sizes",
    [
        (2100, 200, 4360),
        (1900, 72, 4608),
        (4500, 8, 300),
        (40000, 584, 56),
        (1100, 72, 4099),
        (130, 4104, 264),
    ],
)
def test_blocks_that_take_many_tiles_and_laps_of_the_ring(dtype, transpose_b, sizes):
    assert_exact(dtype, transpose_b, sizes)


# Ragged products, by the tiling that they get on 132 multiprocessors in some layout of b.
TILINGS = {
    "64x64": (9, 136, 56),
    "64x80": (9, 136, 10232),
    "64x96": (9, 136, 12280),
    "64x128": (9, 136, 16376),
    "64x160": (9, 3080, 20472),
    "64x192": (9, 136, 24568),
    "64x256": (9, 136, 32760),
    "128x64": (70, 136, 8184),
    "128x80": (70, 136, 10232),
    "128x96": (70, 136, 12280),
    "128x128": (70, 136, 16376),
    "128x160": (70, 136, 20472),
    "128x192": (70, 136, 24568),
    "128x256": (70, 136, 32760),
    "64x96 stacked": (70, 136, 5112),
    "64x160 stacked": (70, 136, 10232),
    "64x192 stacked": (330, 136, 12280),
    "128x128 stacked": (2800, 136, 5112),
    "128x160 stacked": (200, 136, 10232),
    "128x192 stacked": (200, 136, 24568),
    "128x256 stacked": (200, 136, 32760),
    "64x64 in 2 parts": (9, 776, 56),
    "64x80 in 2 parts": (130, 1288, 1528),
    "64x96 in 2 parts": (70, 1288, 3064),
    "64x128 in 2 parts": (130, 3080, 2552),
    "64x160 in 2 parts": (130, 3080, 3064),
    "64x192 in 2 parts": (130, 5128, 4088),
    "64x256 in 2 parts": (130, 5128, 5112),
    "128x64 in 2 parts": (70, 3080, 4088),
    "128x80 in 2 parts": (70, 3080, 5112),
    "128x96 in 2 parts": (70, 5128, 6136),
    "128x128 in 2 parts": (330, 5128, 2552),
    "64x64 in 4 parts": (9, 1288, 56),
    "64x80 in 4 parts": (130, 2056, 760),
    "64x96 in 4 parts": (1000, 3080, 88),
    "64x192 in 4 parts": (130, 3080, 1528),
    "128x64 in 4 parts": (70, 5128, 1528),
}


@pytest.mark.parametrize("dtype", [FP16, BF16], ids=str)
@layouts_of_b
@pytest.mark.parametrize("sizes", TILINGS.values(), ids=TILINGS)
def test_each_tiling(dtype, transpose_b, sizes):
    assert_exact(dtype, transpose_b, sizes)


@pytest.mark.parametrize("dtype", [FP16, BF16], ids=str)
@layouts_of_b
@pytest.mark.parametrize(
    "sizes", [(1, 4104, 1032), (9, 1288, 4088), (70, 2056, 328), (500, 5128, 1272)]
)
def test_a_split_depth_adds_up_the_same_each_time(dtype, transpose_b, sizes):
    inputs = operands(*sizes, dtype, transpose_b)
    if sizes[1] > 5000:  # unsplit, as on the portable path, such a sum is off by 2e-5 of its scale
        inputs[0] = (inputs[0] / 8).astype(dtype)
    (first,) = assert_agrees(MATMUL, {"transpose_b": transpose_b}, inputs)
    (second,) = run_plugin(MATMUL, {"transpose_b": transpose_b}, inputs)
    assert first.tobytes() == second.tobytes()


def test_leading_axes_are_rows():
    assert_agrees(MATMUL, {}, [normal((2, 3, 50, 16), FP16), normal((16, 24), FP16)])


def test_sums_are_fp32():
    a = np.tile(np.array([60000, 60000, -60000, -60000], FP16).repeat(64), (3, 1))
    assert not assert_agrees(MATMUL, {}, [a, np.ones((256, 8), FP16)])[0].any()


@floats
@layouts_of_b
def test_each_tensor_may_be_misaligned_and_nothing_strays(dtype, transpose_b):
    inputs, attributes = (
        operands(70, 24, 40, dtype, transpose_b, (2,)),
        {"transpose_b": transpose_b},
    )
    for offsets in [[0, 0, 0], *np.eye(3, dtype=int).tolist()]:
        assert_outputs(run_misaligned(BMM, attributes, inputs, offsets), BMM, attributes, inputs)


@floats
def test_nan_spoils_only_its_row_and_column(dtype):
    a, b = operands(20, 24, 16, dtype, 0)
    a[3, 23] = b[0, 5] = np.nan
    (y,) = assert_agrees(MATMUL, {}, [a, b])
    assert np.isnan(y.astype(np.float32)).sum() == 20 + 16 - 1


@pytest.mark.parametrize("sizes", [(0, 8, 8), (8, 0, 8), (8, 8, 0)])
def test_empty_tensors_with_null_pointers(sizes):
    assert_agrees(MATMUL, {}, operands(*sizes, FP16, 0))


@pytest.mark.slow
@pytest.mark.parametrize("columns", [2**15, 2**15 + 1])
def test_more_than_2_to_the_31_results(columns):
    a, b = operands(2**16 + 3, 8, columns, FP16, 0)
    layer = Layer(MATMUL, {}, specs_of([a, b], Format.LINEAR))
    sources, y = (
        [DeviceMemory.holding(a), DeviceMemory.holding(b)],
        DeviceMemory(layer.outputs[0].nbytes),
    )
    layer.enqueue([memory.address for memory in sources], [y.address], 0, 0)
    last_rows = y.read(FP16, y.nbytes - 4 * columns).reshape(2, columns)
    assert_outputs([last_rows], MATMUL, {}, [a[-2:], b])
