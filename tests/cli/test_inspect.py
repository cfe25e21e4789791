"""`trt-fuse inspect`, on engines and on models."""

import json
import os
import re
from pathlib import Path

import numpy as np
import onnx
import pytest
import typer.main

from support.builder_models import layer_norm, parse, saved
from support.released import RELEASE, released_engine
from trt_fuse.builder.common import backends
from trt_fuse.builder.runtime.inspection import engine as inspection
from trt_fuse.cli.commands import app
from trt_fuse.plugins.gpu import Gpu

NO_GPU = "no GPU was found"


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch):
    monkeypatch.setattr(backends, "find_gpu", lambda: NO_GPU)


@pytest.fixture
def inspect(cli):
    """Returns the JSON, and the text with single spaces."""

    def run(path):
        as_json, as_text = cli("inspect", path, "--json"), cli("inspect", path)
        assert (as_json.status, as_text.status) == (0, 0), as_json.err
        return json.loads(as_json.out), re.sub(" +", " ", as_text.out)

    return run


def test_an_engine_of_the_last_release_is_described_in_full(inspect):
    found, text = inspect(RELEASE / "small.plan")
    assert (found["format_version"], found["kind"], found["backend"]) == (1, "engine", "rtx")
    assert found["inputs"][1] == {"name": "skip", "dtype": "float32", "shape": [None, 8]}
    assert [profile["max"]["x"] for profile in found["profiles"]] == [[4, 8]]
    assert (found["precision"], found["fusions"]) == ("fp16", {"add_layernorm": 1})
    assert [check["status"] for check in found["checks"].values()] == ["passed", *["not run"] * 2]
    assert (found["runs_here"], found["runs_here_reason"]) == (False, NO_GPU)
    for line in ("Built by TensorRT-RTX 1.7.1.116", "Output y: float32 [?,8]", "Precision FP16"):
        assert f"\n{line}\n" in text
    assert text.endswith(f"Runs here no: {NO_GPU}\n")


@pytest.mark.rtx
def test_a_new_engine_shows_its_profiles_and_options(cli, inspect, tmp_path):
    model = saved(parse("(float[n,8] x) => (float[n,8] y) { y = Relu(x) }"), tmp_path)
    profiles = ("--profile", "opt=x:2x8", "--profile", "opt=x:64x8")
    flags = "--workspace 1000000000B --weight-streaming --compute-capability 86,89"
    built = cli("build", model, "-o", "a.engine", "--backend", "rtx", *profiles, *flags.split())
    assert built.status == 0, built.err
    found, text = inspect("a.engine")
    assert [profile["opt"] for profile in found["profiles"]] == [{"x": [2, 8]}, {"x": [64, 8]}]
    assert found["options"]["compute_capability"] == [86, 89]
    assert f"\nOptions {flags}\n" in text
    assert "\nProfile 1 opt x:64x8\n" in text


def test_an_engine_without_its_record_shows_what_its_header_holds(inspect, tmp_path):
    engine = released_engine(tmp_path).rename(tmp_path / "renamed")
    found, text = inspect(engine)
    assert (found["has_record"], found["tensorrt_version"]) == (False, "1.7.1.116")
    assert found["inputs"] is found["checks"] is found["fusions"] is None
    assert "renamed.json, nothing here tells its inputs" in text


@pytest.mark.parametrize(
    ("gpu", "version", "options", "runs", "reason"),
    [
        ((8, 9), "1.7.1.116", {}, True, "suit it"),
        ((9, 0), "1.7.1.116", {}, False, "won't load a plan on G"),
        ((8, 9), "1.8.0.1", {}, False, "this is 1.8.0.1"),
        ((8, 9), "1.7.1.116", {"compute_capability": [120]}, False, "built for sm_120"),
    ],
)
def test_the_gpu_and_the_version_decide_whether_it_runs(
    inspect, tmp_path, monkeypatch, gpu, version, options, runs, reason
):
    monkeypatch.setattr(backends, "find_gpu", lambda: Gpu("G", gpu))
    monkeypatch.setattr(backends.Backend, "is_installed", lambda backend: True)
    monkeypatch.setattr(inspection, "current_gpu", backends.find_gpu)
    monkeypatch.setattr(inspection, "run_in_child", lambda job: version)
    found, _ = inspect(released_engine(tmp_path, options=options))
    assert found["runs_here"] is runs
    assert reason in found["runs_here_reason"]


def truncate(path, size):
    os.truncate(path, size)
    return path


def without_record(path):
    return path.rename(path.with_name("alone.engine"))


def with_record(path, text):
    path.with_name(f"{path.name}.json").write_text(text)
    return path


BAD_FILES = {
    "is damaged, or is not the engine": lambda path: truncate(path, 5000),
    "is truncated": lambda path: truncate(without_record(path), 5000),
    "alone.engine is truncated": lambda path: truncate(without_record(path), 10),
    "is not a TensorRT engine": lambda path: truncate(path, 0),
    "not a readable record": lambda path: with_record(path, "[1"),
    "format version 9": lambda path: with_record(path, '{"format_version": 9}'),
    "no such file": lambda path: path.with_name("missing.engine"),
    "it is a folder": lambda path: path.parent,
    "not an ONNX model": lambda path: path.with_name(f"{path.name}.json"),
}


@pytest.mark.parametrize(("message", "spoil"), BAD_FILES.items(), ids=BAD_FILES)
def test_a_damaged_or_foreign_file_is_refused(cli, tmp_path, message, spoil):
    result = cli("inspect", spoil(released_engine(tmp_path)), "--json")
    assert (result.status, result.out) == (2, "")
    assert message in result.err


def test_a_model_shows_what_can_be_fused_and_then_what_is(cli, inspect, tmp_path):
    model = saved(layer_norm(), tmp_path)
    before, text = inspect(model)
    assert (before["kind"], before["precision"], before["fusions"]) == ("model", "fp32", {})
    assert "\nCan be fused 1 transpose_layernorm\n" in text
    assert cli("fuse", model, "-o", "fused.onnx").status == 0
    after, _ = inspect("fused.onnx")
    assert (after["fusions"], after["possible_fusions"]) == (before["possible_fusions"], {})
    assert after["inputs"] == before["inputs"]


def test_a_fused_model_of_the_last_release_shows_each_op(inspect):
    sites = json.loads((RELEASE / "report.json").read_text())["fused"]
    assert inspect(RELEASE / "fused.onnx")[0]["fusions"].keys() == {s["fusion"] for s in sites}


def test_external_data_counts_and_must_be_there(cli, inspect, tmp_path):
    body = "{ h = Cast<to=10>(x) y = MatMul(h, w) }"
    model = parse(f"(float[n,64] x) => (float16[n,64] y) {body}", w=np.ones((64, 64), np.float16))
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="weights")
    found, _ = inspect("m.onnx")
    assert found["external_data"] == [str(tmp_path / "weights")]
    assert (found["precision"], found["inputs"][0]["shape"]) == ("fp16", ["n", 64])
    assert found["bytes"] == (tmp_path / "m.onnx").stat().st_size + 2 * 64 * 64
    (tmp_path / "weights").unlink()
    result = cli("inspect", "m.onnx")
    assert (result.status, "weights" in result.err) == (2, True)


def test_a_model_that_cannot_build_is_still_described(inspect, tmp_path):
    model = parse("(seq(float[2]) s, int64 i) => (float[2] y) { y = SequenceAt(s, i) }")
    model.graph.output[0].name = model.graph.node[0].output[0] = "y\x1b[2J\n"
    found, text = inspect(saved(model, tmp_path))
    assert [(i["dtype"], i["shape"]) for i in found["inputs"]] == [
        ("sequence", None),
        ("int64", []),
    ]
    assert "Output y\\x1b[2J\\n: float32 [2]" in text


def test_the_manual_names_every_field_and_option(inspect):
    page = (Path(__file__).parents[2] / "docs/controls.md").read_text()
    commands = typer.main.get_command(app).commands
    options = [p.opts[0] for name in ("inspect", "run") for p in commands[name].params[1:]]
    fields = inspect(RELEASE / "small.plan")[0]
    assert [name for name in (*options, *fields) if f"`{name}" not in page] == []
