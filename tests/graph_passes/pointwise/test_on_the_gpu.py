"""Generated kernels, through the plugin host."""

import functools

import numpy as np
import onnx
import pytest

import trt_fuse
from support.graphs import feed_for, model_of, run
from support.pointwise_cases import CASES, cases_of
from support.random_groups import SIZES, random_model
from trt_fuse.builder.checks.sites import plugin_attributes
from trt_fuse.builder.kernels.compile import compile_programs
from trt_fuse.builder.kernels.embed_code import embed_code
from trt_fuse.graph_passes import expand, fuse
from trt_fuse.graph_passes.fusions.compiled_node import OP
from trt_fuse.graph_passes.pointwise.ops import OPS
from trt_fuse.graph_passes.pointwise.programs import function_program, program_of
from trt_fuse.plugins.harness.device_memory import DeviceMemory
from trt_fuse.plugins.harness.numpy_run import run_plugin
from trt_fuse.plugins.host import Layer, TensorSpec

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def fields():
    programs = [program_of(c.structure, [1] * len(c.structure.input_types)) for c in CASES]
    return dict(zip(CASES, compile_programs(programs, cache=False), strict=True))


@pytest.mark.parametrize("op", sorted(OPS))
def test_an_op_is_right_for_the_hardest_operands(op, fields):
    for case in cases_of(op):
        case.check(functools.partial(run_plugin, OP, fields[case]))


def test_one_layer_serves_shapes_that_broadcast_and_shapes_that_do_not():
    text = "(a, b) => (y, z) { y = Sub(a, b) s = Sigmoid(y) z = Mul(s, b) }"
    half = np.dtype(np.float16)
    (attributes,) = compile_programs([function_program(text, [half] * 2, [3, 3])], cache=False)
    largest, smallest = ([TensorSpec(shape, half)] * 2 for shape in ((5, 33, 129), (1, 1, 1)))
    layer, rng = Layer(OP, attributes, largest, smallest), np.random.default_rng(0)
    for shapes in [
        [(5, 33, 129), (5, 33, 129)],
        [(5, 33, 128), (1, 1, 128)],
        [(5, 1, 7), (1, 33, 1)],
        [(1, 1, 1), (2, 3, 64)],
        [(4, 8, 16), (4, 8, 1)],
        [(1, 1, 1), (1, 1, 1)],
    ]:
        a, b = (rng.normal(0, 2, shape).astype(half) for shape in shapes)
        layer.set_shapes([TensorSpec(shape, half) for shape in shapes])
        difference = a.astype(np.float64) - b
        sources = [DeviceMemory.holding(array) for array in (a, b)]
        results = [DeviceMemory.holding(np.full(difference.shape, np.nan, half)) for _ in "yz"]
        layer.enqueue([m.address for m in sources], [m.address for m in results], 0, 0)
        assert [spec.shape for spec in layer.outputs] == [difference.shape] * 2
        for got, want in zip(results, (difference, b / (1 + np.exp(-difference))), strict=True):
            np.testing.assert_allclose(got.read(half).reshape(want.shape), want, 1e-3, 1e-6)


@pytest.mark.parametrize("seed", range(8))
def test_the_groups_of_a_random_graph_equal_their_definitions(seed):
    fused, _ = fuse(random_model(seed), ["pointwise"])
    embed_code(fused, cache=False)
    graph = fused.proto.graph
    graph.output.extend(graph.value_info)
    sites = [node for node in graph.node if node.op_type == OP]
    assert sites
    for sizes in (SIZES, {"N": 1, "M": 64}):
        feed = feed_for(fused, sizes)
        names = [value.name for value in graph.output]
        tensors = feed | dict(zip(names, run(expand(fused), feed), strict=True))
        for site in sites:
            results = run_plugin(OP, plugin_attributes(site), [tensors[n] for n in site.input])
            for got, name in zip(results, site.output, strict=True):
                np.testing.assert_allclose(got, tensors[name], 1e-6, strict=True)


@pytest.mark.parametrize("kind", ["float", "float16", "bfloat16"])
def test_check_passes_the_sites_of_a_model_with_dynamic_shapes(kind, tmp_path):
    code = onnx.TensorProto.DataType.Value(kind.upper())
    text = f"""({kind}[N,W] x, {kind}[W] b, uint8[N,1] k) => ({kind}[N,W] y) {{
        s = Add(x, b) g = Tanh(s) n = BitwiseXor(k, c) f = Cast<to={code}>(n)
        y = Mul(g, f) }}"""
    onnx.save(model_of(text, 18, c=np.uint8(5)).proto, tmp_path / "model.onnx")
    result = trt_fuse.check(
        tmp_path / "model.onnx", min_shapes="x:1x1", opt_shapes="x:8x64", max_shapes="x:33x129"
    )
    assert [check.status for check in result.checks] == ["passed", "passed", "not run"]
