"""Real builds through the cache."""

import dataclasses
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

import trt_fuse
from support.builder_models import (
    contents,
    damage_the_rewrite,
    each_backend,
    layer_norm,
    parse,
    saved,
    with_attribute,
)
from support.cache_users import on_small_disk
from support.timed_builds import LOSS, NORM, inject_latencies, norm_and_loss
from trt_fuse import CheckError, InputError
from trt_fuse.builder import steps
from trt_fuse.builder.cache.settings import cache_folder


def cached_engines():
    return list(cache_folder().glob("engine-*/files/plan"))


def forbid_building(monkeypatch):
    monkeypatch.setattr(steps, "build_engine", lambda *_: pytest.fail("it was built again"))


def needing_repair():
    """Its nodes are out of order, so that the build warns."""
    model = layer_norm()
    model.graph.node.reverse()
    return model


@each_backend
def test_a_hit_gives_all_that_the_miss_gave(tmp_path, monkeypatch, backend):
    def build_in(name):
        folder = tmp_path / name
        folder.mkdir()
        result = trt_fuse.build(
            saved(needing_repair(), folder),
            backend=backend,
            fusions="all",
            precision="fp16",
            timing_cache=folder / "timings",
            triton_repo=folder / "repository",
        )
        files = contents(folder)
        return result, json.loads(files.pop("model.engine.json")), files

    miss, miss_record, miss_files = build_in("first")
    forbid_building(monkeypatch)
    hit, hit_record, hit_files = build_in("second")
    assert (miss.cache, miss_record["cache"]) == ("miss", "miss")
    assert miss.conversion and miss.report.fused and "out of order" in miss.warnings[0]
    assert hit == dataclasses.replace(miss, engine=tmp_path / "second/model.engine", cache="hit")
    assert hit_record == miss_record | {"cache": "hit"}
    assert hit_files == miss_files

    hit.engine.write_bytes(b"the user's copy is the user's own")
    assert build_in("third")[2] == miss_files
    model = tmp_path / "first/model.onnx"
    with pytest.raises(InputError, match="it is the input model"):
        trt_fuse.build(model, model, backend=backend, fusions="all", precision="fp16")


@pytest.mark.rtx
def test_a_hit_has_the_candidates_that_were_compared(tmp_path, monkeypatch):
    both = (LOSS, NORM)
    inject_latencies(monkeypatch, {(): 2.0, both: 1.0, both[::-1]: 1.0})
    build = partial(trt_fuse.build, saved(norm_and_loss(), tmp_path), backend="rtx", max_builds=2)
    miss = build()
    assert len(miss.candidates) == 2
    assert build() == dataclasses.replace(miss, cache="hit")


@pytest.mark.rtx
def test_a_hit_adds_to_a_timing_cache_and_refuses_any_other_file(tmp_path):
    timings = tmp_path / "timings"
    build = partial(trt_fuse.build, backend="rtx", fusions="none", check=False)
    model = saved(layer_norm(), tmp_path)
    build(model, timing_cache=timings)
    # TensorRT-RTX times nothing without a GPU, so only padding makes its caches differ.
    unpadded = timings.read_bytes()
    timings.write_bytes(unpadded + bytes(8))
    phases = []
    result = build(model, timing_cache=timings, progress=lambda phase, _: phases.append(phase))
    assert (result.cache, phases[-1]) == ("hit", "Adding to the timing cache")
    assert timings.read_bytes() == unpadded

    timings.write_text("my notes")
    before = contents(tmp_path)
    with pytest.raises(InputError, match="not a timing cache"):
        build(model, timing_cache=timings)
    assert contents(tmp_path) == before


@pytest.mark.rtx
def test_a_damaged_engine_is_built_again_and_no_cache_leaves_the_cache_alone(tmp_path, cache_home):
    build = partial(trt_fuse.build, saved(layer_norm(), tmp_path), backend="rtx", check=False)
    build()
    (plan,) = cached_engines()
    os.truncate(plan, 100)
    assert [build().cache, build().cache] == ["miss", "hit"]
    assert (tmp_path / "model.engine").stat().st_size > 100

    before = contents(cache_home)
    assert build(cache=False).cache == "miss"
    assert contents(cache_home) == before


@pytest.mark.rtx
def test_a_failed_build_is_not_cached(tmp_path, monkeypatch):
    damage_the_rewrite(monkeypatch, with_attribute("epsilon", 0.1))
    with pytest.raises(CheckError):
        trt_fuse.build(saved(layer_norm(), tmp_path), backend="rtx")
    assert not list(cache_folder().glob("engine-*"))


@pytest.mark.rtx
def test_a_model_that_is_replaced_during_the_build_is_not_cached(tmp_path):
    def replace(phase, fraction):
        if phase == "Fusing":  # it has been described, and is about to be loaded
            saved(layer_norm(branch_scale=2), tmp_path)

    result = trt_fuse.build(saved(layer_norm(), tmp_path), backend="rtx", progress=replace)
    assert "model.onnx changed during the build" in result.warnings[-1]
    assert not cached_engines()


@pytest.mark.rtx
def test_threads_and_a_process_that_want_one_engine_build_it_once(tmp_path):
    model = saved(layer_norm(), tmp_path)
    code = "import sys, trt_fuse; print(trt_fuse.build(*sys.argv[1:], backend='rtx').cache)"

    def build(number):
        engine = tmp_path / f"{number}.engine"
        if number:
            return trt_fuse.build(model, engine, backend="rtx").cache
        return subprocess.check_output([sys.executable, "-c", code, model, engine], text=True)

    with ThreadPoolExecutor(3) as pool:
        assert sorted(map(str.strip, pool.map(build, range(3)))) == ["hit", "hit", "miss"]
    assert len({engine.read_bytes() for engine in tmp_path.glob("*.engine")}) == 1


@pytest.mark.rtx
def test_a_full_cache_costs_the_build_only_a_warning(tmp_path, cache_home):
    weights = np.random.default_rng(0).random((800, 800), np.float32)
    model = saved(
        parse("(float[1,800] x) => (float[1,800] y) { y = MatMul(x, w) }", w=weights), tmp_path
    )
    code = "import sys, trt_fuse; print(*trt_fuse.build(sys.argv[1], backend='rtx').warnings)"
    printed = on_small_disk(cache_home, [sys.executable, "-c", code, model])
    assert printed.startswith("The engine was not cached")
    assert "No space left on device" in printed
    assert (tmp_path / "model.engine").stat().st_size > weights.nbytes


@pytest.mark.rtx
def test_a_hit_from_the_command_line_imports_nothing_heavy(tmp_path):
    model = saved(layer_norm(batch="n"), tmp_path)
    trt_fuse.build(model, opt_shapes="x:2x12x3x5", backend="rtx")
    words = ["build", model, "--opt-shapes", "x:[2,12,3,5]", "--backend", "rtx"]
    command = [sys.executable, "-X", "importtime", "-c", "import trt_fuse.cli as c; c.main()"]
    log = subprocess.run([*command, *words], capture_output=True, text=True, check=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert json.loads((tmp_path / "model.engine.json").read_text())["cache"] == "hit"
    assert "typer" in imported
    assert not {"onnx", "onnxruntime", "polygraphy"} & imported
