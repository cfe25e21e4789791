"""The run in PyTorch that gives the checks and the FP8 calibration their inputs."""

import numpy as np
import pytest

from support.tiny_pipelines import tiny_controlnet, tiny_pipeline
from trt_fuse.models.diffusion.controlnet_sources import with_controlnets
from trt_fuse.models.diffusion.sizes import resolve_sizes
from trt_fuse.models.diffusion.source import find_source

pytest.importorskip("diffusers", reason="the diffusion extra is not installed")


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["sd15", "sdxl", "flux", "sd3", "wan", "qwen"])
def test_the_gpu_records_what_the_cpu_does(tmp_path, monkeypatch, kind):
    from trt_fuse.models.diffusion import recording

    tiny_pipeline(kind).save_pretrained(tmp_path / "pipeline")
    source = find_source(str(tmp_path / "pipeline"), None, lambda *_: None)
    if kind in ("sd15", "flux"):
        tiny_controlnet(kind).save_pretrained(tmp_path / "net")
        source = with_controlnets(source, tmp_path / "net", lambda *_: None)
    sizes = resolve_sizes(source, 1, 32, 32, None)
    dtypes = dict.fromkeys(source.parts, "float32")

    def record(device):
        loaded = []
        feeds = recording.record_inputs(
            source, sizes, dtypes, on_load=lambda _, model: loaded.append(model)
        )
        assert {model.device.type for model in loaded} == {device}
        return [x for calls in feeds.values() for call in calls for x in call.values()]

    on_gpu = record("cuda")
    monkeypatch.setattr(recording, "fits_on_gpu", lambda _: False)
    for actual, expected in zip(on_gpu, record("cpu"), strict=True):
        scale = np.abs(expected).max(initial=0)
        np.testing.assert_allclose(actual, expected, atol=0.01 * scale)  # convolutions use TF32
