"""What `bench models` does without PyTorch: its report and its refusals."""

import importlib.util
import json
from dataclasses import replace

import pytest
from typer.testing import CliRunner

from trt_fuse.bench.model_report import Standings, Timing, as_json, as_text
from trt_fuse.cli.commands import app
from trt_fuse.errors import InputError
from trt_fuse.plugins import gpu

TIMINGS = {"eager": Timing(13.0, 0.002, {}), "trt-fuse": Timing(10.0, 0.001, {"geglu": 16})}
TARGETS = {("trt-fuse", "eager"): 1.25, ("trt-fuse", "torch.compile"): 1.0}
EARLY = Standings("unet", "small", TIMINGS, {}, TARGETS)
FINAL = replace(EARLY, timings=TIMINGS | {"torch.compile": Timing(9.0, 0.001, {})})


def test_each_target_is_met_missed_or_not_measured():
    assert as_text(EARLY).endswith("of torch.compile: not measured")
    *table, over_eager, over_compiled = as_text(FINAL).splitlines()
    assert over_eager == "Target: trt-fuse at 1.25 times the speed of eager: met"
    assert over_compiled == "Target: trt-fuse at 1 times the speed of torch.compile: missed"
    row = [cell.strip() for cell in table[5].strip("|").split("|")]
    assert row == ["trt-fuse", "10.000", "1.300", "0.900", "0.100%", "16 geglu"]


def test_json():
    failed = replace(EARLY, failures={"torch.compile": "no compiler"})
    run = json.loads(as_json([failed], "a card", "2.11", None))
    assert (run["format_version"], run["runtime"]) == (1, "PyTorch 2.11")
    (model,) = run["models"]
    assert model["timings"]["trt-fuse"] == {"ms": 10.0, "error": 0.001, "sites": {"geglu": 16}}
    assert model["failures"] == {"torch.compile": "no compiler"}
    assert model["targets"] == [
        {"variant": "trt-fuse", "over": "eager", "least": 1.25, "speedup": 1.3, "met": True},
        {
            "variant": "trt-fuse",
            "over": "torch.compile",
            "least": 1.0,
            "speedup": None,
            "met": None,
        },
    ]


@pytest.mark.parametrize(
    ("installed", "arguments", "message"),
    [
        ([], [], r"needs PyTorch: .*pip install .*'torch>="),
        (["torch"], [], "need diffusers"),
        (["torch"], ["--only", "transformer", "--json", "kept.json"], "the models: no GPU"),
        (["torch", "diffusers"], ["--json", "missing/run.json"], "there is no folder"),
        (["torch", "diffusers"], ["--no-compile", "--compile-fused"], "Drop one"),
    ],
)
def test_what_is_missing_is_named(monkeypatch, tmp_path, installed, arguments, message):
    def no_gpu():
        raise gpu.GpuUnavailable("no GPU")

    monkeypatch.setattr(importlib.util, "find_spec", lambda name: name in installed)
    monkeypatch.setattr(gpu, "current_gpu", no_gpu)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "kept.json").write_text("from before")
    with pytest.raises(InputError, match=message):
        CliRunner().invoke(app, ["bench", "models", *arguments], catch_exceptions=False)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["from before"]
