"""`bench models` on tiny models. Off the GPU the ops are their references, and times made up."""

import contextlib
import copy
import functools
import json
from dataclasses import replace

import pytest
from typer.testing import CliRunner

torch = pytest.importorskip("torch", reason="PyTorch is not installed")

from support.torch_transformers import FLUX, WAN  # noqa: E402
from trt_fuse.bench import dit_cases, model_cases, models  # noqa: E402
from trt_fuse.bench.model_report import KernelTime  # noqa: E402
from trt_fuse.cli import bench_models  # noqa: E402
from trt_fuse.cli.commands import app  # noqa: E402
from trt_fuse.errors import TrtFuseError  # noqa: E402
from trt_fuse.models.transformer import Config  # noqa: E402

tiny_transformer = functools.partial(model_cases.transformer, Config(1001, 32, 64, 4, 2), 4)
tiny_unet = functools.partial(
    model_cases.unet,
    {
        "sample_size": 8,
        "cross_attention_dim": 32,
        "block_out_channels": (64, 128),
        "layers_per_block": 1,
        "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
        "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"),
    },
)
tiny_sdxl = functools.partial(
    model_cases.sdxl,
    {
        **tiny_unet.args[0],
        "use_linear_projection": True,
        "addition_embed_type": "text_time",
        "addition_time_embed_dim": 4,
        "projection_class_embeddings_input_dim": 40,
    },
)
tiny_vae = functools.partial(
    model_cases.vae,
    {
        "latent_channels": 16,
        "block_out_channels": (32, 64),
        "down_block_types": ("DownEncoderBlock2D",) * 2,
        "up_block_types": ("UpDecoderBlock2D",) * 2,
    },
    8,
)
tiny_flux = functools.partial(dit_cases.flux, FLUX, 4, 5)
tiny_wan = functools.partial(dit_cases.wan, WAN, (2, 4, 6), 5)


class CountingTimer:
    """The first contestant takes 1 ms, the second 2, and so on."""

    def record(self, run):
        return run, run()

    def milliseconds(self, replays):
        return [float(place) for place in range(1, len(replays) + 1)]

    def kernels(self, replay):
        return [KernelTime(f"kernel{ms}", 2, ms) for ms in range(1, 33)]


def uncompiled_standings(case):
    (standings,) = models.compete(case, CountingTimer(), False, False, print)
    return standings


def bench(*arguments):
    words = ["bench", "models", *map(str, arguments)]
    return CliRunner().invoke(app, words, catch_exceptions=False)


@pytest.fixture
def reference_ops(monkeypatch):
    """The ops evaluate CPU tensors only for the ONNX exporter."""
    monkeypatch.setattr(torch.onnx, "is_in_onnx_export", lambda: True)


@pytest.fixture
def on_the_cpu(monkeypatch, reference_ops):
    monkeypatch.setattr(bench_models, "_gpu_name", lambda: "a card")
    monkeypatch.setattr(models, "graph_timer", lambda: contextlib.nullcontext(CountingTimer()))
    monkeypatch.setattr(model_cases, "transformer", lambda: tiny_transformer("cpu"))


def test_the_unet_is_swapped_in_two_ways_and_both_agree(reference_ops):
    pytest.importorskip("diffusers")
    standings = uncompiled_standings(tiny_unet(device="cpu"))
    assert standings.failures == {}
    stock, alone, every = (timing.sites for timing in standings.timings.values())
    assert (stock, alone) == ({}, {"transpose_layernorm": 4})
    assert set(every) >= {"transpose_layernorm", "groupnorm", "add_layernorm", "linear_glu"}


@pytest.mark.parametrize("make", [tiny_sdxl, tiny_vae, tiny_flux, tiny_wan])
def test_each_model_is_held_to_the_rounding_of_its_type(reference_ops, make):
    pytest.importorskip("diffusers")
    standings = uncompiled_standings(make(device="cpu"))
    lossy = ["trt-fuse, 8-bit attention"] * (make in (tiny_flux, tiny_wan))
    assert list(standings.timings) == ["eager", "trt-fuse", *lossy]


def test_a_profile_lists_the_slowest_kernels_of_each_variant(on_the_cpu):
    lines = bench("--only", "transformer", "--no-compile", "--profile").stderr.splitlines()
    start = lines.index("       ms launches  Kernels of transformer, trt-fuse")
    assert lines[start + 1].split() == ["32.000", "2", "kernel32"]
    assert [line.split()[:2] for line in lines[-2:]] == [["3.000", "4"], ["528.000", "64"]]


def test_an_unknown_model_is_refused_with_the_known_ones():
    with pytest.raises(TrtFuseError, match=r"no model 'gan'\. Choose from transformer, unet"):
        bench("--only", "unet,gan")


@pytest.mark.parametrize(
    "damage",
    [
        lambda model: model.norms[2].bias.zero_(),
        lambda model: model.norms[-1].weight.mul_(1.02),
        lambda model: model.norms[0].weight.fill_(float("nan")),
    ],
)
def test_a_version_that_computes_something_else_is_not_timed(reference_ops, damage):
    case = tiny_transformer("cpu")
    wrong = copy.deepcopy(case.fused["trt-fuse"]()[0])
    damage(wrong)
    standings = uncompiled_standings(
        replace(case, fused={"wrong": lambda: (wrong, {}), **case.fused})
    )
    assert list(standings.timings) == ["eager", "trt-fuse"]
    assert "its output is off by" in standings.failures["wrong"]


def test_every_stage_is_printed_and_the_last_is_saved(on_the_cpu, monkeypatch, tmp_path):
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="eager"))
    result = bench("--only", "transformer", "--compile-fused", "--json", tmp_path / "run.json")
    assert "PyTorch timings, not TensorRT's" in result.stdout
    assert result.stdout.count("| In PyTorch") == 3
    (model,) = json.loads((tmp_path / "run.json").read_text())["models"]
    assert {name: timing["ms"] for name, timing in model["timings"].items()} == {
        "eager": 1,
        "trt-fuse": 2,
        "torch.compile": 3,
        "trt-fuse + torch.compile": 4,
    }


@pytest.mark.parametrize("trouble", [RuntimeError("no compiler"), SystemExit(143)])
def test_results_outlive_torch_compile(on_the_cpu, monkeypatch, tmp_path, trouble):
    def fail(*_, **__):
        raise trouble

    monkeypatch.setattr(torch, "compile", fail)
    words = ["--only", "transformer", "--json", tmp_path / "run.json"]
    if isinstance(trouble, SystemExit):  # as SIGTERM unwinds
        assert "| trt-fuse" in bench(*words).stdout
    else:
        with pytest.raises(TrtFuseError, match=r"Not timed: transformer, torch\.compile"):
            bench(*words)
    (model,) = json.loads((tmp_path / "run.json").read_text())["models"]
    assert list(model["timings"]) == ["eager", "trt-fuse"]
    assert bench(*words, "--no-compile").exit_code == 0


@pytest.mark.gpu
def test_the_models_are_checked_timed_and_profiled_as_graphs(monkeypatch, tmp_path):
    pytest.importorskip("diffusers")
    monkeypatch.setattr(model_cases, "transformer", tiny_transformer)
    monkeypatch.setattr(model_cases, "unet", tiny_unet)
    monkeypatch.setattr(model_cases, "sdxl", tiny_sdxl)
    monkeypatch.setattr(model_cases, "vae", tiny_vae)
    monkeypatch.setattr(dit_cases, "flux", tiny_flux)
    monkeypatch.setattr(dit_cases, "wan", tiny_wan)
    words = ["--only", "transformer,unet,sdxl,vae,flux,wan", "--no-compile", "--profile"]
    assert "trt_fuse" in bench(*words, "--json", tmp_path / "run.json").stderr
    results = json.loads((tmp_path / "run.json").read_text())["models"]
    assert [len(model["timings"]) for model in results] == [2, 3, 2, 2, 2, 2]
    assert all(timing["ms"] > 0 for model in results for timing in model["timings"].values())
