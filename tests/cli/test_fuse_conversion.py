"""`fuse --precision` checks its conversion, and later commands remember what it found."""

import numpy as np
import onnx
import pytest

from support.builder_models import parse, saved


def model_in(folder, offset, batch="8"):
    """Adds `offset` and takes it away again, which loses the signal in FP16 if it is large."""
    rng = np.random.default_rng(0)
    text = f"""(float[{batch},16] x, float[{batch},16] r) => (float[{batch},16] y) {{
        p = MatMul(x, w) s = Add(p, r) up = Add(s, k) down = Sub(up, k)
        y = LayerNormalization(down, gamma)
    }}"""
    w = rng.normal(0, 0.25, (16, 16)).astype(np.float32)
    return saved(parse(text, w=w, k=np.float32(offset), gamma=np.ones(16, np.float32)), folder)


def fuse(cli, model, *words):
    ended = cli("fuse", model, "-o", "half.onnx", "--precision", "fp16", *words)
    assert ended.status == 0
    return ended.err


def test_a_sound_conversion_leaves_no_trace(cli, tmp_path):
    assert fuse(cli, model_in(tmp_path, 1)) == ""
    assert not onnx.load("half.onnx").metadata_props
    assert cli("check", "half.onnx").status == 0


@pytest.mark.parametrize(("batch", "shapes"), [("8", []), ("N", ["--opt-shapes", "x:8x16"])])
def test_a_failed_conversion_is_written_with_a_warning_and_never_passes(
    cli, tmp_path, batch, shapes
):
    warning = fuse(cli, model_in(tmp_path, 16000, batch), *shapes)
    assert "warning: The converted model failed its check against FP32" in warning
    assert cli("expand", "half.onnx", "-o", "plain.onnx").status == 0
    for name in ("half.onnx", "plain.onnx"):
        ended = cli("check", name, *shapes)
        assert (ended.status, "differs from FP32" in ended.err) == (1, True)


@pytest.mark.rtx
def test_a_failed_conversion_builds_only_without_checks(cli, tmp_path):
    fuse(cli, model_in(tmp_path, 16000))
    assert cli("build", "half.onnx").status == 1
    ended = cli("build", "half.onnx", "--no-check")
    assert (ended.status, "differs from FP32" in ended.err) == (0, True)


def test_the_tolerance_is_the_users_to_choose(cli, tmp_path):
    assert "failed" in fuse(cli, model_in(tmp_path, 1), "--rtol", "0", "--atol", "1e-9")


@pytest.mark.parametrize(("batch", "words"), [("N", []), ("8", ["--no-check"])])
def test_a_conversion_that_was_not_checked_says_so_then_and_later(cli, tmp_path, batch, words):
    assert "not compared with FP32" in fuse(cli, model_in(tmp_path, 1, batch), *words)
    ended = cli("check", "half.onnx", "--opt-shapes", "x:8x16")
    assert (ended.status, "without comparing it with FP32" in ended.err) == (0, True)
