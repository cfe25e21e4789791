"""Real builds. A test with a `backend` is the same for TensorRT-RTX and for full TensorRT."""

import hashlib
import json
from functools import partial

import numpy as np
import pytest

import trt_fuse
from support.builder_models import (
    contents,
    damage_the_rewrite,
    each_backend,
    layer_norm,
    loss,
    parse,
    saved,
    with_attribute,
)
from trt_fuse import CheckError, InputError, TrtFuseError
from trt_fuse.builder.common.backends import BACKENDS, RTX
from trt_fuse.builder.common.child import run_in_child
from trt_fuse.builder.trt.build_plan import BuildJob
from trt_fuse.builder.trt.parse import require_plugin_layers
from trt_fuse.builder.trt.profiles import Ranges
from trt_fuse.models import unet


@each_backend
def test_a_dynamic_unet_is_checked_at_three_shapes_built_and_recorded(tmp_path, backend):
    phases = []
    result = trt_fuse.build(
        saved(unet(dynamic=True), tmp_path),
        min_shapes="sample:1x4x8x8",
        opt_shapes={"sample": [2, 4, 16, 16]},
        max_shapes="sample:[3,4,24,16]",
        backend=backend,
        fusions="all",
        progress=lambda phase, fraction: phases.append((phase, fraction)),
    )
    assert set(contents(tmp_path)) == {"model.onnx", "model.engine", "model.engine.json"}
    plan = result.engine.read_bytes()
    assert plan.startswith(BACKENDS[backend].plan_magic)
    assert result.checks[0].status == "passed"
    assert "37 sites at opt shapes, min shapes, max shapes" in result.checks[0].detail
    assert any(fraction for _, fraction in phases), "TensorRT's own progress never arrived"

    record = json.loads((tmp_path / "model.engine.json").read_text())
    nodes = [site.node for site in result.report.fused]
    assert (record["format_version"], record["backend"]) == (1, backend)
    assert record["engine_sha256"] == hashlib.sha256(plan).hexdigest()
    assert record["versions"][BACKENDS[backend].module][0].isdigit()
    assert record["profile"]["max"] == {
        "sample": [3, 4, 24, 16],
        "timestep": [3],
        "encoder_hidden_states": [3, 77, 48],
    }
    assert [site["node"] for site in record["fusions"]["fused"]] == nodes
    assert sorted(record["plugin_layers"]) == (sorted(nodes) if backend == "tensorrt" else [])
    assert record["checks"] == {
        check.name: {"status": check.status, "detail": check.detail} for check in result.checks
    }


@each_backend
@pytest.mark.parametrize("fusions", ["all", "none"])
def test_a_bf16_loss_builds_though_the_parser_lacks_its_operator(tmp_path, backend, fusions):
    result = trt_fuse.build(saved(loss("bfloat16"), tmp_path), backend=backend, fusions=fusions)
    assert len(result.report.fused) == (fusions == "all")
    assert result.checks[0].status == "passed"
    assert b"labels" in result.engine.read_bytes()


@each_backend
def test_a_failed_build_names_the_profile_and_changes_no_file(tmp_path, backend):
    model = saved(parse("(float[n] x) => (float[3] y) { y = Reshape(x, s) }", s=[3]), tmp_path)
    (tmp_path / "model.engine").write_bytes(b"the engine from before")
    before = contents(tmp_path)
    with pytest.raises(TrtFuseError, match=r"(?s)profile \(opt x:4; max x:5\).*narrower") as error:
        trt_fuse.build(model, opt_shapes="x:4", max_shapes="x:5", backend=backend, check=False)
    assert not isinstance(error.value, InputError)
    assert contents(tmp_path) == before


@each_backend
def test_a_wrong_rewrite_replaces_no_engine(tmp_path, monkeypatch, backend):
    damage_the_rewrite(monkeypatch, with_attribute("epsilon", 0.1))
    model = saved(layer_norm(), tmp_path)
    for name in ("model.engine", "model.engine.json"):
        (tmp_path / name).write_bytes(b"from before")
    before = contents(tmp_path)
    with pytest.raises(CheckError, match="graph check failed"):
        trt_fuse.build(model, backend=backend, timing_cache=tmp_path / "timings")
    assert contents(tmp_path) == before


@each_backend
def test_a_timing_cache_is_created_and_reused_and_no_other_file_passes_for_one(tmp_path, backend):
    cache = tmp_path / "timings"
    model = saved(layer_norm(), tmp_path)
    build = partial(trt_fuse.build, model, backend=backend, timing_cache=cache, check=False)
    assert {check.detail for check in build().checks} == {"turned off with --no-check"}
    first = cache.read_bytes()
    build()
    assert len(cache.read_bytes()) >= len(first) > 0

    cache.write_text("my notes")
    with pytest.raises(InputError, match="not a timing cache"):
        build()
    assert cache.read_text() == "my notes"


@each_backend
def test_an_input_whose_values_are_a_shape_takes_its_range_from_the_inputs(tmp_path, backend):
    graph = '(float[6] "x[0]", int64[2] shape) => (float[?,?] y) { y = Reshape("x[0]", shape) }'
    model, inputs = saved(parse(graph), tmp_path), tmp_path / "inputs.json"
    with pytest.raises(InputError, match=r"values of input 'shape' decide a shape.*--inputs"):
        trt_fuse.build(model, backend=backend)
    inputs.write_text(json.dumps([{"x[0]": np.arange(6).tolist(), "shape": [2, 3]}]))
    assert trt_fuse.build(model, backend=backend, inputs=inputs).checks[0].status == "passed"


def rtx_job(model, plugin_nodes, folder):
    shapes = {"x": ((2, 12, 3, 5),) * 3}
    return BuildJob(
        RTX, model.read_bytes(), folder, plugin_nodes, [Ranges(shapes)], b"", folder / "plan"
    )


@pytest.mark.rtx
def test_a_fused_node_that_gives_no_plugin_layer_stops_the_build(tmp_path):
    job = rtx_job(saved(layer_norm(), tmp_path), ["normed_node"], tmp_path)
    with pytest.raises(TrtFuseError, match="1 fused nodes, but TensorRT-RTX made 0 plugin layers"):
        run_in_child(job)
    assert not job.plan.exists()


@pytest.mark.rtx
def test_a_plugin_that_the_parser_cannot_find_is_not_blamed_on_the_model(tmp_path):
    (site,) = trt_fuse.fuse(saved(layer_norm(), tmp_path), tmp_path / "fused.onnx").report.fused
    with pytest.raises(TrtFuseError, match=f"rejects the plugin node '{site.node}'") as error:
        run_in_child(rtx_job(tmp_path / "fused.onnx", [site.node], tmp_path))
    assert not isinstance(error.value, InputError)


def test_nvidias_own_plugin_layers_are_not_counted():
    layers = ["norm_1", "roi_align", "loss_27"]
    assert require_plugin_layers(["norm_1", "loss"], layers, "TensorRT") == ["norm_1", "loss_27"]
    with pytest.raises(TrtFuseError, match="made 1 plugin layers"):
        require_plugin_layers(["norm_1", "norm_2"], layers, "TensorRT")
