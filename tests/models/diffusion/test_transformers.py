"""The families of diffusion transformers, on their engines."""

import json
import re

import numpy as np
import pytest

import trt_fuse
from support.pipeline_engines import TOLERANCE, assert_same, images
from support.tiny_pipelines import tiny_pipeline
from trt_fuse import InputError
from trt_fuse.builder.artifacts.record import read_record
from trt_fuse.models.diffusion.source import find_source

REASON = "the diffusion extra is not installed (scripts/setup diffusion)"
torch = pytest.importorskip("torch", reason=REASON)
diffusers = pytest.importorskip("diffusers", reason=REASON)

pytestmark = pytest.mark.rtx

# Each takes a minute or so to build, so by default only FLUX is built.
OTHERS = ("sd3", "sd35", "wan", "wan22", "wan5b", "qwen")
every_kind = pytest.mark.parametrize(
    "kind", ["flux", *(pytest.param(kind, marks=pytest.mark.slow) for kind in OTHERS)]
)
OTHER_LAYER = re.compile(r"norm|_mod|emb|attentions\.\d+\.proj_")
USUAL = {"height": 32, "width": 32}


def swapped(built, kind):
    pipeline = tiny_pipeline(kind)
    trt_fuse.use_engines(pipeline, built(kind).engines)
    return pipeline


def generate(pipeline, **options):
    frames = {"num_frames": 5} if isinstance(pipeline, diffusers.WanPipeline) else {}
    return images(pipeline, **USUAL | frames | options)


@every_kind
def test_each_part_is_fused_and_checked_on_the_pipelines_inputs(built, kind):
    results, feeds = built(kind).results, built(kind).feeds
    assert "adaln" in {site.fusion for site in results["transformer"].report.fused}
    for part, result in results.items():
        assert result.checks[0].status == "passed"
        shapes = [{name: array.shape for name, array in feed.items()} for feed in feeds[part]]
        assert shapes == list(read_record(result.engine).profile.distinct().values())
    first_step = feeds["transformer"][0]["timestep"][0]
    assert first_step in (1, pytest.approx(1000, abs=1))
    assert feeds["transformer"][1]["timestep"][0] <= first_step


@every_kind
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"prompt": ["a fox", "two owls at night"], "height": 48, "width": 48},
        {"height": 16, "width": 16, "max_sequence_length": 24},
        {"height": 16, "width": 48, "negative_prompt": "blur"},
    ],
    ids=["usual", "largest", "smallest", "wide"],
)
def test_the_same_seed_gives_the_same_result(built, kind, options):
    pipeline = swapped(built, kind)
    assert_same(generate(pipeline, **options), generate(tiny_pipeline(kind), **options))
    assert sum(parameter.numel() for parameter in pipeline.transformer.parameters()) == 0


@every_kind
def test_the_tolerance_would_notice_another_prompt(built, kind):
    other = "two owls " * 20  # long enough to count beside the template around Qwen-Image's prompts
    difference = generate(swapped(built, kind), prompt=other) - generate(tiny_pipeline(kind))
    assert np.abs(difference).max() > 10 * TOLERANCE


@every_kind
def test_the_replaced_parts_need_not_be_loaded(built, kind):
    left_out = {part.removesuffix("_decoder"): None for part in built(kind).results}
    plain = tiny_pipeline(kind)
    # DiffusionPipeline's own from_pretrained would load Wan's transformers regardless.
    pipeline = type(plain).from_pretrained(built(kind).weights, **left_out)
    assert all(getattr(pipeline, name) is None for name in left_out)
    trt_fuse.use_engines(pipeline, built(kind).engines)
    assert_same(generate(pipeline.to("cpu")), generate(plain))


def test_what_needs_weights_that_were_not_loaded_is_refused(built):
    flux = built("flux")
    pipeline = diffusers.FluxImg2ImgPipeline.from_pretrained(flux.weights, vae=None)
    trt_fuse.use_engines(pipeline, flux.engines)
    with pytest.raises(InputError, match="Encoding an image needs the weights of vae"):
        generate(pipeline, image=torch.rand(1, 3, 32, 32))


def test_a_pipeline_that_has_run_takes_the_engines_for_true_guidance(built):
    pipeline, options = tiny_pipeline("flux"), {"negative_prompt": "blur", "true_cfg_scale": 3}
    expected = generate(pipeline, **options)
    trt_fuse.use_engines(pipeline, built("flux").engines)
    assert_same(generate(pipeline, **options), expected)


def test_what_would_change_the_transformer_is_refused(built):
    pipeline = swapped(built, "flux")
    with pytest.raises(InputError, match="doesn't take joint_attention_kwargs"):
        generate(pipeline, joint_attention_kwargs={"attention_mask": torch.ones(1)})
    with pytest.raises(InputError, match="can't take a cache of earlier steps"):
        pipeline.transformer.enable_cache(diffusers.FirstBlockCacheConfig())
    cached = tiny_pipeline("flux")
    cached.transformer.enable_cache(diffusers.FirstBlockCacheConfig())
    with pytest.raises(InputError, match="transformer has hooks"):
        trt_fuse.use_engines(cached, built("flux").engines)


def test_the_engines_of_another_family_are_refused(built):
    with pytest.raises(InputError, match=r"is not the model|has no"):
        trt_fuse.use_engines(tiny_pipeline("sd3"), built("flux").engines)


@pytest.mark.parametrize(
    ("kind", "count"), [("sdxl", 40), ("flux", 17), ("sd35", 25), ("wan", 10), ("qwen", 12)]
)
def test_the_denoisers_layers_are_all_of_its_attention_and_feed_forward(kind, count, tmp_path):
    pipeline = tiny_pipeline(kind)
    pipeline.save_pretrained(tmp_path)
    denoiser = find_source(tmp_path, None, None).family.denoiser
    modules = getattr(pipeline, denoiser.component).named_modules()
    linear = [name for name, module in modules if isinstance(module, torch.nn.Linear)]
    chosen = [name for name in linear if re.fullmatch(denoiser.layers, name)]
    assert chosen == [name for name in linear if "blocks" in name and not OTHER_LAYER.search(name)]
    assert len(chosen) == count


@pytest.mark.parametrize(
    ("kind", "config", "options", "message"),
    [
        ("wan", {}, {"frames": "5:6:9"}, "--frames has 6. Pass 1 more than a multiple of 4"),
        ("wan", {}, {"height": 24}, "multiples of 16"),
        ("wan", {"image_dim": 8}, {}, "takes image embeddings"),
        ("sd3", {}, {"width": "32:32:68"}, "--width has 68. This pipeline takes at most 64"),
        ("qwen", {"zero_cond_t": True}, {}, "has zero_cond_t"),
    ],
)
def test_what_cannot_be_built_is_refused_before_the_export(
    kind, config, options, message, tmp_path
):
    tiny_pipeline(kind, **config).save_pretrained(tmp_path / "weights")
    with pytest.raises(InputError, match=message):
        trt_fuse.build_pipeline(tmp_path / "weights", tmp_path / "out", **USUAL | options)
    assert not (tmp_path / "out").exists()


def test_qwens_pipeline_for_editing_is_refused_before_the_export(tmp_path):
    parts = tiny_pipeline("qwen").components
    diffusers.QwenImageEditPipeline(**parts, processor=None).save_pretrained(tmp_path / "weights")
    with pytest.raises(InputError, match="QwenImageEditPipeline, whose text_encoder reads images"):
        trt_fuse.build_pipeline(tmp_path / "weights", tmp_path / "out", **USUAL)


@pytest.mark.slow
@pytest.mark.parametrize("frames", [1, 9])
def test_wan_takes_a_range_of_frames_and_runs_both_transformers(built, frames):
    # The VAE stays in PyTorch, and would make too flat a picture of one frame.
    pipeline, options = swapped(built, "wan22"), {"num_frames": frames, "output_type": "latent"}
    expected = generate(tiny_pipeline("wan22"), **options).numpy()
    assert expected.shape[2] == 1 + frames // 4
    assert_same(generate(pipeline, **options).numpy(), expected)
    assert pipeline.transformer.engine.addresses
    assert pipeline.transformer_2.engine.addresses
    with pytest.raises(InputError, match="'hidden_states' has the shape"):
        generate(pipeline, num_frames=13)


@pytest.mark.slow
def test_another_family_is_refused_even_with_no_model_to_compare(built):
    parts = tiny_pipeline("qwen").components | {"text_encoder": None, "transformer": None}
    with pytest.raises(InputError, match="transformer is a QwenImageTransformer2DModel"):
        trt_fuse.use_engines(diffusers.QwenImagePipeline(**parts), built("wan").engines)


@pytest.mark.slow
def test_wans_vae_is_named_with_the_reason_that_it_stays(built):
    wan = built("wan")
    assert "vae stays in PyTorch: it decodes" in wan.results["transformer"].warnings[-1]
    assert json.loads((wan.engines / "pipeline.json").read_text())["not_built"] == ["vae"]


@pytest.mark.slow
def test_wan_refuses_timesteps_that_differ_between_tokens(built):
    transformer = swapped(built, "wan5b").transformer
    with pytest.raises(InputError, match="can't start from an image"):
        transformer(torch.zeros(1, 4, 1, 4, 4), timestep=torch.tensor([[0, 9, 9, 9]]))


@pytest.mark.slow
def test_sd3_does_without_t5_if_its_tokenizer_is_left_out_and_refuses_to_skip_layers(built):
    sd3, without = built("sd35"), {"text_encoder_3": None, "tokenizer_3": None}
    plain, fast = (
        diffusers.DiffusionPipeline.from_pretrained(sd3.weights, **without) for _ in "ab"
    )
    trt_fuse.use_engines(fast, sd3.engines)
    assert fast.text_encoder_3 is None
    assert_same(generate(fast), generate(plain))
    with pytest.raises(InputError, match="doesn't take skip_layers"):
        generate(fast, skip_guidance_layers=[0], skip_layer_guidance_stop=1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"negative_prompt": " "},
        {"prompt": ["a", "two owls in a barn"], "negative_prompt": ["blur and noise", "fog"]},
        {"prompt": "owl " * 400, "negative_prompt": "blur", "max_sequence_length": 1024},
    ],
    ids=["blank", "padded", "longest"],
)
def test_qwen_takes_prompts_of_any_length_with_true_guidance(built, options):
    actual = generate(swapped(built, "qwen"), **options)
    assert_same(actual, generate(tiny_pipeline("qwen"), **options))
    unguided = generate(tiny_pipeline("qwen"), **options, true_cfg_scale=1)
    assert np.abs(actual - unguided).max() > 10 * TOLERANCE


@pytest.mark.slow
def test_qwens_vae_refuses_a_video(built):
    with pytest.raises(InputError, match="decodes one frame"):
        swapped(built, "qwen").vae.decode(torch.zeros(1, 4, 2, 8, 8))
