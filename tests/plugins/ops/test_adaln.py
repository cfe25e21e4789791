import itertools

import numpy as np
import pytest

from support.kernels import (
    BF16,
    FP16,
    FP32,
    assert_agrees,
    assert_outputs,
    floats,
    normal,
    run_misaligned,
)
from support.ops.adaln import flags
from trt_fuse.errors import TrtFuseError
from trt_fuse.plugins.host import Layer, TensorSpec
from trt_fuse.plugins.ops.adaln.spec import AFFINE, MODULATION, OPERANDS

pytestmark = pytest.mark.gpu

OP = "AdaLN"
norms = pytest.mark.parametrize("norm", ["layer", "rms"])


def call(dtype, channels, operands=OPERANDS, wide=(), rows=None, **attributes):
    """Returns the op, attributes and inputs. `wide` names those in FP32, `rows` gives shapes."""
    leading = dict.fromkeys(AFFINE, ()) | dict.fromkeys(MODULATION, (2, 1)) | (rows or {})
    inputs = [
        normal((*leading.get(name, (2, 3)), channels), FP32 if name in wide else dtype, seed)
        for seed, name in enumerate(["x", *operands])
    ]
    return OP, flags(*operands) | {"output_sum": int("branch" in operands)} | attributes, inputs


@norms
@pytest.mark.parametrize("channels", [64, 21])
def test_every_set_of_operands(norm, channels):
    for chosen in itertools.product([0, 1], repeat=len(OPERANDS)):
        operands = list(itertools.compress(OPERANDS, chosen))
        if "branch" in operands or "gate" not in operands:
            assert_agrees(*call(BF16, channels, operands, norm=norm, epsilon=0.25))


@floats
@norms
@pytest.mark.parametrize("wide", [(), AFFINE, MODULATION], ids=["same", "affine", "modulation"])
def test_every_type(dtype, norm, wide):
    for channels, operands in itertools.product([320, 21], [OPERANDS, OPERANDS[2:]]):
        assert_agrees(*call(dtype, channels, operands, wide, norm=norm, output_sum=0))


@pytest.mark.parametrize("channels", [1, 8, 512, 520, 3072, 8192, 8200, 12288, 12296, 70001])
def test_rows_for_a_thread_a_warp_a_block_and_too_long_for_registers(channels):
    assert_agrees(*call(FP16, channels))
    assert_agrees(*call(FP32, channels, ["scale", "shift"]))


@pytest.mark.parametrize(
    "rows",
    [
        dict.fromkeys(MODULATION, (2, 3)),
        {"gate": (), "scale": (3,), "shift": (1, 1)},
        {"x": (3,), "branch": (2, 1)},
        {"x": (1, 3), "branch": (3,), "gate": (), "shift": (4, 1, 1)},
        dict.fromkeys(["x", "branch", *MODULATION], ()),
        {"x": (2, 0), "branch": (2, 0)},
    ],
    ids=["per token", "each its own", "terms", "more rows than the sum", "one row", "no tokens"],
)
def test_broadcasting(rows):
    assert_agrees(*call(BF16, 40, rows=rows))


@pytest.mark.parametrize("wide", [(), AFFINE + MODULATION], ids=["same", "fp32"])
def test_each_tensor_may_be_misaligned(wide):
    arguments = call(FP16, 32, wide=wide)
    for offsets in np.eye(9, dtype=int).tolist():
        assert_outputs(run_misaligned(*arguments, offsets), *arguments)


def test_a_mean_far_above_the_deviation():
    x = np.full((2, 3072), 256, FP16)
    x[0, -1] = 255  # the other row is constant
    assert_agrees(OP, flags("scale"), [x, normal(3072, FP16)])


@pytest.fixture
def fp8_gpu():
    try:  # only the library knows what it was compiled for
        Layer(OP, {"fp8_scale": 1.0}, [TensorSpec((1, 8), FP16)])
    except TrtFuseError as error:
        if "sm_89 or newer" not in str(error):
            raise
        pytest.skip(str(error))


@floats
@norms
@pytest.mark.parametrize("channels", [21, 320, 3072, 12296])
def test_an_fp8_result_beside_a_sum_of_the_input_type(fp8_gpu, dtype, norm, channels):
    y, total = assert_agrees(*call(dtype, channels, norm=norm, fp8_scale=0.07))
    assert (y.dtype.name, total.dtype) == ("float8_e4m3fn", dtype)
    assert_agrees(*call(dtype, channels, ["scale", "shift"], MODULATION, norm=norm, fp8_scale=2.0))


def test_an_fp8_result_saturates(fp8_gpu):
    y = assert_agrees(*call(BF16, 64, fp8_scale=2.0**-9))[0].astype(FP32)
    assert (y.min(), y.max()) == (-448, 448)


def test_an_fp8_result_may_be_misaligned(fp8_gpu):
    arguments = call(FP16, 32, fp8_scale=0.125)
    for offset in (1, 2, 4, 8):
        assert_outputs(run_misaligned(*arguments, [0] * 7 + [offset, 0]), *arguments)
