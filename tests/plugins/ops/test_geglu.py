import numpy as np
import pytest

from support.kernels import (
    FP16,
    FP32,
    GEGLU,
    assert_agrees,
    assert_outputs,
    floats,
    geglu_inputs,
    run_misaligned,
)

pytestmark = pytest.mark.gpu

approximations = pytest.mark.parametrize("approximate", ["none", "tanh"])


@floats
@approximations
@pytest.mark.parametrize("gate_first", [0, 1])
def test_every_mode_and_size(dtype, approximate, gate_first):
    attributes = {"approximate": approximate, "gate_first": gate_first}
    for shape in [(1,), (3, 7), (3, 8), (2, 33, 1280), (5, 1281), (0, 8), (3, 0), (65537, 1)]:
        assert_agrees(GEGLU, attributes, geglu_inputs(shape, dtype))


@approximations
@pytest.mark.parametrize("dtype", [FP16, FP32], ids=str)
def test_every_fp16_value_as_the_gate(dtype, approximate):
    gates = np.arange(2**16, dtype=np.uint16).view(FP16).astype(dtype)
    assert_agrees(GEGLU, {"approximate": approximate}, [np.append(np.ones_like(gates), gates)])


@floats
@pytest.mark.parametrize("offsets", [[1, 0], [0, 1]])
def test_each_tensor_may_be_misaligned(dtype, offsets):
    inputs = geglu_inputs((3, 32), dtype)
    assert_outputs(run_misaligned(GEGLU, {}, inputs, offsets), GEGLU, {}, inputs)
