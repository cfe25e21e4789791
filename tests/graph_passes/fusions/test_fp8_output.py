"""AdaLN writes FP8 itself where only quantizers read its result."""

import dataclasses
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import onnx
import pytest

import trt_fuse
from support.graphs import Outcome, feed_for, model_of
from support.kernels import normal
from support.prepared import prepare
from trt_fuse.builder.checks import checker
from trt_fuse.builder.checks.reference import Evaluator
from trt_fuse.builder.checks.sites import PluginRunner, plugin_attributes
from trt_fuse.builder.common.child import no_progress
from trt_fuse.builder.steps import checker_for
from trt_fuse.graph_passes import FUSIONS, expand, fuse
from trt_fuse.graph_passes.io.model_io import save_model
from trt_fuse.graph_passes.view import copy_of
from trt_fuse.plugins.harness.accuracy import disagreement
from trt_fuse.plugins.harness.numpy_run import specs_of
from trt_fuse.plugins.host import Format, Layer
from trt_fuse.plugins.ops import evaluate

FP8 = ml_dtypes.float8_e4m3fn
ADALN = """p = Mul(e, h) s = Add(x, p) n = LayerNormalization(s, ones) f = Add(e, one)
    m = Mul(n, f) a = Add(m, e)"""
SHAPES = "x:2x24x64,h:2x24x64,e:2x1x64"
ONNX = "{1}8 = QuantizeLinear({0}, {2}, origin) {1} = DequantizeLinear({1}8, {2}, origin)"
MODELOPT = """{1}8 = trt.TRT_FP8QuantizeLinear({0}, {2})
    {1} = trt.TRT_FP8DequantizeLinear({1}8, {2})"""


def block(rest, outputs="y", **constants):
    declared = ", ".join(f"float[?,?,?] {name}" for name in outputs)
    constants = {
        "ones": np.ones(64, np.float32),
        "step": np.float32(0.03),
        "other": np.float32(0.06),
        "steps": np.full(24, 0.03, np.float32),
        "origin": np.zeros((), FP8),
        "w": normal((64, 64), np.float32, scale=0.1),
    } | constants
    signature = f"(float[N,24,64] x, float[N,24,64] h, float[N,1,64] e) => ({declared})"
    opset = 17 if "trt." in rest else 19
    model = model_of(f"{signature} {{ {ADALN} {rest} }}", opset, ir_version=9, **constants)
    if "trt." in rest:
        model.proto.opset_import.append(onnx.helper.make_opsetid("trt", 1))
    return model


def pair(source="a", result="y", scale="step", ops=ONNX):
    return ops.format(source, result, scale)


@pytest.mark.parametrize("ops", [ONNX, MODELOPT], ids=["onnx", "modelopt"])
def test_the_quantizers_go_and_the_values_stay(ops):
    shape = "k = Shape(a) u = Expand(e, k)"
    model = block(f"{pair(ops=ops)} c = Cast<to=1>(a) {pair('c', 'z', ops=ops)} {shape}", "yzsu")
    outcome = Outcome(*fuse(model))
    dequantize = "DequantizeLinear" if ops is ONNX else "TRT_FP8DequantizeLinear"
    assert sorted(outcome.ops) == sorted(["AdaLN", dequantize, dequantize, "Shape", "Expand"])
    feed = feed_for(model)
    inputs = specs_of([feed[name] for name in outcome.plugin.input], Format.LINEAR)
    layer = Layer("AdaLN", plugin_attributes(outcome.plugin), inputs)
    assert [output.dtype for output in layer.outputs] == [FP8, np.float32]
    actual, expected = Evaluator(expand(outcome.fused))(feed), Evaluator(model)(feed)
    assert np.abs(expected["y"]).max() == np.float32(0.03) * 448  # some values saturate
    for name in "yzsu":
        assert np.isclose(actual[name], expected[name], 1e-5, 1e-5).mean() > 0.999


@pytest.mark.parametrize(
    "model",
    [
        block(pair(), "ya"),
        block(f"{pair()} z = MatMul(a, w)", "yz"),
        block(f"{pair()} {pair('a', 'z', 'other')}", "yz"),
        block(pair(scale="steps"), origin=np.zeros(24, FP8)),
        block(pair(), origin=np.int8(0)),
        block(pair().replace("= QuantizeLinear", "= QuantizeLinear<saturate=0>")),
    ],
    ids=["an output", "a float reader", "two scales", "per axis", "int8", "no saturation"],
)
def test_any_other_reader_gets_floats(model):
    outcome = Outcome(*fuse(model))
    assert outcome.attributes["fp8_scale"] == 0 and "QuantizeLinear" in outcome.ops


@pytest.fixture(scope="module")
def prepared():
    prepared = prepare(block("y = MatMul(a, w)"), FUSIONS, precision="fp8", opt_shapes=SHAPES)
    assert Outcome(prepared.fused, prepared.report).attributes["fp8_scale"] > 0
    return prepared


def test_the_graph_check_fails_a_plugin_with_another_scale(prepared):
    assert checker_for(prepared, no_progress).graph(prepared).status == "passed"
    fused = copy_of(prepared.fused)
    plugin = Outcome(fused, prepared.report).plugin
    next(a for a in plugin.attribute if a.name == "fp8_scale").f *= 1.01
    wrong = dataclasses.replace(prepared, fused=fused, expanded=expand(fused))
    assert checker_for(wrong, no_progress).graph(wrong).status == "failed"


@pytest.mark.parametrize(("factor", "is_right"), [(1 + 1e-6, True), (1.02, False)])
def test_the_site_check_allows_for_one_rounding_only(prepared, monkeypatch, factor, is_right):
    def run_plugin(op, attributes, inputs, _):
        (exact,) = evaluate(op, attributes, inputs)
        result = (exact * factor).astype(FP8)
        assert (disagreement(result, exact) is None) == is_right
        return [result]

    runner = PluginRunner(lambda *_: [Format.LINEAR], run_plugin)
    monkeypatch.setattr(checker, "gpu_plugin_runner", lambda: runner)
    monkeypatch.setattr(checker, "has_fp8", lambda _: True)
    check = checker_for(prepared, no_progress).sites(prepared)
    assert check.status == ("passed" if is_right else "failed")


def test_the_site_check_is_not_run_on_a_gpu_without_fp8(prepared, monkeypatch):
    gpu = SimpleNamespace(name="A100", compute_capability=(8, 0))
    monkeypatch.setattr(checker, "find_gpu", lambda: gpu)
    check = checker_for(prepared, no_progress).sites(prepared)
    assert (check.status, check.detail) == ("not run", "a site writes FP8, which A100 lacks")


@pytest.mark.gpu
def test_the_real_plugin_passes_the_site_check(prepared):
    if checker.find_gpu().compute_capability < (8, 9):
        pytest.skip("FP8 needs sm_89 or newer")
    assert checker_for(prepared, no_progress).sites(prepared).status == "passed"


@pytest.mark.rtx
@pytest.mark.parametrize("precision", ["fp8", None], ids=["ours", "modelopt"])
def test_the_definition_builds(tmp_path, precision):
    modelopt = f"{pair('a', 'b', ops=MODELOPT)} {pair('w', 'v', ops=MODELOPT)} y = MatMul(b, v)"
    save_model(block("y = MatMul(a, w)" if precision else modelopt), tmp_path / "model.onnx")
    options = {"backend": "rtx", "compute_capability": 89, "opt_shapes": SHAPES}
    built = trt_fuse.build(tmp_path / "model.onnx", precision=precision, **options)
    assert [site.fusion for site in built.report.fused] == ["adaln"]
    assert built.checks[0].status == "passed"
