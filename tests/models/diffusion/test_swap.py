"""Stable Diffusion on its engines, and what `use_engines` refuses."""

import functools
import json
import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import trt_fuse
from support.pipeline_engines import TOLERANCE, OnnxRuntimeEngine, assert_same, images
from support.tiny_pipelines import tiny_pipeline
from trt_fuse import InputError, TrtFuseError
from trt_fuse.builder.artifacts.record import read_record
from trt_fuse.graph_passes.io.model_io import load_model
from trt_fuse.models.diffusion import swap

REASON = "the diffusion extra is not installed (scripts/setup diffusion)"
torch = pytest.importorskip("torch", reason=REASON)
diffusers = pytest.importorskip("diffusers", reason=REASON)

pytestmark = pytest.mark.rtx

# Each pipeline takes a minute or two to build, so by default only SD 1.5 is built.
SD2, SDXL = (pytest.param(kind, marks=pytest.mark.slow) for kind in ("sd2", "sdxl"))


def swapped(built, kind, **options):
    pipeline = tiny_pipeline(kind)
    trt_fuse.use_engines(pipeline, built(kind, **options).engines)
    return pipeline


@pytest.mark.parametrize("kind", ["sd15", SD2, SDXL])
def test_each_part_is_fused_checked_and_built(built, kind):
    results = built(kind).results
    encoders = ["text_encoder", "text_encoder_2"][: 1 + (kind == "sdxl")]
    assert list(results) == [*encoders, "unet", "vae_decoder", *["controlnet"] * (kind == "sd15")]
    for result in results.values():
        assert result.report.fused
        assert result.checks[0].status == "passed"
    fusions = {site.fusion for site in results["unet"].report.fused}
    assert fusions >= {"groupnorm", "add_layernorm", "geglu"}
    assert ("transpose_layernorm" in fusions) == (kind == "sd15")
    profile = read_record(results["unet"].engine).profile
    assert (profile.min["sample"], profile.max["sample"]) == ((1, 4, 8, 8), (4, 4, 24, 24))


@pytest.mark.parametrize("kind", ["sd15", SD2, SDXL])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"prompt": ["a fox", "two owls"], "height": 48, "width": 48},
        {"guidance_scale": 1, "height": 16, "width": 16},
        {"num_images_per_prompt": 2, "negative_prompt": "blur", "height": 24, "width": 32},
    ],
    ids=["usual", "largest", "smallest", "between"],
)
def test_the_same_seed_gives_the_same_image(built, kind, options):
    expected = images(tiny_pipeline(kind), **options)
    pipeline = swapped(built, kind)
    assert_same(images(pipeline, **options), expected)
    assert sum(parameter.numel() for parameter in pipeline.unet.parameters()) == 0
    # Steady addresses are what lets an Engine replay its CUDA graph.
    assert pipeline.unet.engine.addresses == [pipeline.unet.engine.addresses[0]] * 4


@pytest.mark.parametrize("kind", ["sd15", SDXL])
def test_the_tolerance_would_notice_another_prompt(built, kind):
    difference = images(swapped(built, kind), "two owls") - images(tiny_pipeline(kind))
    assert np.abs(difference).max() > 100 * TOLERANCE


@pytest.mark.parametrize("kind", ["sd15", SDXL])
def test_clip_skip_reads_an_earlier_hidden_state(built, kind):
    plain = tiny_pipeline(kind)
    if not hasattr(plain.text_encoder, "text_model"):  # diffusers still looks for it
        vars(plain.text_encoder)["text_model"] = plain.text_encoder
    assert_same(images(swapped(built, kind), clip_skip=1), images(plain, clip_skip=1))


def test_image_to_image_keeps_the_vaes_encoder_and_the_original_stays_whole(built):
    original = tiny_pipeline("sd15")
    plain, fast = (
        diffusers.StableDiffusionImg2ImgPipeline(
            **original.components, requires_safety_checker=False
        )
        for _ in range(2)
    )
    options = {"image": torch.rand(1, 3, 32, 32), "strength": 0.75}
    trt_fuse.use_engines(fast, built("sd15").engines)
    assert_same(images(fast, **options), images(plain, **options))
    assert len(fast.vae.decoder.engine.addresses) == 1


def test_options_reach_each_engine(built):
    pipeline = tiny_pipeline("sd15")
    trt_fuse.use_engines(pipeline, built("sd15").engines, allow_host_code=True)
    for module in (pipeline.text_encoder, pipeline.unet, pipeline.vae.decoder):
        assert module.engine.engine_options == {
            "device": None,
            "shared_scratch": True,
            "allow_host_code": True,
        }


@pytest.mark.slow
def test_a_pipeline_in_fp16_takes_the_engines_and_upcasts_its_vae(built):
    pipeline = tiny_pipeline("sdxl").to(torch.float16)
    trt_fuse.use_engines(pipeline, built("sdxl").engines)
    latents = torch.randn(1, 4, 16, 16).half()
    with torch.inference_mode():
        first = images(pipeline, latents=latents)
    assert_same(first, images(tiny_pipeline("sdxl"), latents=latents.float()), 0.05)
    assert_same(images(pipeline, latents=latents), first, 0)
    assert pipeline.unet.dtype == pipeline.vae.dtype == torch.float16


@pytest.mark.slow
def test_fp16_engines_give_nearly_the_same_image_and_leave_sdxls_vae_alone(built):
    fp16 = built("sdxl", precision="fp16")
    assert_same(
        images(swapped(built, "sdxl", precision="fp16")), images(tiny_pipeline("sdxl")), 0.05
    )
    for part in fp16.results:
        weights = load_model(fp16.engines / f"{part}.onnx").proto.graph.initializer
        assert any(w.data_type == w.FLOAT16 for w in weights) == (part != "vae_decoder")
    assert "overflows in FP16" in fp16.results["vae_decoder"].warnings[-1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"height": 64, "width": 32}, r"'sample' has the shape \[2,4,32,16\]"),
        ({"num_images_per_prompt": 3}, r"takes \[1,4,8,8\] to \[4,4,24,24\]"),
        ({"latents": torch.zeros(1, 4, 15, 16)}, "multiples of 2"),
        ({"cross_attention_kwargs": {"temperature": 2}}, "doesn't take cross_attention_kwargs"),
    ],
)
def test_a_call_that_the_engines_cannot_honour_is_refused(built, options, message):
    with pytest.raises(InputError, match=message):
        images(swapped(built, "sd15"), **options)


def test_a_lone_residual_and_new_tokens_are_refused_and_not_dropped(built):
    pipeline = swapped(built, "sd15")
    sample, states = torch.zeros(1, 4, 16, 16), torch.zeros(1, 16, 16)
    with pytest.raises(InputError, match="doesn't take mid_block_additional_residual"):
        pipeline.unet(sample, 1, states, mid_block_additional_residual=sample)
    pipeline.tokenizer.add_tokens("<style>")
    with pytest.raises(InputError, match="has a token that the engine"):
        images(pipeline, "a fox <style>")


def test_an_overflow_is_an_error_and_not_a_black_image(built):
    with pytest.raises(TrtFuseError, match="the denoiser or a text encoder overflowed"):
        images(swapped(built, "sd15"), latents=torch.full((1, 4, 16, 16), torch.inf))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda p: p.unet.conv_in.weight.data.mul_(1.01), "unet is not the model.*conv_in"),
        (lambda p: p.text_encoder.resize_token_embeddings(99), "text_encoder is not the model"),
        (lambda p: p.enable_freeu(0.9, 0.2, 1.2, 1.4), "FreeU"),
        (
            lambda p: p.unet.set_attn_processor(
                diffusers.models.attention_processor.PAGIdentitySelfAttnProcessor2_0()
            ),
            "processor PAG",
        ),
        (lambda p: setattr(p.unet, "peft_config", {"default": {}}), "has a LoRA"),
    ],
)
def test_a_pipeline_that_the_engines_do_not_match_is_left_alone(built, change, message):
    pipeline = tiny_pipeline("sd15")
    change(pipeline)
    before = pipeline.components
    with pytest.raises(InputError, match=message):
        trt_fuse.use_engines(pipeline, built("sd15").engines)
    assert pipeline.components == before


@pytest.mark.parametrize("kind", ["sd15", SDXL])
def test_the_replaced_parts_need_not_be_loaded(built, kind):
    left_out = {part.removesuffix("_decoder"): None for part in built(kind).results}
    left_out.pop("controlnet", None)
    pipeline = diffusers.DiffusionPipeline.from_pretrained(built(kind).weights, **left_out)
    trt_fuse.use_engines(pipeline, built(kind).engines)
    assert_same(images(pipeline), images(tiny_pipeline(kind)))


def test_an_older_folder_serves_a_pipeline_that_has_its_models(built, tmp_path):
    old = shutil.copytree(built("sd15").engines, tmp_path / "old")
    manifest = json.loads((old / "pipeline.json").read_text())
    del manifest["family"], manifest["frames"]
    manifest["parts"] = {name: {"weights": p["weights"]} for name, p in manifest["parts"].items()}
    (old / "pipeline.json").write_text(json.dumps(manifest))
    pipeline = tiny_pipeline("sd15")
    trt_fuse.use_engines(pipeline, old)
    assert_same(images(pipeline), images(tiny_pipeline("sd15")))
    without = diffusers.DiffusionPipeline.from_pretrained(built("sd15").weights, vae=None)
    with pytest.raises(InputError, match="has no vae, and the folder has no config for it"):
        trt_fuse.use_engines(without, old)


def test_one_at_a_time_closes_each_engine_before_it_loads_the_next(built, monkeypatch):
    loaded, names = [], []

    def load(path, **options):
        assert all(engine.is_closed for engine in loaded)
        names.append(path.stem)
        loaded.append(OnnxRuntimeEngine(path, **options))
        return loaded[-1]

    monkeypatch.setattr(swap, "Engine", load)
    pipeline, expected = tiny_pipeline("sd15"), images(tiny_pipeline("sd15"))
    trt_fuse.use_engines(pipeline, built("sd15").engines, one_at_a_time=True)
    for _ in range(2):
        assert_same(images(pipeline), expected)
    assert names == ["text_encoder", "unet", "vae_decoder"] * 2


def test_a_missing_engine_is_refused_before_its_turn(built, tmp_path):
    folder = shutil.copytree(built("sd15").engines, tmp_path / "engines")
    (folder / "vae_decoder.engine").unlink()
    with pytest.raises(InputError, match=r"vae_decoder\.engine"):
        trt_fuse.use_engines(tiny_pipeline("sd15"), folder, one_at_a_time=True)


def test_a_second_swap_is_refused(built):
    with pytest.raises(InputError, match="already uses an engine"):
        trt_fuse.use_engines(swapped(built, "sd15"), built("sd15").engines)


def test_the_example_writes_the_image_that_diffusers_does(built, tmp_path, monkeypatch):
    from PIL import Image

    sd15, png = built("sd15"), tmp_path / "fox.png"
    words = [sd15.weights, sd15.engines, "a red fox", "-o", png, "--steps=4", "--device=cpu"]
    monkeypatch.setattr(sys, "argv", ["text_to_image.py", *map(str, words)])
    runpy.run_path(str(Path(__file__).parents[3] / "examples/text_to_image.py"))
    expected = images(tiny_pipeline("sd15"))[0]
    assert_same(np.asarray(Image.open(png), np.float32) / 255, expected, 0.5 / 255 + TOLERANCE)


@pytest.mark.slow
def test_a_hub_name_is_resolved_and_a_variant_read(tmp_path, monkeypatch):
    """From the hub's cache, offline. The UNet also takes a guidance embedding, as LCM's does."""
    repository, commit = tmp_path / "hub/models--tests--tiny", "0" * 40
    pipeline = tiny_pipeline("sd15", time_cond_proj_dim=8).to(torch.float16)
    pipeline.save_pretrained(repository / "snapshots" / commit, variant="fp16")
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    build = functools.partial(trt_fuse.build_pipeline, output=tmp_path / "out", backend="rtx")

    with pytest.raises(InputError, match="can't be had from the hub"):
        build("tests/absent")
    with pytest.raises(InputError, match="pass --variant fp16"):
        build(repository / "snapshots" / commit)
    assert not (tmp_path / "out").exists()
    results = build("tests/tiny", variant="fp16")
    assert read_record(results["unet"].engine).profile.opt["timestep_cond"] == (2, 8)
    assert json.loads((tmp_path / "out/pipeline.json").read_text())["source"] == "tests/tiny"
