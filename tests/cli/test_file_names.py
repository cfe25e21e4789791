"""Folders and files whose names are not UTF-8, as a Latin-1 system leaves them."""

import json
import os
import shutil
import tempfile

import numpy as np
import onnx
import pytest

from support.builder_models import layer_norm, saved
from support.user_kernels import EXAMPLE, norm_model

LATIN_1 = os.fsdecode(b"caf\xe9")


@pytest.fixture
def odd(tmp_path):
    (tmp_path / LATIN_1).mkdir()
    return tmp_path / LATIN_1


def with_external_data(folder, name="model.onnx"):
    """Written elsewhere and moved, since onnx can't write under such a name."""
    with tempfile.TemporaryDirectory(dir=folder.parent) as plain:
        path = os.path.join(plain, "model.onnx")  # noqa: PTH118
        onnx.save(layer_norm(channels=512), path, save_as_external_data=True, location="weights")
        os.rename(path, folder / name)  # noqa: PTH104
        os.rename(os.path.join(plain, "weights"), folder / "weights")  # noqa: PTH104, PTH118
    return folder / name


@pytest.mark.rtx
@pytest.mark.parametrize("external", [False, True])
def test_a_build_with_every_path_in_such_a_folder(cli, odd, monkeypatch, external):
    name = f"{LATIN_1}.onnx"
    model = (
        with_external_data(odd, name) if external else saved(layer_norm(channels=512), odd, name)
    )
    np.savez(odd / "in.npz", x=np.random.default_rng(0).normal(size=(2, 512, 3, 5)))
    monkeypatch.setenv("XDG_CACHE_HOME", str(odd))
    monkeypatch.setenv("TMPDIR", str(odd))
    monkeypatch.setattr(tempfile, "tempdir", None)
    engine = model.with_suffix(".engine")
    words = ["build", model, "-o", engine, "--inputs", odd / "in.npz", "--precision", "fp16"]
    words += ["--timing-cache", odd / "timings", "--backend", "rtx"]
    for origin in ("miss", "hit"):
        done = cli(*words)
        assert done.status == 0, done.err
        assert "Graph check   passed" in done.out
        assert json.loads(engine.with_suffix(".engine.json").read_text())["cache"] == origin
    assert cli("check", model, engine).status == 0
    assert cli("cache", "list").status == 0


def test_a_model_with_external_data_is_fused_and_expanded_there(cli, odd):
    model = with_external_data(odd)
    assert cli("fuse", model, "-o", odd / "fused.onnx", "--report", odd / "r.json").status == 0
    assert cli("expand", odd / "fused.onnx", "-o", odd / "plain.onnx").status == 0
    assert (odd / "plain.onnx.data").exists()


def test_a_kernel_file_there_is_compiled(cli, odd):
    kernels = shutil.copytree(EXAMPLE, odd / "mine") / "kernels.py"
    model = saved(norm_model(x="float16[4,5,8]").proto, odd)
    done = cli("fuse", model, "-o", odd / "fused.onnx", "--kernels", kernels)
    assert done.status == 0 and "1 rms_norm" in done.out


def test_external_data_cannot_take_such_a_name(cli, odd):
    done = cli("fuse", with_external_data(odd), "-o", odd / f"{LATIN_1}.onnx")
    assert done.status == 2 and "that name is not UTF-8" in done.err


@pytest.mark.rtx
def test_several_models_go_into_a_triton_repository_there(cli, odd):
    models = [saved(layer_norm(), odd, "a.onnx"), with_external_data(odd, "b.onnx")]
    done = cli("build", *models, "-o", odd / "out", "--triton-repo", odd / "t", "--backend", "rtx")
    assert done.status == 0, done.err
    assert (odd / "t/b/1/model.plan").exists()
