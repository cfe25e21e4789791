"""`--lora-rank` in `fuse`, `check` and `build`, and running such an engine."""

import json
from unittest.mock import MagicMock

import ml_dtypes
import numpy as np
import pytest

import trt_fuse
from support.builder_models import each_backend, parse, saved
from support.graphs import run
from trt_fuse import CheckError, InputError
from trt_fuse.builder.runtime import engine as engine_module
from trt_fuse.builder.runtime.run_files import run_engine
from trt_fuse.graph_passes.io.model_io import load_model
from trt_fuse.graph_passes.lora import branches

WIDTH = 16
RANDOM = np.random.default_rng(0)
UP, DOWN, A, B, ROWS = (
    RANDOM.normal(0, 0.25, shape).astype(np.float32)
    for shape in ((WIDTH, 32), (32, WIDTH), (3, WIDTH), (32, 3), (2, WIDTH))
)


def block(folder, up=UP, name="model.onnx"):
    """Two linear layers, and a site of add_layernorm."""
    model = parse(
        f"""(float[n,{WIDTH}] x) => (float[n,{WIDTH}] y) {{
            wide = MatMul(x, up)  active = Relu(wide)  out = MatMul(active, down)
            sum = Add(x, out)  y = LayerNormalization(sum, gamma, beta)
        }}""",
        up=up,
        down=DOWN,
        gamma=np.ones(WIDTH, np.float32),
        beta=np.zeros(WIDTH, np.float32),
    )
    del model.opset_import[1]
    return saved(model, folder, name)


def merged_result(folder):
    return run(load_model(block(folder, UP + (B @ A).T, "merged.onnx")), {"x": ROWS})[0]


@pytest.mark.parametrize("precision", [None, "fp16", "bf16", "fp8"])
def test_the_graph_check_covers_the_branches(tmp_path, precision):
    np.savez(tmp_path / "in.npz", x=ROWS)
    options = {"inputs": tmp_path / "in.npz", "precision": precision}
    result = trt_fuse.check(block(tmp_path), lora_rank=4, **options)
    assert [site.fusion for site in result.report.fused] == ["add_layernorm"]
    assert result.checks[0].status == "passed"
    assert "In 2 LoRA layers, zero factors give the original" in result.checks[0].detail


def shifted_rows(real):
    return lambda writer, pack, rows: real(
        writer, pack, slice(rows.start + 1, rows.stop + 1) if rows.start == 0 else rows
    )


def rows_plus_one(real):
    return lambda writer, pack, rows: writer.op(
        "Add", real(writer, pack, rows), writer.constant(1, pack.dtype)
    )


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (shifted_rows, "against merged LoRA weights, layer 'up'"),
        (rows_plus_one, "with zero LoRA factors, layer 'up'"),
    ],
)
def test_a_wrong_branch_fails_the_graph_check(tmp_path, monkeypatch, damage, message):
    monkeypatch.setattr(branches, "_rows", damage(branches._rows))
    with pytest.raises(CheckError, match=message):
        trt_fuse.check(block(tmp_path), lora_rank=4, opt_shapes="x:2x16")


def test_a_wrong_branch_fails_beside_large_weights_in_bf16(tmp_path, monkeypatch):
    weights = {"up": (UP * 16).astype(ml_dtypes.bfloat16)}
    text = "(bfloat16[2,16] x) => (bfloat16[2,32] y) { y = Gemm<alpha=0.3>(x, up) }"
    path = saved(parse(text, **weights), tmp_path)
    assert trt_fuse.check(path, lora_rank=4).checks[0].status == "passed"
    monkeypatch.setattr(branches, "_rows", shifted_rows(branches._rows))
    with pytest.raises(CheckError, match="against merged LoRA weights"):
        trt_fuse.check(path, lora_rank=4)


def test_random_factors_hide_no_loss_of_the_base_model(tmp_path):
    """Without a LoRA, h is too faint for FP16."""
    text = "(float[2,16] x) => (float[2,16] y) { h = MatMul(x, up) y = MatMul(h, down) }"
    path = saved(parse(text, up=UP * 1e-5, down=DOWN * 1e4), tmp_path)
    np.savez(tmp_path / "in.npz", x=ROWS * 1e-2)
    with pytest.raises(CheckError, match="with no LoRA"):
        trt_fuse.check(path, lora_rank=4, precision="fp16", inputs=tmp_path / "in.npz")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lora_rank": 0}, "--lora-rank is 0"),
        ({"lora_layers": "up"}, "--lora-layers needs --lora-rank"),
        ({"lora_rank": 4, "lora_layers": ","}, "--lora-layers names no layer"),
        (
            {"lora_rank": 4, "lora_layers": "re:up{1,2},gate"},
            "'gate', which matches no linear layer",
        ),
    ],
)
def test_bad_options_write_nothing(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        trt_fuse.fuse(block(tmp_path), tmp_path / "fused.onnx", **options)
    assert not (tmp_path / "fused.onnx").exists()


@pytest.mark.rtx
def test_the_record_has_the_layout_and_each_profile_takes_every_rank(tmp_path, monkeypatch):
    model, engine = block(tmp_path), tmp_path / "model.engine"
    options = {"backend": "rtx", "profiles": ["x:1x16", "min=x:2x16 opt=x:4x16 max=x:8x16"]}
    trt_fuse.build(model, lora_rank=12, lora_layers="up", **options)
    record = json.loads((tmp_path / "model.engine.json").read_text())
    assert record["lora"] == {
        "max_rank": 12,
        "inputs": [{"name": "lora_factors_0", "dtype": "float32", "rows": 48}],
        "layers": [
            {"name": "up", "in_features": 16, "out_features": 32}
            | {"input": "lora_factors_0", "offset": 0}
        ],
    }
    for profile in record["profiles"]:
        assert [profile[end]["lora_factors_0"] for end in ("min", "max")] == [[48, 1], [48, 12]]
    assert trt_fuse.build(model, lora_rank=12, lora_layers=["up"], **options).cache == "hit"
    assert "In 1 LoRA layer," in trt_fuse.check(model, engine).checks[0].detail
    with pytest.raises(InputError, match="built with another --lora-rank"):
        trt_fuse.check(model, engine, lora_rank=8)

    # The engine's packing, on the model that it was built from.
    session = MagicMock()
    monkeypatch.setattr(engine_module, "Session", lambda *_: session)
    monkeypatch.setattr(engine_module, "Context", MagicMock())
    monkeypatch.setattr(engine_module, "TensorRtPlan", MagicMock())
    trt_fuse.fuse(model, tmp_path / "plain.onnx", fusions="none", lora_rank=12, lora_layers="up")
    plain = load_model(tmp_path / "plain.onnx")
    with trt_fuse.Engine(engine) as loaded:
        (actual,) = run(plain, {"x": ROWS} | loaded.lora_inputs({"up": (A, B)}))
    np.testing.assert_allclose(actual, merged_result(tmp_path), atol=1e-5)

    np.savez(tmp_path / "in.npz", x=ROWS)
    run_engine(engine, tmp_path / "in.npz", None, lambda _: None)
    (feed, *_), _ = session.run.call_args
    np.testing.assert_array_equal(run(plain, feed), run(load_model(model), {"x": ROWS}))


@pytest.mark.rtx
def test_a_model_that_fuse_wrote_keeps_its_branches(tmp_path):
    fused = tmp_path / "fused.onnx"
    trt_fuse.fuse(block(tmp_path), fused, lora_rank=8, precision="fp16", opt_shapes="x:2x16")
    result = trt_fuse.build(fused, backend="rtx", opt_shapes="x:2x16")
    assert result.checks[0].status == "passed"
    record = json.loads((tmp_path / "fused.engine.json").read_text())
    assert [layer["name"] for layer in record["lora"]["layers"]] == ["up", "down"]
    assert trt_fuse.check(fused, result.engine).checks[0].status == "passed"


@pytest.mark.rtx
@pytest.mark.slow
def test_build_all_takes_a_model_that_has_branches(tmp_path):
    trt_fuse.fuse(block(tmp_path), fused := tmp_path / "fused.onnx", lora_rank=8)
    (result,) = trt_fuse.build_all([fused], backend="rtx", opt_shapes="x:2x16")
    assert result.checks[0].status == "passed"


@pytest.mark.gpu
@each_backend
def test_an_engine_applies_a_lora_and_forgets_it(tmp_path, backend):
    model = block(tmp_path)
    result = trt_fuse.build(model, backend=backend, lora_rank=12, opt_shapes="x:2x16")
    if (check := result.checks[2]).status == "not run":
        pytest.skip(check.detail)
    (base,) = run(load_model(model), {"x": ROWS})
    with trt_fuse.Engine(result.engine) as engine:
        for loras, expected in (([{"up": (A, B)}], merged_result(tmp_path)), ([], base)):
            actual = engine.run({"x": ROWS} | engine.lora_inputs(*loras))["y"]
            np.testing.assert_allclose(actual, expected, atol=1e-2)
