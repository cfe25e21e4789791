"""`--precision fp8`: the graph that it writes, the layers that it leaves, and its check."""

import dataclasses
import json

import ml_dtypes
import numpy as np
import onnx
import pytest

import trt_fuse
from support.graphs import feed_for, model_of, ops_of
from support.prepared import prepare
from trt_fuse.builder.checks.reference import Evaluator
from trt_fuse.builder.common import backends
from trt_fuse.builder.common.child import no_progress
from trt_fuse.builder.options import BuildOptions
from trt_fuse.builder.runtime.inspection import inspect_file
from trt_fuse.builder.steps import checker_for
from trt_fuse.builder.trt.config import require_supported
from trt_fuse.cli.summary import show_conversion
from trt_fuse.graph_passes.io.model_io import load_model, read_tensor, save_model
from trt_fuse.graph_passes.precision.fp8.calibration import note_peaks
from trt_fuse.graph_passes.view import copy_of, open_view
from trt_fuse.plugins.harness.accuracy import relative_error

TYPES = {"float": np.float32, "float16": np.float16, "bfloat16": ml_dtypes.bfloat16}
FP8 = onnx.TensorProto.FLOAT8E4M3FN
MLP = "[up] h = MatMul(x, w) r = Relu(h) [down] g = Gemm<transB=1>(r, v, b) y = Add(x, g)"


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(0, 0.1, shape).astype(np.float32)


def mlp(body=MLP, dtype="float", opset=17, rows=48, outputs="", **weights):
    channels = np.logspace(-1, 0, 96, dtype=np.float32)  # so that a wrong axis shows
    stored = {"w": normal(64, 96) * channels, "v": normal(64, 96, seed=1), "b": normal(64)}
    stored = {name: w.astype(TYPES[dtype]) for name, w in (stored | weights).items()}
    signature = f"({dtype}[{rows},64] x) => ({outputs or f'{dtype}[?,?] y'})"
    return model_of(f"{signature} {{ {body} }}", opset, **stored)


def saved(model, folder, **feed):
    save_model(model, folder / "model.onnx")
    np.savez(folder / "inputs.npz", **feed_for(model, **feed))
    return folder / "model.onnx", folder / "inputs.npz"


def quantized(model, folder, **feed):
    path, inputs = saved(model, folder, **feed)
    result = trt_fuse.fuse(path, folder / "fp8.onnx", precision="fp8", inputs=inputs)
    return result, load_model(folder / "fp8.onnx")


def in_fp8(result):
    return [layer.node for layer in result.conversion.layers if layer.scale]


def graph_check(prepared):
    return checker_for(prepared, no_progress).graph(prepared)


@pytest.mark.parametrize(("dtype", "opset"), [("float", 13), ("float16", 17), ("bfloat16", 21)])
def test_each_product_reads_a_q_dq_pair_and_a_weight_in_fp8(tmp_path, dtype, opset):
    model = mlp(dtype=dtype, opset=opset)
    result, fp8 = quantized(model, tmp_path)
    assert (in_fp8(result), result.warnings) == (["up", "down"], ())
    assert result.conversion.base == ("bf16" if dtype == "bfloat16" else "fp16")
    onnx.checker.check_model(fp8.proto, full_check=True)
    products = [node for node in open_view(fp8).nodes if node.op in ("MatMul", "Gemm")]
    for node, axis, channels in zip(products, (1, 0), (96, 64), strict=True):
        x, weight = (value.made_by("DequantizeLinear") for value in node.inputs[:2])
        source, scale = x.inputs[0].made_by("QuantizeLinear").inputs[:2]
        assert (scale.shape, scale.dtype, x.inputs[0].dtype) == ((), source.dtype, FP8)
        assert (weight.inputs[0].dtype, weight.inputs[0].producer) == (FP8, None)
        assert (weight.attrs["axis"], weight.inputs[1].shape) == (axis, (channels,))
    assert not {"w", "v"} & {tensor.name for tensor in fp8.proto.graph.initializer}
    feed = feed_for(model)
    assert 0.002 < relative_error(Evaluator(fp8)(feed)["y"], Evaluator(model)(feed)["y"]) < 0.04


def test_shared_and_transposed_operands_are_quantized_once_each(tmp_path):
    body = """t = Transpose(w) a = MatMul(x, t) c = MatMul(x, w) r = Relu(c) d = MatMul(r, w)
        y = Sum(a, c, d)"""
    result, fp8 = quantized(mlp(body, "float16", w=normal(64, 64)), tmp_path)
    assert (len(in_fp8(result)), result.warnings) == (3, ())
    assert (ops_of(fp8).count("QuantizeLinear"), "Transpose" in ops_of(fp8)) == (2, False)
    assert [tensor.data_type for tensor in fp8.proto.graph.initializer].count(FP8) == 2


@pytest.mark.parametrize("dtype", ["float", "float16"])
def test_external_weights_stay_external_and_shrink(tmp_path, dtype):
    model = mlp(dtype=dtype, w=normal(64, 1024), v=normal(64, 1024), b=normal(48, 64))
    onnx.save(model.proto, tmp_path / "m.onnx", save_as_external_data=True, location="m.data")
    result = trt_fuse.fuse(tmp_path / "m.onnx", tmp_path / "fp8.onnx", precision="fp8")
    assert ["calibrated on generated inputs" in warning for warning in result.warnings] == [True]
    assert 2 * 2**16 < (tmp_path / "fp8.onnx.data").stat().st_size < 2.4 * 2**16


def test_the_scale_covers_the_loudest_set_of_inputs(tmp_path):
    path, _ = saved(mlp(rows=2), tmp_path)
    sets = [{"x": (normal(2, 64) * size).tolist()} for size in (1, 1000, 10)]
    (tmp_path / "sets.json").write_text(json.dumps(sets))
    result = trt_fuse.fuse(path, tmp_path / "o", precision="fp8", inputs=tmp_path / "sets.json")
    assert 2 <= result.conversion.layers[0].scale * 448 / np.abs(sets[1]["x"]).max() < 4


def test_a_layer_whose_large_terms_cancel_stays_in_16_bits(tmp_path, capsys):
    x, w = normal(48, 64, seed=2), normal(64, 96)
    x[:, :2], w[1] = x[:, 2:4] + 8, -w[0]
    result, fp8 = quantized(mlp(w=w), tmp_path, x=x)
    assert (in_fp8(result), result.warnings) == (["down"], ())
    assert result.conversion.layers[0].error > 0.1
    kept = next(tensor for tensor in fp8.proto.graph.initializer if tensor.name == "w")
    assert kept.data_type == onnx.TensorProto.FLOAT16
    show_conversion(result.conversion)
    assert "1 of 2 large products\nKept in FP16: up, whose error" in capsys.readouterr().out


@pytest.mark.parametrize(("size", "expected"), [(0.02, ["query", "down"]), (1, ["down"])])
def test_a_query_stays_in_16_bits_if_attention_would_amplify_its_error(tmp_path, size, expected):
    body = """[query] q = MatMul(x, w) k = Transpose(x) s = MatMul(q, k) p = Softmax(s)
        a = MatMul(p, x) [down] y = MatMul(a, v)"""
    model = mlp(body, "float16", w=normal(64, 64) * size, v=normal(64, 64, seed=1))
    result, _ = quantized(model, tmp_path)
    assert (in_fp8(result), result.warnings) == (expected, ())
    assert 0.03 < result.conversion.layers[0].error < 0.045


def test_random_lora_factors_do_not_dilute_a_layers_error(tmp_path):
    """The branch outweighs this faint layer, which the engine runs alone with no LoRA."""
    body = "[faint] h = MatMul(x, w) s = Mul(h, gain) y = Softmax(s)"
    model = mlp(body, "float16", w=normal(64, 96) / 100, gain=np.array(1000))
    path, inputs = saved(model, tmp_path)
    result = trt_fuse.fuse(path, tmp_path / "o", precision="fp8", inputs=inputs, lora_rank=4)
    assert in_fp8(result) == []


def test_easy_sets_of_inputs_do_not_dilute_a_hard_one(tmp_path):
    x, w = normal(48, 64, seed=2), normal(64, 96)
    hard = x.copy()
    hard[:, :2], w[1] = x[:, 2:4] + 4, -w[0]
    path, _ = saved(mlp(w=w), tmp_path)
    (tmp_path / "sets.json").write_text(json.dumps([{"x": s.tolist()} for s in [*[x] * 30, hard]]))
    result = trt_fuse.fuse(path, tmp_path / "o", precision="fp8", inputs=tmp_path / "sets.json")
    assert (in_fp8(result), result.warnings) == (["down"], ())


def test_peaks_that_were_noted_in_the_model_widen_the_scale(tmp_path):
    model = mlp()
    note_peaks(model.proto, {"v": 400.0})
    result, _ = quantized(model, tmp_path)
    assert [layer.scale for layer in result.conversion.layers] == [2**-4, 2]


def test_a_lora_branch_reads_the_input_in_16_bits(tmp_path):
    path, inputs = saved(mlp(), tmp_path)
    result = trt_fuse.fuse(path, tmp_path / "o", precision="fp8", inputs=inputs, lora_rank=32)
    assert (in_fp8(result), result.warnings) == (["up", "down"], ())
    products = [n for n in open_view(load_model(tmp_path / "o")).nodes if n.op == "MatMul"]
    assert len(products) == 5
    assert [n.name for n in products if n.inputs[0].made_by("DequantizeLinear")] == ["up"]


@pytest.mark.parametrize("dtype", ["float", "bfloat16"])
def test_a_layer_whose_scores_are_ranked_is_left_alone(tmp_path, dtype):
    body = "[up] h = MatMul(x, w) [head] s = Gemm<transB=1>(h, v) y = ArgMax<axis=1>(s)"
    result, _ = quantized(mlp(body, dtype, outputs="int64[?,?] y"), tmp_path)
    assert [layer.node for layer in result.conversion.layers] == ["up"]


@pytest.mark.parametrize(
    ("columns", "feed", "reason"),
    [
        (40, {}, "multiples of 16"),
        (16, {}, "at least 32"),
        (64, {"x": np.zeros((48, 64))}, "only zeros"),
    ],
)
def test_a_model_with_nothing_to_quantize_says_so(tmp_path, columns, feed, reason):
    result, model = quantized(mlp("y = MatMul(x, w)", w=normal(64, columns)), tmp_path, **feed)
    assert "stays in FP16" in result.warnings[0] and reason in result.warnings[0]
    assert "QuantizeLinear" not in ops_of(model)


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e6])
def test_an_input_that_rules_out_16_bits_is_named(tmp_path, value):
    result, _ = quantized(mlp("y = MatMul(x, w)"), tmp_path, x=np.full((48, 64), value))
    assert result.conversion is None and "with 'x' out of its range or NaN" in result.warnings[0]


def test_a_quantized_model_is_not_quantized_again(tmp_path):
    _, once = quantized(mlp(), tmp_path)
    assert inspect_file(tmp_path / "fp8.onnx").precision == "fp8"
    result, twice = quantized(once, tmp_path)
    assert "no unquantized" in result.warnings[0]
    assert (result.conversion, ops_of(twice)) == (None, ops_of(once))


def test_a_dynamic_model_needs_shapes_to_calibrate_on(tmp_path):
    path, _ = saved(mlp(rows="n"), tmp_path)
    with pytest.raises(trt_fuse.InputError, match=r"Cannot calibrate.*--inputs"):
        trt_fuse.fuse(path, tmp_path / "fp8.onnx", precision="fp8")
    assert not (tmp_path / "fp8.onnx").exists()


def spoiled(prepared, name, change):
    model = copy_of(prepared.original)
    tensors = {tensor.name: tensor for tensor in model.proto.graph.initializer}
    tensors |= {n.name: n.attribute[0].t for n in model.proto.graph.node if n.op_type == "Constant"}
    values = read_tensor(tensors[name], model.folder)
    changed = np.asarray(change(values)).astype(values.dtype)
    tensors[name].CopyFrom(onnx.numpy_helper.from_array(changed, tensors[name].name))
    return dataclasses.replace(prepared, original=model, fused=model, expanded=model)


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("w_scale", lambda scales: scales * 1.15, "the weight of 'up' is off by 15%"),
        ("v_fp8", lambda levels: levels[::-1], "the weight of 'down'"),
        ("up/Constant", lambda scale: scale / 16, "the input of 'up'"),
        ("down/Constant", lambda scale: scale * 2**13, "the input of 'down'"),
        ("b", lambda bias: bias + 0.35, "has an RMS error of 0.3"),
    ],
)
def test_the_check_fails_a_broken_model(name, change, words):
    prepared = prepare(mlp(), (), precision="fp8")
    assert "of an allowed 0.2" in graph_check(prepared).detail
    check = graph_check(spoiled(prepared, name, change))
    assert check.status == "failed" and words in check.detail


@pytest.mark.parametrize(
    ("options", "gpu", "words"),
    [
        ({"compute_capability": "86,89"}, None, "--compute-capability has 86"),
        ({"hardware_compatible": True}, None, "includes Ampere"),
        ({}, (8, 6), "Card has 8.6"),
    ],
)
def test_a_target_without_fp8_is_refused(monkeypatch, options, gpu, words):
    card = type("Gpu", (), {"name": "Card", "compute_capability": gpu})
    monkeypatch.setattr(backends, "find_gpu", lambda: card if gpu else "there is no GPU")
    with pytest.raises(trt_fuse.InputError, match=words):
        require_supported(backends.RTX, BuildOptions(precision="fp8", **options))
    require_supported(backends.RTX, BuildOptions(precision="fp8", compute_capability=89))


@pytest.mark.rtx
@pytest.mark.parametrize("dtype", ["float", pytest.param("bfloat16", marks=pytest.mark.slow)])
def test_an_engine_is_built_and_checked_again_with_its_own_scales(tmp_path, dtype):
    path, inputs = saved(mlp(dtype=dtype), tmp_path)
    options = {"backend": "rtx", "compute_capability": 89, "inputs": inputs}
    built = trt_fuse.build(path, precision="fp8", **options)
    record = json.loads((tmp_path / "model.engine.json").read_text())["precision"]
    assert [layer["node"] for layer in record["layers"] if layer["scale"]] == ["up", "down"]
    assert trt_fuse.check(path, built.engine).conversion == built.conversion
    np.savez(inputs, x=normal(48, 64) * 500)
    with pytest.raises(trt_fuse.CheckError, match="its scale is for up to"):
        trt_fuse.check(path, built.engine, inputs=inputs)
