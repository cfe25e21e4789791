"""What `precision` converts, what it keeps in FP32, and what the checks then say."""

import json
import subprocess
import sys
from collections import Counter

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest

import trt_fuse
from support.builder_models import contents, each_backend, layer_norm, parse, saved
from trt_fuse import CheckError, InputError
from trt_fuse.builder.checks import engine as engine_check
from trt_fuse.builder.common import backends
from trt_fuse.graph_passes.io.model_io import load_model
from trt_fuse.graph_passes.precision.formats import FORMATS
from trt_fuse.graph_passes.view import open_view
from trt_fuse.models import unet

FP32, FP16 = onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16
W = np.random.default_rng(0).standard_normal((8, 8), np.float32) / 3
each_precision = pytest.mark.parametrize("precision", FORMATS)


def f32(values):
    return np.array(values, np.float32)


def between_layers(body, inputs="", **weights):
    """`body` makes `b` of `a`."""
    graph = (
        f"(float[8,8] x {inputs}) => (float[8,8] y) {{ a = MatMul(x, w) {body} y = MatMul(b, w) }}"
    )
    return parse(graph, w=W, **weights)


def convert(model, folder, precision="fp16", **options):
    """Returns the result and each tensor's type, once ONNX and the checks accept the model."""
    source, output = saved(model, folder), folder / "out.onnx"
    result = trt_fuse.fuse(source, output, fusions="none", precision=precision, **options)
    onnx.checker.check_model(output, full_check=True)
    assert trt_fuse.check(source, precision=precision, **options).checks[0].status == "passed"
    graph = open_view(load_model(output))
    assert list(graph.proto.output) == list(model.graph.output)
    assert graph.proto.input[0] == model.graph.input[0]
    return result, {name: value.dtype for name, value in graph.values.items()}


@each_precision
def test_the_limits_are_the_types_own(precision):
    limits = ml_dtypes.finfo(FORMATS[precision].dtype)
    assert FORMATS[precision].largest == float(limits.max)
    assert FORMATS[precision].smallest_normal == float(limits.smallest_normal)


@each_precision
def test_a_unet_keeps_its_sites_which_then_are_all_in_16_bits(tmp_path, precision):
    model, output = saved(unet(), tmp_path), tmp_path / "out.onnx"
    before = Counter(site.fusion for site in trt_fuse.fuse(model, output).report.fused)
    size = output.stat().st_size
    result = trt_fuse.fuse(model, output, precision=precision)
    assert Counter(site.fusion for site in result.report.fused) == before != {}
    nodes = open_view(load_model(output)).nodes
    types = {n.output.dtype for n in nodes if n.domain or n.op in ("Conv", "MatMul", "Gemm")}
    assert types == {FORMATS[precision].onnx_type}
    assert {n.inputs[0].dtype for n in nodes if n.op in ("Sin", "Cos")} == {FP32}
    assert output.stat().st_size < 0.7 * size


MASK = "m = Cast<to=1>(mask) gap = Sub(one, m) fill = Mul(gap, low) s = Add(a, fill) b = Softmax(s)"
NORM = "q = Mul(a, a) v = ReduceMean<axes=[1]>(q) e = Add(v, eps) d = Sqrt(e) b = Div(a, d)"
KEPT = {
    "a large weight": (between_layers("s = Mul(a, k) b = Tanh(s)", k=f32([1e6] * 8)), "k s"),
    "a faint weight": (between_layers("s = Mul(a, k) b = Add(s, a)", k=f32([1e-9] * 8)), "k s"),
    "a large activation": (
        between_layers("r = Mul(a, k) s = Mul(r, k) t = Div(s, k) b = Div(t, k)", k=f32(900)),
        "s t",
    ),
    "a mask's fill": (
        between_layers(MASK, ", int64[1,8] mask", one=f32(1), low=np.finfo(np.float32).min),
        "low fill s b",
    ),
    "an additive mask": (between_layers("s = Add(a, mask) b = Softmax(s)", ", float[8] mask"), "s"),
    "a variance": (between_layers(NORM, eps=f32(1e-12)), "q v eps e d b"),
    "an angle": (
        between_layers("p = Mul(t, k) s = Sin(p) b = Add(a, s)", ", float[8] t", k=f32(0.37)),
        "k p s",
    ),
    "rotary angles": (
        between_layers("p = MatMul(t, k) s = Cos(p) b = Mul(a, s)", ", float[8,1] t", k=W[:1]),
        "k p s",
    ),
    "a sum": (between_layers("s = ReduceSum(a) b = Add(a, s)"), "s"),
    "scales": (between_layers('b = Resize(a, "", k)', k=f32([1, 1])), "k"),
}


@pytest.mark.parametrize(("model", "kept"), KEPT.values(), ids=KEPT)
def test_what_would_not_survive_stays_in_fp32_and_the_layers_do_not(tmp_path, model, kept):
    _, types = convert(model, tmp_path)
    assert {name: types[name] for name in kept.split()} == dict.fromkeys(kept.split(), FP32)
    assert (types["w"], types["a"], types["y_fp16"]) == (FP16,) * 3


def test_the_converted_file_runs_as_it_is_on_a_fully_masked_row(tmp_path):
    convert(KEPT["a mask's fill"][0], tmp_path)
    feed = {"x": W, "mask": np.zeros((1, 8), np.int64)}
    want, got = (
        onnxruntime.InferenceSession(tmp_path / name).run(None, feed)[0]
        for name in ("model.onnx", "out.onnx")
    )
    np.testing.assert_allclose(got, want, atol=2e-3, strict=True, equal_nan=False)


def test_bf16_has_the_range_for_all_but_a_masks_fill(tmp_path):
    assert convert(KEPT["a large activation"][0], tmp_path, "bf16")[0].conversion.kept == 0
    assert convert(KEPT["a mask's fill"][0], tmp_path, "bf16")[1]["s"] == FP32


def test_activations_are_measured_on_the_users_inputs(tmp_path):
    model = between_layers("b = Tanh(a)")
    assert convert(model, tmp_path)[0].conversion.out_of_range == ()
    np.savez(tmp_path / "loud.npz", x=W * 1e6)
    result, types = convert(model, tmp_path, inputs=tmp_path / "loud.npz")
    assert (result.conversion.out_of_range, types["a"]) == (("x", "a"), FP32)


def test_fuse_says_when_it_had_no_shapes_to_measure_at(tmp_path):
    model = saved(layer_norm(batch="n"), tmp_path)
    warning = trt_fuse.fuse(model, tmp_path / "a.onnx", precision="fp16").warnings[0]
    assert "not measured" in warning and "--opt-shapes" in warning
    assert not trt_fuse.fuse(
        model, tmp_path / "a.onnx", precision="fp16", opt_shapes="x:1x12x3x5"
    ).warnings


def test_outputs_bodies_and_functions_get_the_types_that_they_expect(tmp_path):
    model = parse(
        """(float[8,8] x, bool c, float[8,8] w) => (float[8,8] a, float[8,8] y, float[8,8] w) {
            a = custom.Layer(x, w)
            b = custom.Layer(a, v)
            y = If(c) <
                then_branch = yes () => (float[8,8] p) { p = Add(b, v) },
                else_branch = no () => (float[8,8] q) { q = Neg(b) }>
        }
        <domain: "custom", opset_import: ["" : 17]>
        Layer (i, j) => (k) { k = MatMul(i, j) }""",
        w=W,
        v=W.T,
    )
    result, types = convert(model, tmp_path)
    assert [types[name] for name in ("a_fp16", "b_fp16", "b", "v")] == [FP16, FP16, FP32, FP32]
    assert result.warnings == ("The bodies of If, Loop and Scan stay in FP32.",)


def test_external_weights_are_converted_and_the_others_come_along(tmp_path):
    table = np.arange(800, dtype=np.float32).reshape(100, 8)
    graph = """(float[1,8] x) => (float[100,1] y, float[100,8] z) {
        y = Gemm<transB=1>(w, x)
        z = Mul(k, x)
    }"""
    model = parse(graph, w=table, k=table * 1e9)
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, location="weights")
    before = contents(tmp_path)
    (tmp_path / "out").mkdir()
    trt_fuse.fuse(tmp_path / "model.onnx", tmp_path / "out/m.onnx", precision="fp16")
    w, k = map(onnx.numpy_helper.to_array, onnx.load(tmp_path / "out/m.onnx").graph.initializer)
    np.testing.assert_array_equal(w, table.astype(np.float16), strict=True)
    np.testing.assert_array_equal(k, table * 1e9, strict=True)
    assert before.items() <= contents(tmp_path).items()


def test_a_model_in_that_type_already_is_left_alone(tmp_path):
    result = trt_fuse.check(saved(layer_norm("float16"), tmp_path), precision="fp16")
    assert (result.conversion, "FP16 already" in result.warnings[0]) == (None, True)


def test_what_cannot_be_converted_is_refused(tmp_path):
    half, fused = saved(layer_norm("float16"), tmp_path, "half.onnx"), tmp_path / "fused.onnx"
    old = saved(parse("(float[8,8] x) => (float[8,8] y) { y = MatMul(x, x) }", 11), tmp_path)
    trt_fuse.fuse(half, fused)
    before = contents(tmp_path)
    for model, options, cause in [
        (half, {"precision": "bf16"}, "computes in FP16"),
        (fused, {"precision": "fp16"}, "fused already"),
        (old, {"precision": "bf16"}, "opset is 11"),
        (old, {"precision": "int8"}, "Pass fp16 or bf16"),
    ]:
        with pytest.raises(InputError, match=cause):
            trt_fuse.fuse(model, tmp_path / "out.onnx", **options)
    assert contents(tmp_path) == before


CANCELLING = between_layers("s = Add(a, k) d = Sub(s, k) b = Relu(d)", k=f32(4000))


@each_precision
def test_a_failure_names_the_first_tensor_that_diverges(tmp_path, precision):
    model = saved(CANCELLING, tmp_path)
    with pytest.raises(
        CheckError, match=r"output 'y'.*first tensor to diverge is 'd', from Sub 'd_node'"
    ):
        trt_fuse.check(model, precision=precision)
    assert trt_fuse.check(model, precision=precision, atol=100).checks[0].status == "passed"


def test_so_does_a_failed_engine_of_a_model_that_was_exported_in_fp16(tmp_path, monkeypatch):
    graph = "(float16[9] x) => (float16[9] y) { a = Mul(x, k) b = Mul(a, k) y = Div(b, k) }"
    model = saved(parse(graph, k=np.float16(1000)), tmp_path)
    (tmp_path / "plan").write_bytes(backends.RTX.plan_magic)
    monkeypatch.setattr(backends.Backend, "why_no_run", lambda backend: None)
    monkeypatch.setattr(engine_check, "run_in_child", lambda job: [{0: {"y": np.full(9, np.inf)}}])
    with pytest.raises(CheckError, match=r"engine check failed.*diverge is 'b'.* is -inf where"):
        trt_fuse.check(model, tmp_path / "plan")


@each_backend
def test_an_engine_is_checked_as_it_was_converted(tmp_path, backend):
    body = "r = Mul(a, k) s = Mul(r, k) t = Div(s, k) b = Div(t, k)"
    model = saved(between_layers(body, k=f32(900)), tmp_path)
    built = trt_fuse.build(model, backend=backend, precision="fp16")
    record = json.loads((tmp_path / "model.engine.json").read_text())
    assert (record["precision"]["precision"], record["precision"]["out_of_range"]) == (
        "fp16",
        ["s"],
    )
    assert [binding["dtype"] for binding in record["bindings"]] == ["float32"] * 2
    assert trt_fuse.check(model, built.engine).conversion == built.conversion

    np.savez(tmp_path / "loud.npz", x=W * 1000)
    assert trt_fuse.check(model, precision="fp16", inputs=tmp_path / "loud.npz").conversion
    with pytest.raises(CheckError, match="first tensor to diverge is 'r'"):
        trt_fuse.check(model, built.engine, inputs=tmp_path / "loud.npz")
    with pytest.raises(InputError, match="built with --precision fp16"):
        trt_fuse.check(model, built.engine, precision="bf16")


@pytest.mark.slow
@each_backend
def test_a_unet_builds_in_bf16_though_its_opset_has_no_bf16_convolution(tmp_path, backend):
    built = trt_fuse.build(
        saved(unet(), tmp_path), backend=backend, precision="bf16", fusions="all"
    )
    assert "Against FP32, in bfloat16; largest error 0.0" in built.checks[0].detail


FUSE_AND_PRINT_PEAK_KIB = """
import pathlib, re, sys, trt_fuse
assert not trt_fuse.fuse(sys.argv[1], sys.argv[2], precision="fp16").warnings
print(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])
"""


def peak_bytes_of_fuse(model, output):
    command = [sys.executable, "-c", FUSE_AND_PRINT_PEAK_KIB, model, output]
    return int(subprocess.check_output(command)) << 10


@pytest.mark.slow
def test_measuring_holds_few_activations_at_once(tmp_path):
    steps = " ".join(f"x{i + 1} = Tanh(x{i})" for i in range(60))
    graph = f"(float[1048576,8] x) => (float[1048576,8] x60) {{ x0 = MatMul(x, w) {steps} }}"
    model = saved(parse(graph, w=W), tmp_path)
    assert peak_bytes_of_fuse(model, tmp_path / "out.onnx") < 20 * (32 << 20)


@pytest.mark.slow
def test_a_model_over_2_gb_is_measured_and_converted(tmp_path):
    side, layers = 4096, 33
    steps = " ".join(f"x{i + 1} = MatMul(x{i}, w{i})" for i in range(layers))
    model = parse(f"(float[1,{side}] x0) => (float[1,{side}] x{layers}) {{ {steps} }}")
    shift = np.roll(np.eye(side, dtype=np.float32), 1, axis=1)
    try:
        with (tmp_path / "weights.data").open("wb") as data:
            for i in range(layers):
                weight = model.graph.initializer.add(name=f"w{i}", dims=shift.shape, data_type=FP32)
                weight.data_location = onnx.TensorProto.EXTERNAL
                weight.external_data.add(key="location", value="weights.data")
                weight.external_data.add(key="offset", value=str(data.tell()))
                data.write(shift)
            size = data.tell()
        assert peak_bytes_of_fuse(saved(model, tmp_path), tmp_path / "out.onnx") < 1.3 * size
        assert (tmp_path / "out.onnx.data").stat().st_size * 2 == size > 2**31
        x = np.arange(side, dtype=np.float32)[None] % 1000
        (y,) = onnxruntime.InferenceSession(tmp_path / "out.onnx").run(None, {"x0": x})
        np.testing.assert_array_equal(y, np.roll(x, layers), strict=True)
    finally:
        for data in tmp_path.glob("*.data"):  # pytest keeps its last three temporary folders
            data.unlink()
