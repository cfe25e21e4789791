"""Both kernels, against float64 and against the emulation. `-k forms` reaches all of their code."""

import numpy as np
import pytest

from support.attention_8bit import FORMS, OP, call, some_keys
from support.kernels import BF16, FP16, FP32, Placed, addresses, floats, run_misaligned
from trt_fuse.plugins.gpu import current_gpu
from trt_fuse.plugins.harness.accuracy import relative_error
from trt_fuse.plugins.harness.cuda_graph import CapturedGraph
from trt_fuse.plugins.harness.device_memory import DeviceMemory
from trt_fuse.plugins.harness.numpy_run import run_plugin, specs_of
from trt_fuse.plugins.host import Format, Layer, TensorSpec
from trt_fuse.plugins.ops import evaluate
from trt_fuse.plugins.ops.attention_8bit.emulation import emulate

pytestmark = pytest.mark.gpu

# The emulation doesn't round a norm's or a rotation's result to 16 bits, as the kernels do.
NEAR, NEAR_IF_ROUNDED = 0.01, 0.03


@pytest.fixture(params=["auto", "fp16"])
def path(request):
    return {"value_precision": request.param}


def assert_right(y, attributes, inputs, limit=0.05):
    (exact,) = evaluate(OP, attributes, inputs)
    assert (y.shape, y.dtype) == (exact.shape, inputs[0].dtype)
    assert relative_error(y, exact) <= limit
    is_plain = (attributes.get("norm", "none"), attributes["rotation"]) == ("none", "none")
    # Only sm_90 has the FP8 kernel, and only in a library that was built for it.
    may_be_fp8 = attributes["value_precision"] == "auto"
    may_be_fp8 &= current_gpu().compute_capability == (9, 0)
    distance = min(
        relative_error(y, emulate(attributes, inputs, fp8)) for fp8 in {may_be_fp8, False}
    )
    assert distance <= (NEAR if is_plain else NEAR_IF_ROUNDED)


def check(attributes, inputs, limit=0.05):
    (y,) = run_plugin(OP, attributes, inputs)
    assert_right(y, attributes, inputs, limit)
    return y


@floats
@pytest.mark.parametrize("form", FORMS)
def test_forms(form, dtype, path):
    check(*call(dtype, **FORMS[form], **path))


def test_every_head_size(path):
    for size in range(2, 129, 2):
        dtype = (FP16, BF16, FP32)[size % 3]
        check(*call(dtype, 1, (40,), (140,), (2, 1), size, **path))


@pytest.mark.parametrize("keys", [1, 2, 127, 128, 129, 256, 257, 385, 641])
def test_ragged_tiles(keys, path):
    for queries in (1, 65, 128, 257):
        check(*call(FP16, 1, (queries,), (keys,), (8, 4), 64, **path))


@pytest.mark.parametrize(
    "shape",
    [
        {"batch": 0},
        {"queries": (0,), "keys": (5,)},
        {"keys": (0,)},
        {"queries": (0, 70)},
        {"queries": (70, 0)},
    ],
    ids=str,
)
def test_empty_shapes(shape, path):
    check(*call(FP16, **shape, **path))


def test_more_query_tiles_than_multiprocessors(path):
    check(*call(BF16, 3, (130,), (140,), (50, 10), 16, **path))


# From 16 key tiles up, the mma.sync kernel splits the keys of its last wave among several blocks.
@pytest.mark.parametrize(("size", "keys"), [(40, 2048), (80, 1921), (128, 3100)])
def test_split_keys(size, keys, path):
    check(*call(BF16, 1, (260,), (keys,), (2, 1), size, **path))


def test_split_keys_after_a_whole_wave(path):
    check(*call(FP16, 1, (3,), (2000,), (202, 1), 16, **path))


def test_split_keys_with_parts_that_are_masked_or_outweighed(path):
    mask = np.ones((5, 3100), bool)
    mask[0], mask[1, :2200], mask[2, 100:] = False, False, False
    attributes, inputs = call(FP16, 5, (20,), (3100,), (1, 1), 64, mask=mask, **path)
    q, k = inputs[:2]
    k[3, 0], k[4, -1] = 4 * q[3, 0], 4 * q[4, 0]
    assert not check(attributes, inputs)[0].any()


@floats
def test_unaligned_pointers(dtype, path):
    attributes, inputs = call(dtype, **FORMS["flux"], mask=some_keys(2, 160), **path)
    (y,) = run_misaligned(OP, attributes, inputs, [1] * (len(inputs) + 1))
    assert_right(y, attributes, inputs)


def test_masked_keys_count_for_nothing(path):
    mask = some_keys(3, 400)
    mask[0], mask[1, :260], mask[2, 128:] = False, False, False
    attributes, inputs = call(FP16, 3, keys=(400,), mask=mask, **path)
    y = check(attributes, inputs)
    assert not y[0].any()
    inputs[1][~mask], inputs[2][~mask] = np.nan, np.inf
    np.testing.assert_array_equal(run_plugin(OP, attributes, inputs)[0], y)


@pytest.mark.parametrize("which", [(0,), (1,), (2,), (0, 1, 2)], ids=str)
@pytest.mark.parametrize("value", [0, 3])
def test_zeros_and_constant_rows(which, value, path):
    attributes, inputs = call(FP16, queries=(200,), **path)
    for index in which:
        inputs[index][...] = value
    check(attributes, inputs)


@pytest.mark.parametrize("which", [(0,), (1,), (2,), (0, 1, 2)], ids=str)
def test_outliers_give_no_nan(which, path):
    attributes, inputs = call(FP16, queries=(200,), **path)
    for index in which:
        inputs[index][0, 5, 0, 3], inputs[index][0, 150, 1, 7] = 60000, -60000
    (y,) = run_plugin(OP, attributes, inputs)
    assert np.isfinite(y).all()
    assert_right(y[1:], attributes, [x[1:] for x in inputs])


@pytest.mark.parametrize("which", [0, 1, 2], ids=["q", "k", "v"])
def test_a_nan_reaches_the_output_and_no_other_sample(which, path):
    attributes, inputs = call(FP16, queries=(200,), **path)
    inputs[which][0, 150, 1, 7] = np.nan
    (y,), (exact,) = run_plugin(OP, attributes, inputs), evaluate(OP, attributes, inputs)
    assert np.isnan(exact).any()
    assert np.isnan(y[np.isnan(exact)]).all()
    assert_right(y[1:], attributes, [x[1:] for x in inputs])


@pytest.mark.parametrize("keys", [1000, 75600])
def test_the_error_on_standard_normal_inputs(keys, path):
    check(*call(BF16, 1, (128,), (keys,), (1, 1), 128, **path), limit=0.045)


def test_a_captured_graph_gives_the_same_bits_whatever_the_workspace_holds(path):
    attributes, inputs = call(FP16, **FORMS["joint_masked"], **path)
    layer = Layer(OP, attributes, specs_of(inputs, Format.LINEAR))
    sources, y = list(map(DeviceMemory.holding, inputs)), Placed(layer.outputs[0])
    workspace = DeviceMemory(layer.workspace_bytes)
    graph = CapturedGraph(
        lambda stream: layer.enqueue(addresses(sources), [y.address], workspace.address, stream)
    )
    expected = check(attributes, inputs)
    for byte in (0, 0x7F):
        workspace.write(np.full(workspace.nbytes, byte, np.uint8))
        y.write(np.zeros_like(expected))
        graph.launch()
        graph.stream.sync()
        np.testing.assert_array_equal(y.read(), expected)


def test_one_layer_serves_other_batches_queries_and_keys(path):
    def of_shape(batch, queries, keys):
        return call(FP16, batch, (queries,), (keys,), mask=np.ones((batch, keys)), **path)

    largest, smallest = (
        specs_of(of_shape(*shape)[1], Format.LINEAR) for shape in [(3, 300, 400), (1, 1, 1)]
    )
    layer = Layer(OP, of_shape(1, 1, 1)[0], largest, smallest)
    workspace = DeviceMemory(layer.workspace_bytes)
    for shape in [(3, 300, 400), (1, 1, 1), (2, 290, 7), (2, 7, 390)]:
        attributes, inputs = of_shape(*shape)
        layer.set_shapes(specs_of(inputs, Format.LINEAR))
        sources, y = list(map(DeviceMemory.holding, inputs)), Placed(layer.outputs[0])
        layer.enqueue(addresses(sources), [y.address], workspace.address, 0)
        assert_right(y.read(), attributes, inputs)


@pytest.mark.slow
def test_one_sample_with_more_than_2_to_the_31_elements(path):
    """Its queries repeat a block, but for the last, which is the one checked."""
    attributes, (q, k, v) = call(FP16, 1, (128,), (40,), (8, 8), 128, **path)
    count = 2**31 // q.size + 1
    specs = [TensorSpec((1, 128 * count, 8, 128), FP16), *specs_of([k, v], Format.LINEAR)]
    layer, queries = Layer(OP, attributes, specs), DeviceMemory(count * q.nbytes)
    queries.fill_with(-q)
    queries.write(q, offset=queries.nbytes - q.nbytes)
    sources = [queries, DeviceMemory.holding(k), DeviceMemory.holding(v)]
    y, workspace = DeviceMemory(queries.nbytes), DeviceMemory(layer.workspace_bytes)
    layer.enqueue(addresses(sources), [y.address], workspace.address, 0)
    last = y.read(FP16, offset=y.nbytes - q.nbytes).reshape(1, 128, -1)
    assert_right(last, attributes, [q, k, v])
