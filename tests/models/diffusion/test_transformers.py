"""The families of diffusion transformers, on their engines."""

import numpy as np
import pytest

import trt_fuse
from support.pipeline_engines import TOLERANCE, assert_same, images
from support.tiny_pipelines import tiny_pipeline
from trt_fuse import InputError
from trt_fuse.builder.artifacts.record import read_record

REASON = "the diffusion extra is not installed (scripts/setup diffusion)"
torch = pytest.importorskip("torch", reason=REASON)
diffusers = pytest.importorskip("diffusers", reason=REASON)

pytestmark = pytest.mark.rtx

# Each takes a minute or so to build, so by default only FLUX is built.
every_kind = pytest.mark.parametrize("kind", ["flux"])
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
    difference = generate(swapped(built, kind), prompt="two owls") - generate(tiny_pipeline(kind))
    assert np.abs(difference).max() > 10 * TOLERANCE


@every_kind
def test_the_replaced_parts_need_not_be_loaded(built, kind):
    left_out = {part.removesuffix("_decoder"): None for part in built(kind).results}
    pipeline = diffusers.DiffusionPipeline.from_pretrained(built(kind).weights, **left_out)
    trt_fuse.use_engines(pipeline, built(kind).engines)
    assert_same(generate(pipeline.to("cpu")), generate(tiny_pipeline(kind)))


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
