"""What TensorRT does to any plugin at run time: graphs, changing shapes, very large tensors."""

import itertools

import numpy as np
import pytest

from support.kernels import (
    FP16,
    LAYER_NORM,
    PERMUTE,
    Placed,
    addresses,
    assert_outputs,
    layer_norm_inputs,
    normal,
)
from support.ops import OP_CASES, rows
from trt_fuse.plugins.harness.cuda_graph import CapturedGraph
from trt_fuse.plugins.harness.device_memory import DeviceMemory
from trt_fuse.plugins.harness.numpy_run import specs_of
from trt_fuse.plugins.host import Format, Layer, TensorSpec

pytestmark = pytest.mark.gpu


ops = pytest.mark.parametrize("op", OP_CASES)


@ops
def test_a_captured_graph_replays_on_new_data_and_a_dirty_workspace(op):
    attributes, make_inputs = OP_CASES[op].attributes, OP_CASES[op].make_inputs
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
    attributes, make_inputs = OP_CASES[op].attributes, OP_CASES[op].make_inputs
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
@pytest.mark.parametrize(("op", "attributes", "item", "batched"), rows("large"))
def test_more_than_2_to_the_31_elements(op, attributes, item, batched):
    """The `batched` inputs repeat one item, but for the last, which is the one checked."""
    count = 16385
    first, last = (OP_CASES[op].make_inputs((1, *item), FP16, seed=seed) for seed in (0, 5))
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
    height, width = 16392, 131072
    first, last = normal((2, width), FP16)
    layer = Layer(PERMUTE, {"perm": "1,0"}, [TensorSpec((height, width), FP16)])
    source, result = (
        repeated_then_changed(first, last, height),
        DeviceMemory(layer.outputs[0].nbytes),
    )
    layer.enqueue([source.address], [result.address], 0, 0)
    end = result.read(FP16, offset=result.nbytes - 100 * height * FP16.itemsize).reshape(
        100, height
    )
    np.testing.assert_array_equal(end.T, [*[first[-100:]] * (height - 1), last[-100:]])
