"""`pipeline --precision fp8`."""

import shutil
from dataclasses import replace

import pytest

import trt_fuse
from support.pipeline_engines import build_with_models, images
from support.tiny_pipelines import tiny_pipeline
from trt_fuse.graph_passes.io.model_io import load_model
from trt_fuse.graph_passes.precision.fp8.calibration import noted_peaks
from trt_fuse.models.diffusion import build
from trt_fuse.models.diffusion.manifest import read_entries
from trt_fuse.models.diffusion.onnx_parts import OnnxPart
from trt_fuse.models.diffusion.source import find_source
from trt_fuse.models.diffusion.weight_types import choose_types

REASON = "the diffusion extra is not installed (scripts/setup diffusion)"
torch = pytest.importorskip("torch", reason=REASON)
pytest.importorskip("diffusers", reason=REASON)

TOLERANCE = 0.03  # of the pixels' standard deviation
SIZE = {"height": 32, "width": 32}


@pytest.mark.parametrize(
    ("kind", "dtype", "expected"),
    [
        ("sdxl", "float32", {"unet": "fp8", "vae_decoder": "bf16", "text_encoder": "fp16"}),
        ("flux", "bfloat16", {"transformer": "fp8", "vae_decoder": None, "text_encoder": None}),
    ],
)
def test_only_the_denoiser_is_quantized(tmp_path, kind, dtype, expected):
    tiny_pipeline(kind).to(getattr(torch, dtype)).save_pretrained(tmp_path)
    source = find_source(str(tmp_path), None, lambda *_: None)
    types = {part.name: choose_types(source, part, "fp8") for part in source.parts}
    assert {name: types[name].precision for name in expected} == expected
    assert {own.export for own in types.values()} == {dtype}


def error_of(actual, expected):
    return (actual - expected).std() / expected.std()


@pytest.mark.rtx
def test_a_lora_acts_on_an_fp8_denoiser(built, tmp_path, monkeypatch):
    """Builds from the models that the plain build kept, since exporting takes a minute."""
    pytest.importorskip("peft")
    plain, ours, theirs = built("flux"), tiny_pipeline("flux"), tiny_pipeline("flux")
    models = {
        part.name: OnnxPart(plain.engines / f"{part.name}.onnx", entry, None, ())
        for part, entry in read_entries(plain.engines).items()
    }
    copy = shutil.copytree(plain.engines, tmp_path / "models") / "transformer.onnx"
    feeds = plain.feeds["transformer"]
    models["transformer"] = replace(models["transformer"], path=copy, precision="fp8", feeds=feeds)
    monkeypatch.setattr(build, "onnx_parts", lambda *_: models)
    fp8 = build_with_models(ours, tmp_path, lora_rank=4, check=False)
    assert sum(bool(layer.scale) for layer in fp8.results["transformer"].conversion.layers) > 16

    trt_fuse.use_engines(ours, fp8.engines)
    base, layer = images(theirs, **SIZE), "transformer.transformer_blocks.0.attn.to_out.0"
    down, up = torch.randn(2, 4, 32, generator=torch.Generator().manual_seed(0))
    for pipeline in (ours, theirs):
        pipeline.load_lora_weights({f"{layer}.lora_A.weight": down, f"{layer}.lora_B.weight": up.T})
    expected = images(theirs, **SIZE)
    assert error_of(images(ours, **SIZE), expected) < TOLERANCE < error_of(base, expected) / 3


@pytest.mark.slow
@pytest.mark.rtx
@pytest.mark.parametrize(("kind", "denoiser"), [("flux", "transformer"), ("sd15", "unet")])
def test_the_scales_cover_real_steps_and_the_images_stay_close(built, kind, denoiser):
    fp8, pipeline = built(kind, precision="fp8"), tiny_pipeline(kind)
    result = fp8.results[denoiser]
    assert result.checks[0].status == "passed"
    assert not any("generated" in warning for warning in result.warnings)
    layers = [layer for layer in result.conversion.layers if layer.scale]
    assert len(layers) > 0.8 * len(result.conversion.layers) > 4
    peaks = noted_peaks(load_model(fp8.engines / f"{denoiser}.onnx").proto)
    assert all(layer.scale * 448 >= 2 * peaks[layer.weight] > 0 for layer in layers)

    expected = images(pipeline, "blue whale", seed=5, **SIZE)
    trt_fuse.use_engines(pipeline, fp8.engines)
    assert expected.std() > 0.05
    assert error_of(images(pipeline, "blue whale", seed=5, **SIZE), expected) < TOLERANCE
