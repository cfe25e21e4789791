"""Building a pipeline again into its folder, when the cache has no room for its engines."""

import dataclasses
import json

import pytest

import trt_fuse
from support.onnx_pipelines import contents, unet, write, write_pipeline
from trt_fuse import InputError

pytestmark = pytest.mark.rtx

PARTS = {"text_encoder", "unet", "vae_decoder"}


@pytest.fixture
def build(tmp_path, monkeypatch):
    monkeypatch.setenv("TRT_FUSE_CACHE_SIZE", "1KB")
    write_pipeline(tmp_path / "sd")

    def build(**options):
        options = {"backend": "rtx", "jobs": 2} | options
        return trt_fuse.build_pipeline(tmp_path / "sd", tmp_path / "out", **options)

    return build


def rebuilt(results):
    assert list(results) == ["text_encoder", "unet", "vae_decoder"]
    return {part for part, result in results.items() if result.cache == "miss"}


def test_only_the_part_that_changed_is_built(build, tmp_path):
    first = build(precision="fp16")
    assert "was not cached" in first["unet"].warnings[-1]
    plan = first["vae_decoder"].engine.read_bytes()
    write(tmp_path / "sd", {"unet/model.onnx": unet(op="Tanh")})
    second = build(precision="fp16", triton_repo=tmp_path / "served")
    assert rebuilt(second) == {"unet"}
    assert (tmp_path / "served/vae_decoder/1/model.plan").read_bytes() == plan

    third = build(precision="fp16")
    assert rebuilt(third) == set()
    was = first["vae_decoder"]
    assert was.checks[0].status == "passed"
    assert third["vae_decoder"] == dataclasses.replace(
        was, cache="hit", warnings=was.warnings[:-1], unfused=()
    )

    write(tmp_path / "sd", {"unet/model.onnx": unet(op="NoSuchOp")})
    before = contents(tmp_path / "out")
    with pytest.raises(InputError, match="NoSuchOp"):
        build(precision="fp16")
    assert contents(tmp_path / "out") == before


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"workspace": "1GB"}, {"check": False}, {"cache": False}])
def test_other_options_build_every_part(build, options):
    build()
    assert rebuilt(build(**options)) == PARTS


@pytest.mark.slow
def test_a_damaged_replaced_or_missing_engine_is_built_again(build, tmp_path):
    text, denoiser, vae = (result.engine for result in build().values())
    for suffix in ("", ".json"):  # a sound engine with its own record, but of another model
        vae.with_name(vae.name + suffix).replace(denoiser.with_name(denoiser.name + suffix))
    text.write_bytes(text.read_bytes()[:-1])
    assert rebuilt(build()) == PARTS


@pytest.mark.slow
def test_a_model_that_changed_during_its_build_is_built_again(build, tmp_path):
    def change_the_unet(phase, fraction):
        if phase == "Looking for duplicates":
            write(tmp_path / "sd", {"unet/model.onnx": unet(op="Tanh")})

    build(progress=change_the_unet)
    write(tmp_path / "sd", {"unet/model.onnx": unet()})
    assert rebuilt(build()) == {"unet"}


@pytest.mark.slow
def test_a_folder_without_build_ids_is_built_again(build, tmp_path):
    build()
    manifest = json.loads((tmp_path / "out/pipeline.json").read_text())
    for entry in manifest["parts"].values():
        del entry["build_id"]
    write(tmp_path / "out", {"pipeline.json": manifest})
    assert rebuilt(build()) == PARTS
