"""`build` and `bench engine` compare real builds. Only the latencies are made up."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

import trt_fuse
from support.builder_models import contents, layer_norm, parse, saved
from support.prepared import prepare
from support.timed_builds import LOSS, NORM, inject_latencies, norm_and_loss
from trt_fuse import InputError, graph_passes
from trt_fuse.builder import steps
from trt_fuse.builder.common import backends
from trt_fuse.builder.common.backends import RTX, Backend
from trt_fuse.builder.common.child import ChildFailed, run_in_child
from trt_fuse.builder.selection.timing import timing_feed
from trt_fuse.builder.trt.time_plans import TimeJob
from trt_fuse.graph_passes.io.model_io import load_model
from trt_fuse.plugins import gpu

pytestmark = pytest.mark.rtx

BUILD = ("build", "model.onnx", "--backend=rtx")


def record():
    return json.loads(Path("model.engine.json").read_text())


def test_the_fastest_engine_is_shipped_and_every_latency_is_shown(cli, tmp_path, monkeypatch):
    plans = inject_latencies(monkeypatch, {(): 10, (NORM, LOSS): 9, (NORM,): 9.95, (LOSS,): 8})
    saved(norm_and_loss(), tmp_path)
    done = cli(*BUILD)
    assert done.status == 0
    assert Path("model.engine").read_bytes() == plans[(LOSS,)] != plans[()]
    assert set(contents(tmp_path)) == {"model.onnx", "model.engine", "model.engine.json"}
    assert done.out.startswith(f"Fused: 1 {LOSS}\n")
    assert re.search(
        rf"stock +10 ms\n.* 9 ms, 1.111x .*stock\n +{LOSS} +8 ms, 1.250x.*: kept", done.out
    )
    assert [(c["fusions"], c["latency_ms"], c["chosen"]) for c in record()["candidates"]] == [
        ([], 10, False),
        ([NORM, LOSS], 9, False),
        ([LOSS], 8, True),
    ]
    assert record()["fusions"]["enabled"] == [LOSS]
    assert cli("check", "model.onnx", "model.engine").out.startswith(f"Fused: 1 {LOSS}\n")


def test_stock_is_kept_within_noise_and_the_budget_holds(cli, tmp_path, monkeypatch):
    plans = inject_latencies(monkeypatch, {(): 10, (NORM, LOSS): 9.95})
    saved(norm_and_loss(), tmp_path)
    done = cli(*BUILD, "--max-builds=2")
    assert re.search(r"stock +10 ms: kept\n.*\(within noise\)\nWrote", done.out)
    assert Path("model.engine").read_bytes() == plans[()]
    assert (len(plans), record()["fusions"]["fused"]) == (2, [])


def test_a_model_that_came_fused_has_only_each_candidates_plugins(cli, tmp_path, monkeypatch):
    inject_latencies(monkeypatch, {(): 10, (NORM, LOSS): 9, (NORM,): 9.95, (LOSS,): 8})
    trt_fuse.fuse(saved(norm_and_loss(), tmp_path, "plain.onnx"), "model.onnx")
    assert cli(*BUILD).status == 0
    fusions = record()["fusions"]
    assert fusions["enabled"] == [site["fusion"] for site in fusions["fused"]] == [LOSS]


def wrong_norm(monkeypatch):
    real_fuse = graph_passes.fuse

    def fuse(model, fusions):
        fused, report = real_fuse(model, fusions)
        for attribute in (
            a for node in fused.proto.graph.node if node.domain for a in node.attribute
        ):
            if attribute.name == "epsilon":
                attribute.f = 0.5
        return fused, report

    monkeypatch.setattr(graph_passes, "fuse", fuse)


def plugins_refused(monkeypatch):
    """TensorRT-RTX is handed the plugin node, which its parser doesn't know."""
    monkeypatch.setattr(graph_passes, "expand", lambda model: model)


@pytest.mark.parametrize(
    ("spoil", "options", "cause"),
    [
        (wrong_norm, [], "The graph check failed: site"),
        (plugins_refused, ["--no-check"], "rejects the plugin node"),
        (lambda monkeypatch: None, [], "could not be timed: its process died"),
    ],
    ids=["check", "build", "timing"],
)
def test_a_plugin_engine_that_fails_is_reported_and_dropped(
    cli, tmp_path, monkeypatch, spoil, options, cause
):
    plans = inject_latencies(monkeypatch, {(): 10, (NORM,): ChildFailed("its process died", "")})
    spoil(monkeypatch)
    saved(layer_norm(), tmp_path)
    done = cli(*BUILD, *options)
    assert done.status == 0
    assert re.search(rf"stock +not timed: kept\n +{NORM} +dropped: .*{cause}", done.out)
    assert Path("model.engine").read_bytes() == plans[()]
    assert cause in record()["candidates"][1]["failure"]


def test_named_fusions_are_built_once_and_their_failure_is_an_error(cli, tmp_path, monkeypatch):
    plans = inject_latencies(monkeypatch, {})
    saved(layer_norm(), tmp_path)
    assert cli(*BUILD, "--fusions", NORM).status == 0
    assert (list(plans), record()["candidates"]) == ([(NORM,)], [])
    wrong_norm(monkeypatch)
    assert cli(*BUILD, "--fusions=all").status == 1


def test_when_every_engine_fails_no_file_changes(cli, tmp_path, monkeypatch):
    inject_latencies(monkeypatch, {})
    model = layer_norm(batch="n")
    model.graph.MergeFrom(parse("() => (float[360] z) { z = Reshape(y, s) }", s=[360]).graph)
    saved(model, tmp_path)
    Path("model.engine").write_text("from before")
    before = contents(tmp_path)
    done = cli(*BUILD, "--no-check", "--opt-shapes=x:3x12x3x5")
    assert (done.status, contents(tmp_path)) == (1, before)
    assert "failed to build the engine for the profile" in done.err


def test_an_operator_that_tensorrt_lacks_is_no_error_if_a_fusion_replaces_it(
    cli, tmp_path, monkeypatch
):
    plans = inject_latencies(monkeypatch, {})
    real_build = steps.build_plan

    def build_plan(backend, prepared, *others):
        if not prepared.fusions:
            raise InputError("TensorRT has no operator LayerNormalization.")
        return real_build(backend, prepared, *others)

    monkeypatch.setattr(steps, "build_plan", build_plan)
    saved(layer_norm(), tmp_path)
    done = cli(*BUILD)
    assert re.search(rf"stock +dropped: .*no operator.*\n +{NORM} +not timed: kept", done.out)
    assert Path("model.engine").read_bytes() == plans[(NORM,)]


def test_an_operator_that_no_fusion_replaces_is_still_bad_input(cli, tmp_path, monkeypatch):
    inject_latencies(monkeypatch, {})
    model = layer_norm()
    model.graph.MergeFrom(parse("() => (float[2,3,5,12] z) { z = custom.Odd(y) }").graph)
    saved(model, tmp_path)
    done = cli(*BUILD)
    assert (done.status, "has no operator Odd" in done.err) == (2, True)


def test_a_budget_too_small_to_compare_is_refused(cli, tmp_path):
    saved(layer_norm(), tmp_path)
    done = cli(*BUILD, "--max-builds=1")
    assert (done.status, "--fusions all or none" in done.err) == (2, True)


def test_engines_are_timed_at_the_opt_shapes_though_the_inputs_are_smaller(tmp_path):
    graph = "(float[n] x, int64[1] k) => (float[?] y) { y = Tile(x, k) }"
    np.savez(tmp_path / "inputs.npz", x=[0.5], k=[3])
    model = load_model(saved(parse(graph), tmp_path))
    feed = timing_feed(
        prepare(model, (), min_shapes="x:1", opt_shapes="x:8", inputs=tmp_path / "inputs.npz")
    )
    assert (feed["x"].shape, feed["k"].tolist()) == ((8,), [3])


def test_bench_engine_prints_stock_against_fused(cli, tmp_path, monkeypatch):
    inject_latencies(monkeypatch, {(): 2, (NORM,): 2.5})
    monkeypatch.setattr(Backend, "why_no_run", lambda backend: None)
    monkeypatch.setattr(gpu, "current_gpu", lambda: gpu.Gpu("Test GPU", (8, 9)))
    saved(layer_norm(), tmp_path)
    bench = ("bench", "engine", "model.onnx", "--backend=rtx", "--no-check")
    assert cli(*bench, "--json=model.onnx").status == 2
    assert "Nothing is fused" in cli(*bench, "--fusions=none").err

    done = cli(*bench, "--json=results.json")
    assert done.status == 0
    assert re.search(rf"stock +2 ms\n +{NORM} +2.5 ms, 0.800x the speed of stock\n", done.out)
    results = json.loads(Path("results.json").read_text())
    assert (results["device"], [c["speedup"] for c in results["candidates"]]) == (
        "Test GPU",
        [1, 0.8],
    )
    assert results["format_version"] == 1
    assert set(contents(tmp_path)) == {"model.onnx", "results.json"}


def test_bench_engine_refuses_before_building_where_no_engine_runs(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(backends, "find_gpu", lambda: gpu.Gpu("NVIDIA H100", (9, 0)))
    done = cli("bench", "engine", saved(layer_norm(), tmp_path), "--backend=rtx")
    assert done.status == 2
    assert "Cannot time an engine: TensorRT-RTX won't load a plan on NVIDIA H100" in done.err


def test_timing_a_damaged_plan_is_an_error_and_not_a_crash(tmp_path):
    plan = tmp_path / "model.engine"
    plan.write_bytes(RTX.plan_magic + bytes(1000))
    with pytest.raises(trt_fuse.TrtFuseError, match=r"doesn't load|won't load the|CUDA runtime"):
        run_in_child(TimeJob(RTX, plan, plan, {}))
