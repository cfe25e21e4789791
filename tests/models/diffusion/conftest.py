import functools

import pytest

from support.pipeline_engines import OnnxRuntimeEngine, build_with_models
from support.tiny_pipelines import tiny_pipeline
from trt_fuse.models.diffusion import swap


@pytest.fixture(autouse=True)
def onnx_runtime_for_engines(monkeypatch):
    monkeypatch.setattr(swap, "Engine", OnnxRuntimeEngine)


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    """Builds a kind of tiny pipeline once for each set of options."""

    @functools.cache
    def build_once(kind, **options):
        sizes = {"frames": "1:5:9"} if kind.startswith("wan") else {}
        root = tmp_path_factory.mktemp(kind)
        return build_with_models(tiny_pipeline(kind), root, **sizes | options)

    return build_once
