"""`pipeline --precision fp8`."""

import pytest

import trt_fuse
from support.pipeline_engines import images
from support.tiny_pipelines import tiny_pipeline
from trt_fuse.graph_passes.io.model_io import load_model
from trt_fuse.graph_passes.precision.fp8.calibration import noted_peaks
from trt_fuse.models.diffusion.source import find_source
from trt_fuse.models.diffusion.weight_types import choose_types
from trt_fuse.plugins.harness.accuracy import relative_error

REASON = "the diffusion extra is not installed (scripts/setup diffusion)"
torch = pytest.importorskip("torch", reason=REASON)
pytest.importorskip("diffusers", reason=REASON)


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


@pytest.mark.slow
@pytest.mark.rtx
def test_the_scales_cover_real_steps_and_the_images_stay_close(built):

    build, pipeline = built("flux", precision="fp8"), tiny_pipeline("flux")
    result = build.results["transformer"]
    assert result.checks[0].status == "passed"
    assert not any("generated" in warning for warning in result.warnings)
    layers = result.conversion.layers
    assert sum(bool(layer.scale) for layer in layers) > 0.8 * len(layers) > 16
    peaks = noted_peaks(load_model(build.engines / "transformer.onnx").proto)
    assert all(layer.scale * 448 >= 2 * peaks[layer.weight] > 0 for layer in layers if layer.scale)

    expected = images(pipeline, "blue whale", seed=5)
    trt_fuse.use_engines(pipeline, build.engines)
    actual = images(pipeline, "blue whale", seed=5)
    error = relative_error(actual - expected.mean(), expected - expected.mean())
    print(f"RMS error: {error:.3f} of the standard deviation")
    assert expected.std() > 0.05 and error < 0.02
