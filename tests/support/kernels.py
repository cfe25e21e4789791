"""Inputs for the plugins, and the comparison of what they compute with float64."""

import ml_dtypes
import numpy as np
import pytest

from trt_fuse.plugins.harness import accuracy
from trt_fuse.plugins.harness.device_memory import DeviceMemory
from trt_fuse.plugins.harness.numpy_run import logical, run_plugin, specs_of, stored
from trt_fuse.plugins.host import Format, Layer
from trt_fuse.plugins.ops import BY_PLUGIN, evaluate

FP32, FP16, BF16 = map(np.dtype, (np.float32, np.float16, ml_dtypes.bfloat16))
FLOATS = [FP32, FP16, BF16]
LAYER_NORM = "TransposeLayerNorm"
LOSS = "SoftmaxCrossEntropy"
GROUP_NORM = "GroupNorm"
ADD_LAYER_NORM = "AddLayerNorm"
GEGLU = "GeGLU"
SOFTMAX = "AxisSoftmax"
PERMUTE = "Permute"
MATMUL = "DenseMatMul"
BMM = "BatchedMatMul"
LINEAR_GLU = "LinearGLU"
LINEAR_LOSS = "LinearCrossEntropy"

floats = pytest.mark.parametrize("dtype", FLOATS, ids=str)
layouts = pytest.mark.parametrize(
    ("dtype", "input_format"),
    [*((dtype, Format.LINEAR) for dtype in FLOATS), (FP16, Format.HWC8), (BF16, Format.HWC8)],
    ids=["fp32", "fp16", "bf16", "fp16-hwc8", "bf16-hwc8"],
)


def normal(shape, dtype, seed=0, scale=1.0):
    return (np.random.default_rng(seed).standard_normal(shape, np.float32) * scale).astype(dtype)


def layer_norm_inputs(shape, dtype, parameter_dtype=None, seed=0):
    gamma, beta = normal((2, shape[1]), parameter_dtype or dtype, seed + 1)
    return [normal(shape, dtype, seed), gamma, beta]


def add_layer_norm_inputs(shape, dtype, parameter_dtype=None, seed=0):
    parameters = normal((2, shape[-1]), parameter_dtype or dtype, seed + 1)
    return [*normal((2, *shape), dtype, seed), *parameters]


def geglu_inputs(shape, dtype, seed=0):
    return [normal((*shape[:-1], 2 * shape[-1]), dtype, seed, scale=2)]


def softmax_inputs(shape, dtype, seed=0):
    return [normal(shape, dtype, seed, scale=3)]


def loss_inputs(shape, dtype, label_dtype=np.int64, axis=1, seed=0):
    """Soft labels are positive and don't sum to 1."""
    random = np.random.default_rng(seed + 1)
    if np.dtype(label_dtype).kind == "i":
        labels = random.integers(0, shape[axis], np.delete(shape, axis))
    else:
        labels = random.random(shape, np.float32) * (3 / shape[axis])
    return [normal(shape, dtype, seed, scale=3), labels.astype(label_dtype)]


def assert_outputs(outputs, op, attributes, inputs):
    expected = evaluate(op, attributes, inputs)
    for index, (actual, wanted) in enumerate(zip(outputs, expected, strict=True)):
        problem = accuracy.disagreement(actual, wanted, BY_PLUGIN[op].error_limit)
        assert not problem, f"{[(a.shape, str(a.dtype)) for a in inputs]} output {index}: {problem}"


def assert_agrees(op, attributes, inputs, input_format=Format.LINEAR):
    outputs = run_plugin(op, attributes, inputs, input_format)
    assert_outputs(outputs, op, attributes, inputs)
    return outputs


class Placed:
    """A tensor `offset` elements into an allocation, with guard bytes on both sides."""

    GUARD = 0xA5

    def __init__(self, spec, offset=0):
        self.spec = spec
        self._start = 256 + offset * spec.dtype.itemsize
        self._memory = DeviceMemory(self._start + spec.nbytes + 256)
        self.address = self._memory.address + self._start
        self.write_bytes(np.full(spec.nbytes, 0xFF, np.uint8))

    def write_bytes(self, data):
        padded = np.pad(data, (self._start, 256), constant_values=self.GUARD)
        self._memory.write(padded)

    def write(self, array):
        self.write_bytes(np.ascontiguousarray(stored(array, self.spec)).ravel().view(np.uint8))
        return self

    def read(self):
        return logical(self.read_stored(), self.spec)

    def read_stored(self):
        data = self._memory.read(np.dtype(np.uint8))
        end = self._start + self.spec.nbytes
        assert set(data[: self._start]) | set(data[end:]) == {self.GUARD}, "a stray write"
        return data[self._start : end].view(self.spec.dtype).reshape(self.spec.stored_shape)


def run_misaligned(op, attributes, inputs, offsets, input_format=Format.LINEAR):
    """`offsets` has one entry for each input, then each output."""
    layer = Layer(op, attributes, specs_of(inputs, input_format))
    tensors = [Placed(*pair) for pair in zip(layer.inputs + layer.outputs, offsets, strict=True)]
    sources, results = tensors[: len(inputs)], tensors[len(inputs) :]
    for source, array in zip(sources, inputs, strict=True):
        source.write(array)
    workspace = DeviceMemory(layer.workspace_bytes + 1)
    layer.enqueue(addresses(sources), addresses(results), workspace.address + 1, 0)
    return [result.read() for result in results]


def addresses(tensors):
    return [tensor.address for tensor in tensors]
