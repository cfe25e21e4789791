"""The Engine with full TensorRT behind it."""

import hashlib
import json

import numpy as np
import onnx
import onnxruntime
import pytest

import trt_fuse
from support.builder_models import saved
from trt_fuse import InputError
from trt_fuse.models import unet

pytestmark = pytest.mark.tensorrt


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    model = saved(unet(dynamic=True), tmp_path_factory.mktemp("unet"))
    shapes = {"min_shapes": "sample:1x4x8x8", "opt_shapes": "sample:2x4x16x16"}
    return model, trt_fuse.build(model, backend="tensorrt", fusions="all", **shapes)


def random_inputs(engine, level, seed):
    random = np.random.default_rng(seed)
    return {
        name: random.standard_normal(getattr(spec, level)).astype(spec.dtype)
        for name, spec in engine.inputs.items()
    }


@pytest.mark.filterwarnings("error:The engine can't be captured")
@pytest.mark.parametrize("cuda_graphs", [True, False])
def test_a_plan_with_plugins_agrees_with_onnx_runtime(built, cuda_graphs):
    model, result = built
    assert result.plugin_layers
    reference = onnxruntime.InferenceSession(model)
    with trt_fuse.Engine(result.engine, cuda_graphs=cuda_graphs) as engine:
        assert engine.inputs["sample"].max_shape == (2, 4, 16, 16)
        for seed, level in enumerate(["min_shape"] * 3 + ["max_shape"] * 3 + ["min_shape"]):
            inputs = random_inputs(engine, level, seed)
            (expected,) = reference.run(["out_sample"], inputs)
            tolerance = 1e-2 * np.abs(expected).max()  # TF32
            np.testing.assert_allclose(engine.run(inputs)["out_sample"], expected, atol=tolerance)


def test_engines_that_share_scratch_memory_give_what_one_alone_does(built):
    alone, *sharing = (
        trt_fuse.Engine(built[1].engine, shared_scratch=on) for on in (False, True, True)
    )
    for seed, engine in enumerate(sharing * 3):
        inputs = random_inputs(engine, "max_shape", seed)
        np.testing.assert_array_equal(*(e.run(inputs)["out_sample"] for e in (engine, alone)))


def test_inputs_that_disagree_on_the_batch_are_refused(built):
    with trt_fuse.Engine(built[1].engine) as engine:
        small, large = (random_inputs(engine, level, 0) for level in ("min_shape", "max_shape"))
        with pytest.raises(InputError, match=r"doesn't take .*sample:2x4x16x16"):
            engine.run(small | {"sample": large["sample"]})
        assert engine.run(small)["out_sample"].shape == (1, 4, 8, 8)


def test_an_input_may_decide_a_shape(tmp_path):
    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 17]>'
        "g (float[6] x, int64[2] shape) => (float[a, b] y) { y = Reshape(x, shape) }"
    )
    inputs = {"x": np.arange(6, dtype=np.float32), "shape": np.array([2, 3])}
    np.savez(tmp_path / "inputs.npz", **inputs)
    plan = trt_fuse.build(
        saved(model, tmp_path), backend="tensorrt", inputs=tmp_path / "inputs.npz"
    ).engine
    with trt_fuse.Engine(plan) as engine:
        assert engine.run(inputs)["y"].tolist() == [[0, 1, 2], [3, 4, 5]]


def test_an_engine_with_every_control_switches_profiles_and_streams(tmp_path):
    model = saved(unet(dynamic=True), tmp_path)
    profiles = [{"opt": "sample:1x4x8x8"}, {"opt": "sample:2x4x16x16"}]
    names = ("weight_streaming", "hardware_compatible", "version_compatible", "refittable")
    options = {"workspace": "1GB", "optimization_level": 1, **dict.fromkeys(names, True)}
    result = trt_fuse.build(model, backend="tensorrt", fusions="all", profiles=profiles, **options)
    assert result.checks[2].status == "passed"
    reference, random = onnxruntime.InferenceSession(model), np.random.default_rng(0)
    with trt_fuse.Engine(result.engine, allow_host_code=True, weight_streaming_budget=0) as engine:
        for index in (1, 1, 1, 0, 1):
            inputs = {
                name: random.standard_normal(opt).astype(engine.inputs[name].dtype)
                for name, (_, opt, _) in engine.profiles[index].shapes.items()
            }
            (expected,) = reference.run(["out_sample"], inputs)
            tolerance = 1e-2 * np.abs(expected).max()  # TF32
            np.testing.assert_allclose(engine.run(inputs)["out_sample"], expected, atol=tolerance)
            assert engine.active_profile == index


def test_a_plan_from_another_version_is_named(built, tmp_path):
    source, plan = built[1].engine, tmp_path / "old.engine"
    plan.write_bytes(source.read_bytes()[:1000])  # as unreadable as another version's
    record = json.loads(source.with_name(f"{source.name}.json").read_text())
    record["engine_sha256"] = hashlib.sha256(plan.read_bytes()).hexdigest()
    record["versions"]["tensorrt"] = "10.0.1"
    (tmp_path / "old.engine.json").write_text(json.dumps(record))
    with pytest.raises(InputError, match=r"built by TensorRT 10\.0\.1, and this is"):
        trt_fuse.Engine(plan)
