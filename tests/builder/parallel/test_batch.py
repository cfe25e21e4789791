"""`build_all`, with real builds."""

import json
from pathlib import Path

import numpy as np
import pytest

import trt_fuse
from support import engine_jobs
from support.builder_models import contents
from support.engine_jobs import scaled
from trt_fuse import InputError, build_all
from trt_fuse.builder.artifacts.record import read_record
from trt_fuse.builder.common.backends import RTX
from trt_fuse.builder.common.pool import run_all
from trt_fuse.builder.parallel import builds, timing_cache
from trt_fuse.builder.parallel.executor import LocalExecutor
from trt_fuse.builder.parallel.jobs import TIMINGS, MergeTimings

pytestmark = pytest.mark.rtx

QUICK = {"backend": "rtx", "check": False}


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_each_distinct_model_is_built_once_and_every_output_is_written():
    models = [
        scaled("a/model.onnx", rows="n", external=True),
        scaled("b/model.onnx", name="z", rows="n"),
        scaled("copy.onnx", rows="n", external=True),
        "a/../a/model.onnx",
    ]
    phases = []
    results = build_all(
        models,
        "new/out",
        jobs=2,
        opt_shapes="x:3x512,z:5x512",
        triton_repo="served",
        backend="rtx",
        cache=False,
        progress=lambda phase, fraction: phases.append(phase),
    )
    names = ["a-model", "b-model", "copy", "a-model"]
    assert [result.engine for result in results] == [Path(f"new/out/{n}.engine") for n in names]
    assert len(list(Path("new/out").iterdir())) == 6
    shapes = [read_record(result.engine).profile.opt for result in results[:3]]
    assert shapes == [{"x": (3, 512)}, {"z": (5, 512)}, {"x": (3, 512)}]
    assert sorted(phase for phase in phases if phase.endswith((": Starting", "a-model"))) == [
        *("a-model: Starting", "b-model: Starting", "copy: the same as a-model")
    ]
    for name, result in zip(names, results, strict=True):
        assert result.checks[0].status == "passed" and "Triton can't load" in result.warnings[-1]
        assert Path(f"served/{name}/1/model.plan").read_bytes() == result.engine.read_bytes()
        assert Path(f"served/{name}/config.pbtxt").read_text().startswith(f'name: "{name}"')


def test_profiles_and_builder_controls_reach_each_engine():
    models = [scaled("a.onnx", rows="n"), scaled("b.onnx", name="z", rows="n")]
    profiles = ["x:1x512,z:2x512", "x:8x512"]
    results = build_all(models, profiles=profiles, optimization_level=1, jobs=1, **QUICK)
    records = [read_record(result.engine) for result in results]
    assert [[profile.opt for profile in record.profiles] for record in records] == [
        [{"x": (1, 512)}, {"x": (8, 512)}],
        [{"z": (2, 512)}],
    ]
    assert [record.build_options.optimization_level for record in records] == [1, 1]


@pytest.mark.slow
def test_engines_go_beside_their_models_and_share_the_cache_with_build():
    first = trt_fuse.build(scaled("a/model.onnx"), "first.engine", **QUICK)
    (result,) = build_all(["a/model.onnx"], **QUICK)
    assert (result.engine, result.cache) == (Path("a/model.engine"), "hit")
    assert result.engine.read_bytes() == first.engine.read_bytes()
    assert json.loads(Path("a/model.engine.json").read_text())["cache"] == "hit"


@pytest.mark.slow
@pytest.mark.parametrize("jobs", [1, 2])
def test_no_builds_timings_are_lost(monkeypatch, jobs):
    monkeypatch.setattr(builds, "EngineJob", engine_jobs.Timing)
    monkeypatch.setattr(timing_cache, "MergeTimings", engine_jobs.JoinTimings if jobs > 1 else None)
    seen = []
    real = timing_cache.SharedTimingCache.add

    def add(self, copy):
        real(self, copy)
        seen.append(Path("timings").read_bytes())

    monkeypatch.setattr(timing_cache.SharedTimingCache, "add", add)
    models = [scaled("a.onnx"), scaled("b.onnx", seed=1)]
    results = build_all(models, jobs=jobs, timing_cache="timings", cache=False, **QUICK)
    # TensorRT warns of the made-up timings, in a build that starts from them.
    assert all("RTX warns" in warning for result in results for warning in result.warnings)
    assert sorted(content[-3:] for content in seen) == [b"<a>", b"<b>"]
    final = Path("timings").read_bytes()
    assert final == (seen[-1] if jobs == 1 else b"".join(seen))


@pytest.mark.slow
def test_tensorrt_merges_timing_caches_and_a_failure_is_only_a_warning(tmp_path):
    trt_fuse.build(scaled("a.onnx"), timing_cache="real", **QUICK)
    assert run_all([MergeTimings(RTX, [tmp_path / "real"] * 2, tmp_path)], 1) == [None]
    assert Path(TIMINGS).read_bytes() == Path("real").read_bytes()

    for name in "ab":
        Path(name).write_text(f"{name} is no timing cache")
    shared = timing_cache.SharedTimingCache(tmp_path / "kept", tmp_path)
    for name in "ab":
        shared.add(tmp_path / name)
    (warning,) = shared.finish(LocalExecutor(RTX, 1, ()), merge=True)
    assert "could not be merged" in warning and Path("kept").read_text().startswith("b is")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"jobs": 0}, "--jobs is 0"),
        ({"fusions": "gelu"}, "no fusion named 'gelu'"),
        ({"backend": "tvm"}, "no backend named 'tvm'"),
        ({"backend": "tvm", "ray": "nowhere"}, "no backend named 'tvm'"),
        ({"opt_shapes": "x:"}, "cannot read 'x:'"),
        ({"opt_shapes": "z:2"}, "not an input of any model"),
        ({"profiles": ["z:2"]}, "--profile names 'z'"),
        ({"version_compatible": True}, "--version-compatible"),
        ({"kernels": ["missing.py"]}, "Cannot read missing.py"),
        ({"output": "a.onnx"}, "Cannot write in a.onnx"),
        ({"output": ["one.engine"]}, "2 models need as many engines"),
        ({"output": ["same.engine", "./same.engine"]}, "Both a.onnx and b.onnx"),
        ({"output": ["b.onnx", "c.engine"]}, "it is the input model"),
        ({"timing_cache": "b.onnx.data"}, "it is the input model's external data"),
        ({"timing_cache": "new/out/b.engine"}, "two outputs share that path"),
        ({"timing_cache": "no/timings"}, "there is no folder"),
    ],
)
def test_what_is_wrong_for_all_is_raised_before_any_build(tmp_path, options, message):
    models = [scaled("a.onnx"), scaled("b.onnx", external=True)]
    before = contents(tmp_path)
    with pytest.raises(InputError, match=message):
        build_all(models, **{"output": "new/out"} | QUICK | options)
    assert contents(tmp_path) == before and not Path("new").exists()


def test_each_model_is_refused_for_its_own_reason_without_a_process(monkeypatch):
    monkeypatch.setattr("trt_fuse.builder.common.pool.Child", None)
    Path("out/blocked.engine").mkdir(parents=True)
    models = ["missing.onnx", scaled("dynamic.onnx", rows="n"), scaled("blocked.onnx")]
    errors = build_all(models, "out", triton_repo="served", **QUICK)
    np.savez("feed.npz", z=np.zeros(1))
    errors += build_all(["dynamic.onnx"], "out", inputs="feed.npz", **QUICK)
    causes = ["no such file", "No shape is given", "it is a folder", "it holds 'z'"]
    for error, cause in zip(errors, causes, strict=True):
        assert isinstance(error, InputError) and cause in str(error)
    assert [path.name for path in Path("out").iterdir()] == ["blocked.engine"]
    assert not Path("served").exists()
