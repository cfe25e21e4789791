import itertools

import numpy as np
import pytest

from support.kernels import BF16, FP16, FP32, PERMUTE, run_misaligned
from trt_fuse.plugins.harness.numpy_run import run_plugin

pytestmark = pytest.mark.gpu

INT32, INT64 = np.dtype(np.int32), np.dtype(np.int64)
sizes = pytest.mark.parametrize("dtype", [FP16, FP32, INT64], ids=str)


def assert_moves_every_bit(shape, perm, dtype, offsets=None):
    """The input is random bits, so NaNs of every kind are among them."""
    bits = np.dtype(f"u{dtype.itemsize}")
    x = np.random.default_rng(0).integers(0, 2 ** (8 * dtype.itemsize), shape, bits)
    call = PERMUTE, {"perm": ",".join(map(str, perm))}, [x.view(dtype)]
    (y,) = run_misaligned(*call, offsets) if offsets else run_plugin(*call)
    assert y.dtype == dtype
    assert np.array_equal(y.view(bits), x.transpose(perm)), f"{shape} by {perm}"


@pytest.mark.parametrize("dtype", [FP16, BF16, FP32, INT32, INT64], ids=str)
@pytest.mark.parametrize("shape", [(3, 5, 7, 9), (8, 40, 2, 32), (33, 1, 35, 6)], ids=str)
def test_every_permutation_of_four_axes(dtype, shape):
    for perm in itertools.permutations(range(4)):
        assert_moves_every_bit(shape, perm, dtype)


@sizes
def test_random_permutations_of_up_to_eight_axes(dtype):
    random = np.random.default_rng(1)
    for rank, _ in itertools.product(range(1, 9), range(8)):
        shape = random.integers(1, 2 + round(20000 ** (1 / rank)), rank)
        assert_moves_every_bit(tuple(shape), random.permutation(rank), dtype)


@sizes
def test_matrices_around_vectors_planes_and_tiles(dtype):
    for rows, columns in itertools.product(
        [2, 7, 8, 16, 24, 31, 32, 33, 64, 65, 136, 520], repeat=2
    ):
        assert_moves_every_bit((2, rows, columns), (0, 2, 1), dtype)


@sizes
@pytest.mark.parametrize("rows", [255, 257, 279, 281, 299, 301, 321, 335, 337])
def test_columns_that_start_anywhere_in_a_sector(dtype, rows):
    for offsets in ([0, 0], [0, 3]):
        assert_moves_every_bit((2, rows, 67), (0, 2, 1), dtype, offsets)


@sizes
@pytest.mark.parametrize("planes", [2, 3, 4, 15, 16, 17, 32, 33])
def test_a_few_planes_of_many_pixels(dtype, planes):
    for pixels in (341, 342, 4104, 4099):
        assert_moves_every_bit((3, planes, pixels), (0, 2, 1), dtype)
        assert_moves_every_bit((3, pixels, planes), (0, 2, 1), dtype)


@sizes
@pytest.mark.parametrize("run", [2, 3, 4, 7, 8, 9, 12, 64, 77])
def test_a_last_axis_that_stays(dtype, run):
    for shape in [(2, 37, 5), (2, 40, 48), (1, 3, 700)]:
        assert_moves_every_bit((*shape, run), (0, 2, 1, 3), dtype)


@sizes
@pytest.mark.parametrize("offsets", [[1, 0], [0, 1], [1, 1], [2, 4]], ids=str)
def test_each_tensor_may_be_misaligned(dtype, offsets):
    for shape in [(2, 64, 72), (2, 3, 2056), (2, 2056, 3), (3, 9, 11), (1, 1, 4099)]:
        assert_moves_every_bit(shape, (0, 2, 1), dtype, offsets)
    assert_moves_every_bit((5, 7, 64), (1, 0, 2), dtype, offsets)


@pytest.mark.parametrize(
    "shape", [(0, 8, 8), (8, 0, 8), (8, 8, 0), (1, 1, 1), (65537, 3, 2), (1, 65537, 40)], ids=str
)
def test_empty_tensors_and_long_axes(shape):
    for perm in [(0, 2, 1), (1, 0, 2), (2, 1, 0)]:
        assert_moves_every_bit(shape, perm, FP16)
