"""Builds tiny pipelines, and compares their images with plain diffusers'.

The plans are real but need a GPU, so ONNX Runtime runs the models that they were built from.
"""

from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest

import trt_fuse
from trt_fuse.builder.artifacts.record import read_record
from trt_fuse.builder.common.signature import model_inputs
from trt_fuse.builder.common.user_inputs import read_inputs
from trt_fuse.builder.options import FuseKeywords
from trt_fuse.builder.parallel.builds import ParallelBuilder
from trt_fuse.builder.runtime.arguments import choose_profile, input_views
from trt_fuse.builder.runtime.plan import Input
from trt_fuse.builder.trt.profiles import Ranges
from trt_fuse.graph_passes.io.model_io import load_model

TOLERANCE = 1e-4  # of pixels from 0 to 1
SIZES = {"batch": (1, 1, 2), "height": "16:32:48", "width": "16:32:48"}
_ALL_FUSIONS = {"fusions": "all", "check": False}  # the build checks them


class OnnxRuntimeEngine:
    """Has Engine's checks of its arguments, with the profile that the plan was built for."""

    def __init__(self, path, **engine_options):
        self.engine_options = engine_options
        model, profile = path.with_suffix(".onnx"), read_record(path).profile
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # each session's idle threads would spin
        self.session = onnxruntime.InferenceSession(model, options)
        self.inputs = {
            i.name: Input(i.dtype, profile.min[i.name], profile.max[i.name])
            for i in model_inputs(load_model(model).proto.graph)
        }
        self.profiles = [Ranges.of(profile)]
        self.outputs = [output.name for output in self.session.get_outputs()]
        self.addresses = []
        self.is_closed = False

    def close(self):
        self.is_closed = True

    def run(self, arrays):
        assert not self.is_closed
        views = input_views(arrays, self.inputs)
        choose_profile(self.profiles, {name: view.shape for name, view in views.items()}, {})
        self.addresses.append({name: view.address for name, view in views.items()})
        results = self.session.run(None, {name: view.owner for name, view in views.items()})
        return dict(zip(self.outputs, results, strict=True))


def build_with_models(pipeline, root, **options):
    """Saves and builds a pipeline. Beside each engine is its model, fused and expanded."""
    weights, engines, feeds = root / "weights", root / "engines", {}
    pipeline.save_pretrained(weights)

    def keep_and_build(builder, requests, *others):
        for request in requests:
            own = {name: getattr(request.options, name) for name in FuseKeywords.__annotations__}
            trt_fuse.fuse(request.model, root / "fused.onnx", **own | _ALL_FUSIONS)
            trt_fuse.expand(root / "fused.onnx", engines / f"{request.name}.onnx")
            if own["inputs"]:
                inputs = model_inputs(load_model(request.model).proto.graph)
                feeds[request.name] = read_inputs(own["inputs"], inputs)
        return run(builder, requests, *others)

    run = ParallelBuilder.run
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ParallelBuilder, "run", keep_and_build)
        results = trt_fuse.build_pipeline(weights, engines, **{"backend": "rtx"} | SIZES | options)
    return SimpleNamespace(weights=weights, engines=engines, results=results, feeds=feeds)


def images(pipeline, prompt="a red fox", seed=0, **options):
    """Returns the images, or the videos."""
    import torch

    generator = torch.Generator().manual_seed(seed)
    options = {"num_inference_steps": 4, "output_type": "np"} | options
    return pipeline(prompt, generator=generator, return_dict=False, **options)[0]


def assert_same(actual, expected, tolerance=TOLERANCE):
    assert expected.std() > 0.05  # a flat image would agree with anything
    print(f"largest difference: {np.abs(actual - expected).max():.1e}")
    np.testing.assert_allclose(actual, expected, atol=tolerance, rtol=0, strict=True)
