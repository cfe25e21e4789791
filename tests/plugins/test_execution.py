"""What TensorRT does to any plugin at run time: graphs, changing shapes, very large tensors."""

import itertools

import numpy as np
import pytest

from support.kernels import (
    ADD_LAYER_NORM,
    BMM,
    FP16,
    GEGLU,
    GROUP_NORM,
    LAYER_NORM,
    LINEAR_LOSS,
    LOSS,
    MATMUL,
    PERMUTE,
    SOFTMAX,
    Placed,
    add_layer_norm_inputs,
    addresses,
    assert_outputs,
    geglu_inputs,
    layer_norm_inputs,
    loss_inputs,
    normal,
    softmax_inputs,
)
from trt_fuse.plugins.harness.cuda_graph import CapturedGraph
from trt_fuse.plugins.harness.device_memory import DeviceMemory
from trt_fuse.plugins.harness.numpy_run import specs_of
from trt_fuse.plugins.host import Format, Layer, TensorSpec

pytestmark = pytest.mark.gpu


def matmul_inputs(shape, dtype, seed=0, batch=()):
    """The product is twice as wide as `shape` is deep."""
    depth = shape[-1]
    return [normal(shape, dtype, seed), normal((*batch, depth, 2 * depth), dtype, seed + 1, 0.1)]


def bmm_inputs(shape, dtype, seed=0):
    return matmul_inputs(shape, dtype, seed, batch=shape[:-2])


def linear_loss_inputs(shape, dtype, seed=0):
    classes = 300
    labels = np.random.default_rng(seed).integers(0, classes, shape[:-1])
    return [normal(shape, dtype, seed), normal((classes, shape[-1]), dtype, seed + 1, 0.1), labels]


OPS = {
    LAYER_NORM: ({"output_transposed": 1}, layer_norm_inputs),
    LOSS: ({"reduction": "mean", "extra_output": "softmax"}, loss_inputs),
    GROUP_NORM: ({"activation": "silu"}, layer_norm_inputs),
    ADD_LAYER_NORM: ({"output_sum": 1}, add_layer_norm_inputs),
    GEGLU: ({}, geglu_inputs),
    SOFTMAX: ({"axis": 1, "log": 1}, softmax_inputs),
    PERMUTE: ({"perm": "0,2,3,1"}, softmax_inputs),
    MATMUL: ({}, matmul_inputs),
    BMM: ({}, bmm_inputs),
    LINEAR_LOSS: ({"reduction": "mean"}, linear_loss_inputs),
}
ops = pytest.mark.parametrize("op", OPS)


@ops
def test_a_captured_graph_replays_on_new_data_and_a_dirty_workspace(op):
    attributes, make_inputs = OPS[op]
    layer = Layer(op, attributes, specs_of(make_inputs((4, 96, 9, 8), FP16), Format.LINEAR))
    sources, results = ([Placed(spec) for spec in side] for side in (layer.inputs, layer.outputs))
    workspace = DeviceMemory(layer.workspace_bytes)
    graph = CapturedGraph(
        lambda s: layer.enqueue(addresses(sources), addresses(results), workspace.address, s)
    )
    for seed in (10, 20):
        inputs = make_inputs((4, 96, 9, 8), FP16, seed=seed)
        for source, array in zip(sources, inputs, strict=True):
            source.write(array)
        workspace.write(np.full(workspace.nbytes, 0xFF, np.uint8))
        graph.launch()
        graph.stream.sync()
        assert_outputs([result.read() for result in results], op, attributes, inputs)


@ops
def test_one_layer_serves_every_shape_in_its_range(op):
    attributes, make_inputs = OPS[op]
    smallest, largest = (
        specs_of(make_inputs(shape, FP16), Format.LINEAR)
        for shape in [(1, 96, 1, 1), (4, 96, 33, 32)]
    )
    layer = Layer(op, attributes, largest, smallest)
    workspace = DeviceMemory(layer.workspace_bytes)
    for shape in [(4, 96, 33, 32), (1, 96, 1, 1), (3, 96, 7, 5)]:
        inputs = make_inputs(shape, FP16)
        layer.set_shapes(specs_of(inputs, Format.LINEAR))
        sources = [Placed(s).write(array) for s, array in zip(layer.inputs, inputs, strict=True)]
        results = [Placed(spec) for spec in layer.outputs]
        layer.enqueue(addresses(sources), addresses(results), workspace.address, 0)
        assert_outputs([result.read() for result in results], op, attributes, inputs)


def test_a_launch_waits_for_the_one_that_writes_its_input():
    """On sm_90 a kernel starts before the previous one ends. Two transposes undo each other."""
    x, gamma, beta = layer_norm_inputs((16, 512, 512), FP16)
    layer = Layer(LAYER_NORM, {"output_transposed": 1}, specs_of([x, gamma, beta], Format.LINEAR))
    parameters = [DeviceMemory.holding(gamma), DeviceMemory.holding(beta)]
    unused, *chain = (DeviceMemory.holding(a) for a in [x, x, *[np.zeros_like(x)] * 6])

    def enqueue(stream):
        for source, result in itertools.pairwise(chain):
            layer.enqueue(addresses([source, *parameters]), addresses([unused, result]), 0, stream)

    graph = CapturedGraph(enqueue)
    graph.launch()
    graph.stream.sync()
    np.testing.assert_array_equal(chain[-1].read(FP16), x.ravel())


def repeated_then_changed(first, last, count):
    memory = DeviceMemory(first.nbytes * count)
    memory.fill_with(first)
    memory.write(last, offset=memory.nbytes - last.nbytes)
    return memory


@pytest.mark.slow
@pytest.mark.parametrize(
    ("op", "attributes", "item", "batched"),
    [
        (LAYER_NORM, {"output_transposed": 1}, (128, 32, 32), {0}),
        (LOSS, {"reduction": "none", "extra_output": "log_softmax"}, (131072,), {0, 1}),
        (LOSS, {"reduction": "none", "extra_output": "log_softmax"}, (32, 4096), {0, 1}),
        (GROUP_NORM, {}, (128, 32, 32), {0}),
        (ADD_LAYER_NORM, {"output_sum": 1}, (128, 1024), {0, 1}),
        (GEGLU, {}, (128, 1024), {0}),
        (GEGLU, {}, (128, 1025), {0}),
        (SOFTMAX, {"log": 1}, (131072,), {0}),
        (SOFTMAX, {"log": 1}, (1703, 77), {0}),
        (SOFTMAX, {"axis": 1, "log": 1}, (32, 4096), {0}),
        (PERMUTE, {"perm": "0,2,1"}, (128, 1024), {0}),
        (PERMUTE, {"perm": "0,2,1"}, (129, 1025), {0}),
        (PERMUTE, {"perm": "0,2,1"}, (3, 43696), {0}),
        (PERMUTE, {"perm": "0,2,1,3"}, (128, 16, 64), {0}),
        (MATMUL, {}, (2048, 64), {0}),
        (BMM, {}, (2048, 64), {0, 1}),
        (LINEAR_LOSS, {"reduction": "none"}, (2048, 64), {0, 2}),
    ],
)
def test_more_than_2_to_the_31_elements(op, attributes, item, batched):
    """The `batched` inputs repeat one item, but for the last, which is the one checked."""
    count = 16385
    first, last = (OPS[op][1]((1, *item), FP16, seed=seed) for seed in (0, 5))
    specs = [
        TensorSpec((count, *array.shape[1:]) if index in batched else array.shape, array.dtype)
        for index, array in enumerate(last)
    ]
    layer = Layer(op, attributes, specs)
    sources = [
        repeated_then_changed(a, b, count if index in batched else 1)
        for index, (a, b) in enumerate(zip(first, last, strict=True))
    ]
    results = [DeviceMemory(spec.nbytes) for spec in layer.outputs]
    workspace = DeviceMemory(layer.workspace_bytes)
    layer.enqueue(addresses(sources), addresses(results), workspace.address, 0)
    outputs = [
        memory.read(spec.dtype, offset=spec.nbytes - spec.nbytes // count).reshape(
            1, *spec.shape[1:]
        )
        for memory, spec in zip(results, layer.outputs, strict=True)
    ]
    assert_outputs(outputs, op, attributes, last)


@pytest.mark.slow
def test_a_transpose_whose_strides_reach_past_2_to_the_31_elements():
    """Every launch that it is cut into reads from all of x."""
    rows, columns = 16392, 131072
    first, last = normal((2, columns), FP16)
    layer = Layer(PERMUTE, {"perm": "1,0"}, [TensorSpec((rows, columns), FP16)])
    source, result = repeated_then_changed(first, last, rows), DeviceMemory(layer.outputs[0].nbytes)
    layer.enqueue([source.address], [result.address], 0, 0)
    end = result.read(FP16, offset=result.nbytes - 100 * rows * FP16.itemsize).reshape(100, rows)
    np.testing.assert_array_equal(end.T, [*[first[-100:]] * (rows - 1), last[-100:]])
