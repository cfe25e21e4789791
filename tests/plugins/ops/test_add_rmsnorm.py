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
from support.ops.add_rmsnorm import add_rms_norm_inputs

pytestmark = pytest.mark.gpu

OP, BOTH = "AddRMSNorm", {"output_sum": 1}


@floats
@pytest.mark.parametrize("channels", [320, 21])
def test_every_mode(dtype, channels):
    for output_sum, parameter_dtype in itertools.product([0, 1], [None, FP32]):
        inputs = add_rms_norm_inputs((2, 7, channels), dtype, parameter_dtype)
        assert_agrees(OP, {"epsilon": 0.25, "output_sum": output_sum}, inputs)


@floats
@pytest.mark.parametrize("channels", [1, 8, 768, 776, 4096, 12288, 12296, 70001])
def test_rows_for_a_thread_a_warp_a_block_and_too_long_for_registers(dtype, channels):
    assert_agrees(OP, BOTH, add_rms_norm_inputs((3, channels), dtype))


@pytest.mark.parametrize(
    ("x", "residual"), [((), ()), ((0,), (0,)), ((2, 0), (1,)), ((5,), (2, 1)), ((2, 1, 3), (4, 1))]
)
def test_rows_that_are_absent_or_broadcast(x, residual):
    shapes = [(*x, 16), (*residual, 16), (16,)]
    assert_agrees(OP, BOTH, [normal(shape, BF16, seed) for seed, shape in enumerate(shapes)])


@floats
def test_each_tensor_may_be_misaligned(dtype):
    inputs = add_rms_norm_inputs((3, 32), dtype)
    for offsets in np.eye(5, dtype=int).tolist():
        assert_outputs(run_misaligned(OP, BOTH, inputs, offsets), OP, BOTH, inputs)


def test_a_sum_that_overflows_fp16_is_still_normalized():
    x = np.resize([60000, -60000], (3, 16)).astype(FP16)
    (y,) = assert_agrees(OP, {}, [x, x, normal(16, FP16)])
    assert np.isfinite(y).all()
