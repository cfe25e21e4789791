"""`fuse`, `check` and `build` with groups: the code that they carry, and what they refuse."""

import base64
import json

import numpy as np
import onnx
import pytest

import trt_fuse
from support.graphs import model_of
from support.prepared import prepare
from support.timed_builds import inject_latencies
from trt_fuse import InputError
from trt_fuse.builder import steps
from trt_fuse.builder.checks.baseline import run_baseline
from trt_fuse.builder.checks.compare import Comparison, Tolerance
from trt_fuse.builder.checks.sites import PluginRunner, check_sites, plugin_attributes
from trt_fuse.builder.common.backends import RTX
from trt_fuse.builder.rewrite.fusions import select_fusions
from trt_fuse.builder.selection.space import search_space
from trt_fuse.graph_passes import FUSIONS
from trt_fuse.graph_passes.fusions import compiled_node
from trt_fuse.graph_passes.ir import definition
from trt_fuse.graph_passes.pointwise.programs import function_program, read_function
from trt_fuse.plugins.harness import numpy_run
from trt_fuse.plugins.host import Layer, TensorSpec
from trt_fuse.plugins.jit.program import PLUGIN_FIELDS

CHAIN = "(float[2,8] x, float[8] b) => (float[2,8] y) { a = Add(x, b) y = Tanh(a) }"
BITS = "(int32[8] k) => (int32[8] z) { n = BitwiseNot(k) z = Abs(n) }"
BOTH = """(float[2,8] x, int32[8] k) => (float[2,8] y, int32[8] z) {
    a = Exp(x) y = Neg(a) z = BitwiseNot(k) }"""


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(text, **constants):
    onnx.save(model_of(text, 18, **constants).proto, "model.onnx")
    return "model.onnx"


def fused(text, **options):
    trt_fuse.fuse(saved(text), "fused.onnx", **{"fusions": "pointwise"} | options)
    return onnx.load("fused.onnx")


def edited(proto, **texts):
    for attribute in proto.graph.node[0].attribute:
        attribute.s = texts.get(attribute.name, attribute.s.decode()).encode()
    onnx.save(proto, "edited.onnx")
    return "edited.onnx"


def test_the_real_plugin_takes_the_code_of_a_fused_model():
    (node,) = fused(CHAIN).graph.node
    attributes = plugin_attributes(node)
    assert attributes.keys() <= set(PLUGIN_FIELDS)
    shapes = {"x": (2, 8), "b": (8,)}
    specs = [TensorSpec(shapes[name], np.dtype(np.float32)) for name in node.input]
    assert Layer(node.op_type, attributes, specs).outputs == [TensorSpec((2, 8), specs[0].dtype)]


def test_no_name_of_the_model_reaches_the_code():
    proto = model_of(CHAIN, 18).proto
    for node in proto.graph.node:
        node.name = node.doc_string = f'*/ "\n#error marker_{node.op_type}'
    proto.graph.node[0].output[0] = proto.graph.node[1].input[0] = "}; marker"
    onnx.save(proto, "named.onnx")
    trt_fuse.fuse("named.onnx", "named_fused.onnx", fusions="pointwise")
    (node,) = onnx.load("named_fused.onnx").graph.node
    assert node.attribute == fused(CHAIN).graph.node[0].attribute


def test_code_that_a_model_carries_is_replaced():
    proto = fused(CHAIN)
    expected = plugin_attributes(proto.graph.node[0])
    proto.graph.node[0].attribute.append(onnx.helper.make_attribute("launch", "1,1,0"))
    trt_fuse.fuse(edited(proto, cubin="AAAA", ptx="other"), "again.onnx")
    assert plugin_attributes(onnx.load("again.onnx").graph.node[0]) == expected


def encoded(body, signature="(p, q) => (r)"):
    return definition.encode(read_function(f"{signature} {{ {body} }}"))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("out0 = 1;", "starts with"),
        ("onnx-function-1:!", "damaged"),
        ("onnx-function-1:" + base64.b64encode(b"\xff\xff").decode(), "damaged"),
        (encoded("r = Abs(p)", "(p) => (r)"), "1 input"),
        (encoded("r = Add(p, s)"), "needs 's'"),
        (encoded("r = other.Add(p, q)"), "lacks"),
        (encoded("s = Add(p, q) r = Softmax(s)"), "Softmax is not an elementwise op"),
        (encoded('s = Add(p, q) r = Gelu<approximate="); trap(">(s)'), "can't have approximate"),
        (encoded('s = Add(p, q) r = Elu<alpha="trap()">(s)'), "of type FLOAT"),
        (encoded("r = Add<beta=1.0>(p, q)"), "FP32, FP16"),
        (encoded("r = Abs(p)"), "every input read"),
        (encoded("c = Constant<value=float[1] {1}>() r = Sum(p, q, c)"), "scalar constants"),
    ],
)
def test_a_tampered_definition_is_refused(text, cause):
    with pytest.raises(InputError, match=f"(?s)CompiledKernel.*{cause}.*original model again"):
        trt_fuse.fuse(edited(fused(CHAIN), definition=text), "again.onnx")


def test_a_definition_cannot_read_a_file():
    function = read_function("(p, q) => (r) { c = Constant<value=float {1}>() r = Sum(p, q, c) }")
    tensor = function.node[0].attribute[0].t
    tensor.data_location = onnx.TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value="model.onnx")
    with pytest.raises(InputError, match="without external data"):
        trt_fuse.expand(edited(fused(CHAIN), definition=definition.encode(function)), "plain.onnx")


def test_a_users_node_needs_its_kernel_to_be_compiled_but_not_to_be_expanded():
    model = edited(fused(CHAIN), fusion="mine")
    for command in (lambda: trt_fuse.fuse(model, "again.onnx"), lambda: trt_fuse.check(model)):
        with pytest.raises(InputError, match=r"'mine', which isn't loaded.*--kernels"):
            command()
    assert not trt_fuse.check(model, fusions="none").report.fused
    trt_fuse.expand(model, "plain.onnx")
    assert [node.op_type for node in onnx.load("plain.onnx").graph.node] == ["Add", "Tanh"]


def test_all_keeps_the_groups_that_a_model_came_with_and_adds_no_others():
    assert not fused(CHAIN, fusions="all").graph.node[0].domain
    fused(CHAIN)
    assert [site.fusion for site in trt_fuse.check("fused.onnx").report.fused] == ["pointwise"]
    assert not trt_fuse.check("fused.onnx", fusions="geglu").report.fused
    fused(BOTH, fusions="all")
    assert len(trt_fuse.check("fused.onnx").report.fused) == 1


def test_all_can_stand_beside_pointwise():
    assert select_fusions(["pointwise", "all"]) == (*FUSIONS, "pointwise")
    assert "pointwise" not in select_fusions(["all"])


def test_groups_follow_a_conversion_to_fp16():
    text = "(float[2,8] x) => (float[2,8] y) { m = MatMul(x, w) t = Tanh(m) y = Mul(t, half) }"
    model = saved(text, w=np.eye(8, dtype=np.float32))
    assert trt_fuse.check(model, fusions="pointwise", precision="fp16").checks[0].status == "passed"
    trt_fuse.fuse(model, "fused.onnx", fusions="pointwise", precision="fp16")
    (node,) = filter(compiled_node.is_compiled, onnx.load("fused.onnx").graph.node)
    attributes = plugin_attributes(node)
    assert (attributes["inputs"], attributes["outputs"]) == ("float16:2", "float32")


def test_a_function_gives_a_program_whatever_its_names():
    first = function_program("(x, b) => (y) { y = Add(x, b) }", ["float16"] * 2, [2, 1])
    assert first == function_program("(p, q) => (r) { r = Add(p, q) }", ["float16"] * 2, [2, 1])
    with pytest.raises(InputError, match="MatMul"):
        function_program("(x) => (y) { y = MatMul(x, x) }", ["float32"], [2])


@pytest.mark.parametrize(("rounds", "status"), [(True, "passed"), (False, "failed")])
def test_the_site_check_expects_an_explicit_cast_to_round(rounds, status):
    text = (
        "(float[9,99] x) => (float[9,99] y) { h = Cast<to=10>(x) w = Cast<to=1>(h) y = Sub(w, x) }"
    )
    prepared = prepare(model_of(text, 18), ["pointwise"])

    def run_plugin(op, attributes, inputs, _):
        return [inputs[0].astype(np.float16 if rounds else np.float32) - inputs[0]]

    baseline = run_baseline(prepared.original, prepared.profiles, [], [])
    runner = PluginRunner(numpy_run.accepted_formats, run_plugin)
    assert check_sites(prepared.fused, baseline, runner, Tolerance()).status == status


@pytest.mark.parametrize(
    ("jumps", "count", "status"), [(True, 1, "passed"), (True, 9, "failed"), (False, 1, "failed")]
)
def test_only_a_few_values_may_jump(jumps, count, status):
    comparison, expected = Comparison("sites", {"float32": 1e-4}, Tolerance()), np.ones(20_000)
    comparison.add("y", expected + (np.arange(20_000) < count), expected, "float32", jumps)
    assert comparison.verdict("").status == status


@pytest.mark.parametrize(("text", "expected"), [(CHAIN, True), (BITS, False), (BOTH, True)])
def test_there_is_a_choice_only_where_a_group_is_optional(text, expected):
    assert bool(search_space(prepare(model_of(text, 18), FUSIONS)).kinds) == expected


@pytest.mark.rtx
def test_the_rtx_backend_names_the_op_that_it_lacks_and_the_way_out():
    with pytest.raises(
        InputError, match=r"no operator BitwiseNot \(node 'n'\).*--backend tensorrt"
    ):
        trt_fuse.build(saved(BITS), backend=RTX.name)


@pytest.mark.rtx
@pytest.mark.parametrize(("latency", "kept"), [(8, ["pointwise"]), (11, [])])
def test_selection_tries_pointwise_and_keeps_what_the_parser_needs(monkeypatch, latency, kept):
    needed = ("pointwise_needed",)
    inject_latencies(monkeypatch, {needed: 10, ("pointwise", *needed): latency})
    real_build, sites = steps.build_plan, []
    parsable = prepare(model_of(BOTH.replace("BitwiseNot", "Neg"), 18), ())

    def build_plan(backend, prepared, *others):
        """TensorRT-RTX takes no plugin, so it builds a stand-in."""
        sites.append(sorted(site.replaces for site in prepared.report.fused))
        return real_build(backend, parsable.with_fusions(prepared.fusions), *others)

    monkeypatch.setattr(steps, "build_plan", build_plan)
    result = trt_fuse.build(saved(BOTH), backend=RTX.name, cache=False)
    assert sites == [[("z",)], [("a", "y"), ("z",)]]
    assert [candidate.fusions for candidate in result.candidates] == [(), ("pointwise",)]
    record = json.loads(result.engine.with_suffix(".engine.json").read_text())
    assert record["fusions"]["enabled"] == [*kept, *needed]
    assert len(trt_fuse.check("model.onnx", result.engine).report.fused) == 1 + len(kept)
