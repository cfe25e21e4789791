import functools

import pytest

from support.pipeline_engines import OnnxRuntimeEngine, build_with_models
from support.tiny_pipelines import tiny_controlnet, tiny_pipeline
from trt_fuse.models.diffusion import swap


@pytest.fixture(autouse=True)
def onnx_runtime_for_engines(monkeypatch):
    monkeypatch.setattr(swap, "Engine", OnnxRuntimeEngine)


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    """Builds a tiny pipeline once for each set of options. With none, SD 1.5 has a ControlNet."""

    @functools.cache
    def build_once(kind, **options):
        sizes = {"frames": "1:5:9"} if kind.startswith("wan") else {}
        root = tmp_path_factory.mktemp(kind)
        if kind == "sd15" and not options:
            options["controlnet"] = root / "canny"
            # Its engine must serve it without the pooling too.
            tiny_controlnet(kind, global_pool_conditions=True).save_pretrained(root / "canny")
        return build_with_models(tiny_pipeline(kind), root, **sizes | options)

    return build_once
