"""diffusers' ControlNet pipelines on engines, against the same calls without them."""

import functools
import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest

import trt_fuse
from support.pipeline_engines import (
    TOLERANCE,
    OnnxRuntimeEngine,
    assert_same,
    build_with_models,
    images,
)
from support.public_api import run_command
from support.tiny_pipelines import tiny_controlnet, tiny_pipeline, with_controlnet
from trt_fuse import InputError
from trt_fuse.builder.artifacts.record import read_record
from trt_fuse.models.diffusion import swap
from trt_fuse.models.diffusion.controlnet_sources import with_controlnets
from trt_fuse.models.diffusion.source import find_source

REASON = "the diffusion extra is not installed (scripts/setup diffusion)"
torch = pytest.importorskip("torch", reason=REASON)
diffusers = pytest.importorskip("diffusers", reason=REASON)

pytestmark = pytest.mark.rtx

FP8_TOLERANCE = 0.03  # of the pixels' standard deviation
# Three blocks tell the two rules for sharing two residuals apart.
DENOISERS = {"sd15": {}, "sdxl": {}, "flux": {"num_layers": 3, "num_single_layers": 3}}
CONTROLNETS = {
    "sd15": [{}, {"controlnet_conditioning_channel_order": "bgr"}],
    "sdxl": [{}, {"down_block_types": ("DownBlock2D",) * 2, "mid_block_type": "UNetMidBlock2D"}],
    "flux": [
        {"num_layers": 2, "num_single_layers": 2, "num_mode": 3},
        {"num_layers": 1, "num_single_layers": 0},
        # As XLabs' are. Its image is read at 16 pixels to a token, and the tiny VAE's at 4.
        {
            "num_layers": 2,
            "num_single_layers": 0,
            "conditioning_embedding_channels": 4,
            "patch_size": 2,
        },
    ],
}


def controlnet_of(kind, index):
    return tiny_controlnet(kind, seed=1 + index, **CONTROLNETS[kind][index])


def controlled(kind, which):
    """`which` is the index of a ControlNet, or a list of them."""
    make = functools.partial(controlnet_of, kind)
    controlnet = make(which) if isinstance(which, int) else [*map(make, which)]
    return with_controlnet(tiny_pipeline(kind, **DENOISERS[kind]), controlnet)


def draw(pipeline, count=None, height=32, width=32, **options):
    """Draws from `count` control images, or by default from one for each ControlNet."""
    count = count or len(getattr(pipeline.controlnet, "nets", ()))
    noise = torch.rand(count or 1, 1, 3, height, width, generator=torch.Generator().manual_seed(0))
    name = "control_image" if hasattr(pipeline, "transformer") else "image"
    options[name] = list(noise) if count else noise[0]
    return images(pipeline, height=height, width=width, **options)


def assert_same_with_engines(pipeline, engines, **options):
    expected = draw(pipeline, **options)
    scale = options.get("controlnet_conditioning_scale", 1.0)
    if isinstance(scale, list):  # each ControlNet must count
        scales = [[*scale[:i], 0.0, *scale[i + 1 :]] for i in range(len(scale))]
    for without in scales if isinstance(scale, list) else [0.0]:
        other = draw(pipeline, **options | {"controlnet_conditioning_scale": without})
        assert np.abs(other - expected).max() > 100 * TOLERANCE
    trt_fuse.use_engines(pipeline, engines)
    assert_same(draw(pipeline, **options), expected)


# SD 1.5 with one ControlNet, which other tests have built already.


@pytest.mark.parametrize(
    ("which", "options"),
    [
        (0, {}),
        (0, {"guess_mode": True, "controlnet_conditioning_scale": 0.7, "height": 16, "width": 48}),
        (0, {"control_guidance_start": 0.25, "control_guidance_end": 0.75, "guidance_scale": 1}),
        ([0, 0], {"controlnet_conditioning_scale": [0.5, 1.5], "prompt": ["a fox", "two owls"]}),
    ],
    ids=["usual", "guess", "some steps", "twice"],
)
def test_a_controlnet_gives_diffusers_image(built, which, options):
    pipeline = controlled("sd15", which)
    assert_same_with_engines(pipeline, built("sd15").engines, **options)
    assert sum(parameter.numel() for parameter in pipeline.controlnet.parameters()) == 0
    assert pipeline.unet.engine.addresses == [pipeline.unet.engine.addresses[0]] * 4


def test_pooling_follows_the_loaded_controlnet(built):
    pooled = tiny_controlnet("sd15", global_pool_conditions=True)
    assert_same_with_engines(with_controlnet(tiny_pipeline("sd15"), pooled), built("sd15").engines)


def test_the_checks_see_residuals_and_a_plain_pipeline_passes_one_row_of_each(built):
    sd15, pipeline = built("sd15"), tiny_pipeline("sd15")
    assert sd15.results["controlnet"].checks[0].status == "passed"
    assert not sd15.results["controlnet"].warnings
    names = [f"residual_{index}" for index in range(5)]
    for feed, own in zip(sd15.feeds["unet"], sd15.feeds["controlnet"], strict=True):
        assert all(feed[name].std() > 0.05 for name in names)
        assert own["controlnet_cond"].std() > 0.2
        np.testing.assert_array_equal(own["sample"], feed["sample"])
    trt_fuse.use_engines(pipeline, sd15.engines)
    images(pipeline)
    assert [len(pipeline.unet._inputs[name]) for name in names] == [1] * 5


@pytest.mark.parametrize("counts", [(1, 1), (1, 0), (2, 3)])
def test_flux_takes_residuals_though_it_was_built_with_no_controlnet(built, counts):
    plain, fast = tiny_pipeline("flux"), tiny_pipeline("flux")
    trt_fuse.use_engines(fast, built("flux").engines)
    double, single = (list(torch.randn(count, 2, 20, 32)) or None for count in counts)
    arguments = {
        "hidden_states": torch.randn(2, 20, 16),
        "encoder_hidden_states": torch.randn(2, 5, 16),
        "pooled_projections": torch.randn(2, 16),
        "timestep": torch.rand(2),
        "guidance": torch.rand(2),
        "img_ids": torch.rand(20, 3),
        "txt_ids": torch.zeros(5, 3),
        "controlnet_block_samples": double,
        "controlnet_single_block_samples": single,
    }
    with torch.no_grad():
        assert_same(*(p.transformer(**arguments).sample.numpy() for p in (fast, plain)))


def test_a_folders_only_controlnet_need_not_be_loaded(built):
    pipeline = with_controlnet(tiny_pipeline("sd15"), None)
    trt_fuse.use_engines(pipeline, built("sd15").engines)
    as_built = tiny_controlnet("sd15", global_pool_conditions=True)
    assert_same(draw(pipeline.to("cpu")), draw(with_controlnet(tiny_pipeline("sd15"), as_built)))


def test_one_at_a_time_keeps_the_controlnet_beside_the_denoiser(built, monkeypatch):
    loaded, at_once = {}, []

    def load(path, **options):
        loaded[path.stem] = OnnxRuntimeEngine(path, **options)
        at_once.append([name for name, engine in loaded.items() if not engine.is_closed])
        return loaded[path.stem]

    monkeypatch.setattr(swap, "Engine", load)
    pipeline = controlled("sd15", 0)
    trt_fuse.use_engines(pipeline, built("sd15").engines, one_at_a_time=True)
    assert_same(draw(pipeline), draw(controlled("sd15", 0)))
    assert at_once == [["text_encoder"], ["controlnet"], ["controlnet", "unet"], ["vae_decoder"]]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: tiny_controlnet("sd15", seed=9), r"controlnet \(ControlNetModel\) has no .*canny"),
        (lambda: [tiny_controlnet("sd15", seed) for seed in (1, 9)], r"controlnet\.nets\[1\]"),
        (lambda: tiny_controlnet("sd15", controlnet_conditioning_channel_order="bgr"), "no engine"),
    ],
    ids=["other weights", "second of two", "other config"],
)
def test_an_unknown_controlnet_is_refused_by_name(built, make, message):
    pipeline = with_controlnet(tiny_pipeline("sd15"), make())
    before = pipeline.components
    with pytest.raises(InputError, match=message):
        trt_fuse.use_engines(pipeline, built("sd15").engines)
    assert pipeline.components == before


def test_two_engines_that_match_one_controlnet_are_refused(built, tmp_path):
    manifest = json.loads((built("sd15").engines / "pipeline.json").read_text())
    manifest["parts"]["controlnet_1"] = manifest["parts"]["controlnet"] | {"source": "tuned"}
    (tmp_path / "pipeline.json").write_text(json.dumps(manifest))
    with pytest.raises(InputError, match=r"too like both .*canny and tuned"):
        trt_fuse.use_engines(controlled("sd15", 0), tmp_path)
    with pytest.raises(InputError, match="no ControlNet loaded, and the folder has 2"):
        trt_fuse.use_engines(with_controlnet(tiny_pipeline("sd15"), None), tmp_path)


def test_an_older_folder_refuses_a_controlnet_with_the_remedy(built, tmp_path):
    old = shutil.copytree(built("sd15").engines, tmp_path / "old")
    manifest = json.loads((old / "pipeline.json").read_text())
    del manifest["family"], manifest["parts"]["controlnet"]
    (old / "pipeline.json").write_text(json.dumps(manifest))
    with pytest.raises(InputError, match=r"ControlNets are: none.*add it with --controlnet"):
        trt_fuse.use_engines(controlled("sd15", 0), old)

    # A ControlNet may also join after the swap. An older UNet has no inputs for it.
    pipeline = tiny_pipeline("sd15")
    trt_fuse.use_engines(pipeline, old)
    engine = pipeline.unet.engine
    engine.inputs = {name: each for name, each in engine.inputs.items() if "residual" not in name}
    with pytest.raises(InputError, match=r"takes nothing from a ControlNet.*--controlnet"):
        draw(with_controlnet(pipeline, controlnet_of("sd15", 0)))


def test_what_a_controlnets_engine_cannot_honour_is_refused(built):
    pipeline = controlled("sd15", 0)
    trt_fuse.use_engines(pipeline, built("sd15").engines)
    controlnet, latents = pipeline.controlnet, (torch.zeros(1, 4, 8, 8), 1, torch.zeros(1, 16, 16))
    with pytest.raises(InputError, match="controlnet already uses an engine"):
        trt_fuse.use_engines(pipeline, built("sd15").engines)
    with pytest.raises(InputError, match="can't take another attention processor"):
        controlnet.set_attn_processor({})
    with pytest.raises(InputError, match="must be 16 by 16"):
        controlnet(*latents, torch.zeros(1, 3, 16, 18))
    with pytest.raises(InputError, match="doesn't take attention_mask"):
        controlnet(*latents, torch.zeros(1, 3, 16, 16), attention_mask=torch.ones(1, 16))
    down, middle = controlnet(*latents, torch.zeros(1, 3, 16, 16), return_dict=False)
    unet = functools.partial(pipeline.unet, *latents, mid_block_additional_residual=middle)
    with pytest.raises(InputError, match="gave 4 residuals, and the UNet's engine takes 5"):
        unet(down_block_additional_residuals=down[1:])
    with pytest.raises(InputError, match="doesn't fit residual_0"):
        unet(down_block_additional_residuals=down[::-1])


def test_a_t2i_adapter_is_refused(built):
    adapter = diffusers.T2IAdapter(channels=[16, 32], num_res_blocks=1, downscale_factor=2)
    pipeline = diffusers.StableDiffusionAdapterPipeline.from_pipe(
        tiny_pipeline("sd15"), adapter=adapter
    )
    with pytest.raises(InputError, match="can't take the pipeline's T2IAdapter"):
        trt_fuse.use_engines(pipeline, built("sd15").engines)


# What is found and refused before the export.


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def save_once(kind):
        tiny_pipeline(kind).save_pretrained(folder := tmp_path_factory.mktemp(kind))
        return folder

    return save_once


@pytest.mark.parametrize(
    ("kind", "own_kind", "config", "message"),
    [
        ("sd15", "sdxl", {}, "32 for the width of encoder_hidden_states, and the pipeline has 16"),
        ("sd15", "flux", {}, "is FluxControlNetModel, .* take only a ControlNetModel"),
        ("sd15", "sd15", {"layers_per_block": 2}, "for the residuals' channels"),
        ("sd15", "sd15", {"block_out_channels": None}, "no readable list of blocks"),
        ("sd15", "sd15", {"conditioning_embedding_out_channels": [4]}, "1 for the pixels to a"),
        ("sd15", "sd15", {"in_channels": 5}, "5 for in_channels"),
        ("sd15", "sd15", {"num_class_embeds": 3}, "ControlNet .* takes class labels"),
        ("sd15", "sd15", {"_class_name": "T2IAdapter"}, "is T2IAdapter"),
        ("sdxl", "sdxl", {"_class_name": "ControlNetUnionModel"}, "is ControlNetUnionModel"),
        ("flux", "flux", {"num_attention_heads": 4}, "64 for the blocks' width"),
        ("sd3", "sd15", {}, "Stable Diffusion 3 or 3.5 can't take the ControlNet"),
    ],
)
def test_a_controlnet_that_does_not_fit_is_refused_before_the_export(
    saved, tmp_path, kind, own_kind, config, message
):
    tiny_controlnet(own_kind).save_pretrained(tmp_path)
    path = tmp_path / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    with pytest.raises(InputError, match=message):
        trt_fuse.build_pipeline(saved(kind), tmp_path / "out", controlnet=tmp_path)
    assert not (tmp_path / "out").exists()


def test_a_missing_folder_missing_weights_and_an_onnx_pipeline_are_refused(saved, tmp_path):
    build = functools.partial(trt_fuse.build_pipeline, output=tmp_path / "out")
    with pytest.raises(InputError, match=r"There is no folder .*absent"):
        build(saved("sd15"), controlnet=tmp_path / "absent")
    tiny_controlnet("sd15").save_pretrained(tmp_path / "half", variant="fp16")
    with pytest.raises(InputError, match="pass --variant fp16"):
        build(saved("sd15"), controlnet=tmp_path / "half")
    for part in ("text_encoder", "unet", "vae_decoder"):
        (tmp_path / part).mkdir()
        (tmp_path / part / "model.onnx").touch()
    with pytest.raises(InputError, match="holds ONNX models"):
        build(tmp_path, controlnet=tmp_path / "half")


def test_the_command_reads_every_controlnet(saved, tmp_path):
    tiny_controlnet("sd15").save_pretrained(tmp_path / "canny")
    for names in (("canny", "absent"), ("absent", "canny")):
        flags = [f"--controlnet={tmp_path / name}" for name in names]
        status, printed = run_command("pipeline", saved("sd15"), "-o", tmp_path / "out", *flags)
        assert (status, f"There is no folder {tmp_path / 'absent'}" in printed) == (2, True)


def test_a_pipelines_own_controlnets_come_first_and_a_copy_counts_once(tmp_path):
    controlled("sd15", [0, 0, 1]).save_pretrained(tmp_path / "own")
    for name, seed in (("copy", 1), ("new", 9)):
        tiny_controlnet("sd15", seed).save_pretrained(tmp_path / name)
    source = find_source(tmp_path / "own", None, None)
    found = with_controlnets(source, [tmp_path / "copy", tmp_path / "new"], None).controlnets
    assert {name: weights.folder.name for name, weights in found.items()} == {
        "controlnet": "controlnet",
        "controlnet_1": "controlnet_2",
        "controlnet_2": "new",
    }


@pytest.mark.slow
def test_a_hub_name_is_resolved_and_need_not_have_the_variant(saved, tmp_path, monkeypatch):
    """From the hub's cache, offline."""
    repository, commit = tmp_path / "hub/models--tests--canny", "0" * 40
    tiny_controlnet("sd15").save_pretrained(repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    source = find_source(saved("sd15"), "fp16", None)
    found = with_controlnets(source, "tests/canny", lambda *_: None).controlnets
    assert found == {"controlnet": ("tests/canny", repository / "snapshots" / commit, None)}
    with pytest.raises(InputError, match="can't be had from the hub"):
        with_controlnets(source, "tests/absent", lambda *_: None)


# Each family, with several ControlNets.


@pytest.fixture(scope="module")
def added(tmp_path_factory):
    """Builds a pipeline with no ControlNet, and then again with all of its family's."""

    @functools.cache
    def in_its_cache(kind):
        with pytest.MonkeyPatch.context() as patch:
            if kind == "flux":  # a real one doesn't fit in the cache either
                patch.setenv("TRT_FUSE_CACHE_SIZE", "1KB")
            return build_twice(kind)

    def build_twice(kind):
        root, pipeline = tmp_path_factory.mktemp(kind), tiny_pipeline(kind, **DENOISERS[kind])
        first = build_with_models(pipeline, root)
        plans = {part: result.engine.read_bytes() for part, result in first.results.items()}
        folders = [root / f"net{index}" for index in range(len(CONTROLNETS[kind]))]
        for index, folder in enumerate(folders):
            controlnet_of(kind, index).save_pretrained(folder)
        # They come from the pipeline's own folder, from the option, and from both.
        own = {"sd15": [0, 1], "sdxl": 0}.get(kind)
        pipeline = pipeline if own is None else controlled(kind, own)
        given = {"sd15": None, "sdxl": folders[1]}.get(kind, folders)
        second = build_with_models(pipeline, root, controlnet=given)
        return SimpleNamespace(**vars(second), first=first.results, plans=plans)

    return in_its_cache


@pytest.mark.slow
@pytest.mark.parametrize("kind", DENOISERS)
def test_adding_controlnets_rebuilds_nothing_else(added, kind):
    both = added(kind)
    new = ["controlnet", "controlnet_1", "controlnet_2"][: len(CONTROLNETS[kind])]
    assert {part: result.cache for part, result in both.results.items()} == {
        **dict.fromkeys(both.first, "hit"),
        **dict.fromkeys(new, "miss"),
    }
    assert {part: both.results[part].engine.read_bytes() for part in both.first} == both.plans
    assert all(both.results[part].checks[0].status == "passed" for part in both.results)
    assert all(both.results[part].report.fused for part in new)
    assert json.loads((both.engines / "pipeline.json").read_text())["not_built"] == []

    pipeline, size = tiny_pipeline(kind, **DENOISERS[kind]), {"height": 32, "width": 32}
    expected = images(pipeline, **size)
    trt_fuse.use_engines(pipeline, both.engines)
    assert_same(images(pipeline, **size), expected)


TWO = {"controlnet_conditioning_scale": [0.6, 1.3]}
LARGEST = {"prompt": ["a fox", "two owls"], "height": 48, "width": 48}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sd15", "sdxl"])
@pytest.mark.parametrize(
    ("which", "options"),
    [
        (0, LARGEST),
        (1, {"height": 16, "width": 16}),
        ([0, 1], TWO | {"control_guidance_start": [0, 0.25], "control_guidance_end": [0.5, 1]}),
        ([1, 0], TWO | {"guess_mode": True, "height": 24}),
    ],
    ids=["first", "second", "both", "reversed"],
)
def test_a_unets_controlnets_in_any_order(added, kind, which, options):
    assert_same_with_engines(controlled(kind, which), added(kind).engines, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("which", "options"),
    [
        (0, LARGEST | {"control_mode": 2}),
        (1, {"control_guidance_end": 0.5, "height": 16, "max_sequence_length": 24}),
        (1, {"joint_attention_kwargs": {}, "negative_prompt": "blur", "true_cfg_scale": 2}),
        ([0, 1], TWO | {"control_mode": [1, None]}),
        ([1, 0], TWO | {"control_mode": [None, 0]}),
        ([0], TWO | {"count": 2, "control_mode": [0, 2], "control_guidance_end": [1, 1]}),
    ],
    ids=["union", "no single blocks", "true guidance", "both", "reversed", "union twice"],
)
def test_fluxs_controlnets_in_any_order(added, which, options):
    assert_same_with_engines(controlled("flux", which), added("flux").engines, **options)


@pytest.mark.slow
def test_a_flux_controlnet_that_reads_pixels_has_its_residuals_taken_in_turn(added):
    pipeline = controlled("flux", 2)
    # The pipeline sizes its latents by the image, so the image grows on its way in.
    pipeline.controlnet.input_hint_block.register_forward_pre_hook(
        lambda _, inputs: torch.nn.functional.interpolate(inputs[0], scale_factor=4)
    )
    assert_same_with_engines(pipeline, added("flux").engines)


@pytest.mark.slow
@pytest.mark.parametrize("mode", [None, -1, 3])
def test_a_union_refuses_a_mode_that_it_lacks(added, mode):
    pipeline = controlled("flux", 0)
    trt_fuse.use_engines(pipeline, added("flux").engines)
    with pytest.raises(InputError, match="control_mode of 0 to 2"):
        draw(pipeline, control_mode=mode)


@pytest.mark.slow
def test_fluxs_residuals_cost_no_fusion_and_one_row_each_without_a_controlnet(added):
    result = added("flux").results["transformer"]
    fusions = [site.fusion for site in result.report.fused]
    # Four norms in a double block, one in a single block and one at the end.
    assert (fusions.count("adaln"), fusions.count("qk_rope")) == (3 * 4 + 3 + 1, 6)
    smallest = read_record(result.engine).profile.min
    assert smallest["block_residuals"] == smallest["single_block_residuals"] == (1, 32)


@pytest.mark.slow
def test_a_controlnet_that_fails_leaves_the_folder_as_it_was(built, tmp_path):
    folder = shutil.copytree(built("flux").engines, tmp_path / "engines")
    before = {file: file.read_bytes() for file in folder.iterdir()}
    tiny_controlnet("flux").save_pretrained(tmp_path / "cut")
    (tmp_path / "cut/diffusion_pytorch_model.safetensors").write_bytes(b"cut short")
    with pytest.raises(InputError, match=r"Cannot load .*cut"):
        trt_fuse.build_pipeline(
            built("flux").weights, folder, controlnet=tmp_path / "cut", backend="rtx"
        )
    assert {file: file.read_bytes() for file in folder.iterdir()} == before


@pytest.mark.slow
def test_a_controlnet_beside_a_lora_over_fp8_weights(tmp_path):
    pytest.importorskip("peft")
    tiny_controlnet("flux").save_pretrained(tmp_path / "net")
    options = {"controlnet": tmp_path / "net", "precision": "fp8", "lora_rank": 4}
    fp8 = build_with_models(tiny_pipeline("flux"), tmp_path, **options)
    assert all(result.checks[0].status == "passed" for result in fp8.results.values())
    assert sum(bool(layer.scale) for layer in fp8.results["transformer"].conversion.layers) > 16

    ours, theirs = (with_controlnet(tiny_pipeline("flux"), tiny_controlnet("flux")) for _ in "ab")
    trt_fuse.use_engines(ours, fp8.engines)
    no_lora, layer = draw(theirs), "transformer.transformer_blocks.0.attn.to_out.0"
    down, up = torch.randn(2, 4, 32, generator=torch.Generator().manual_seed(0))
    for pipeline in (ours, theirs):
        pipeline.load_lora_weights({f"{layer}.lora_A.weight": down, f"{layer}.lora_B.weight": up.T})
    call = functools.partial(draw, joint_attention_kwargs={"scale": 0.8})
    expected = call(theirs)
    others = call(ours), no_lora, call(theirs, controlnet_conditioning_scale=0.0)
    error, *changes = ((other - expected).std() / expected.std() for other in others)
    print(f"error: {error:.4f}; without the LoRA or the ControlNet: {changes}")
    assert error < FP8_TOLERANCE < min(changes) / 3


@pytest.mark.slow
def test_inpainting_with_a_controlnet_is_calibrated_on_generated_inputs(tmp_path):
    tiny_controlnet("sd15").save_pretrained(tmp_path / "net")
    inpainting = tiny_pipeline("sd15", in_channels=9)
    fp8 = build_with_models(inpainting, tmp_path, controlnet=tmp_path / "net", precision="fp8")
    for part in ("unet", "controlnet"):
        assert fp8.results[part].checks[0].status == "passed"
        assert "doesn't run on a prompt alone" in fp8.results[part].warnings[-1]

    pipeline = diffusers.StableDiffusionControlNetInpaintPipeline.from_pipe(
        inpainting, controlnet=tiny_controlnet("sd15")
    )
    image, control = torch.rand(2, 1, 3, 32, 32)
    options = {"image": image, "control_image": control, "mask_image": image[:, :1]}
    expected = images(pipeline, **options)
    without = images(pipeline, **options, controlnet_conditioning_scale=0.0)
    trt_fuse.use_engines(pipeline, fp8.engines)
    error, change = (
        (x - expected).std() / expected.std() for x in (images(pipeline, **options), without)
    )
    print(f"error: {error:.4f}; without the ControlNet: {change:.4f}")
    assert error < FP8_TOLERANCE < change / 3
