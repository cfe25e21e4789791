"""Engines with plugins: built by full TensorRT, serialized, and loaded again in a new process."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pytest

import trt_fuse
from support.builder_models import layer_norm, loss, saved
from trt_fuse import CheckError
from trt_fuse.models import language_model, unet

pytestmark = pytest.mark.tensorrt

# As a deployment would: TensorRT's own API, and the library's path.
LOAD = """
import sys, tensorrt as trt
runtime = trt.Runtime(trt.Logger(trt.Logger.INTERNAL_ERROR))
for library in sys.argv[2:]:
    trt.get_plugin_registry().load_library(library)
engine = runtime.deserialize_cuda_engine(open(sys.argv[1], "rb").read())
print("refused" if engine is None else "loaded")
"""

MODELS = {
    "FP32 norm": (layer_norm(), 1, ()),
    "FP16 norm": (layer_norm("float16", "n"), 1, ("x:1x12x3x5", "x:2x12x3x5", "x:9x12x3x5")),
    "BF16 norm": (layer_norm("bfloat16"), 1, ()),
    "FP32 loss": (loss(batch="n"), 1, ("labels:1", "labels:10", "labels:70000")),
    "FP16 loss": (loss("float16", "int32"), 1, ()),
    "UNet": (unet(dynamic=True), 37, ("sample:1x4x8x8", "sample:2x4x16x16", "sample:3x4x24x16")),
    "language model": (
        language_model(dynamic=True),
        5,
        ("labels:1x2", "labels:2x16", "labels:3x40"),
    ),
}


def load_in_a_new_process(engine, *libraries):
    command = [sys.executable, "-c", LOAD, engine, *libraries]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()[-1]


@pytest.mark.parametrize(("proto", "sites", "shapes"), MODELS.values(), ids=MODELS)
def test_an_engine_with_plugins_passes_every_check(tmp_path, proto, sites, shapes):
    model = saved(proto, tmp_path)
    profile = dict(zip(("min_shapes", "opt_shapes", "max_shapes"), shapes, strict=False))
    built = trt_fuse.build(model, backend="tensorrt", fusions="all", **profile)
    assert len(built.plugin_layers) == len(built.report.fused) == sites
    assert [check.status for check in built.checks] == ["passed"] * 3
    assert [check.status for check in trt_fuse.check(model, built.engine).checks] == ["passed"] * 3


def test_the_plan_needs_the_plugin_library_and_nothing_else_of_ours(tmp_path):
    engine = trt_fuse.build(saved(layer_norm(), tmp_path), backend="tensorrt", fusions="all").engine
    assert load_in_a_new_process(engine) == "refused"
    assert load_in_a_new_process(engine, trt_fuse.plugin_path()) == "loaded"


def test_an_engine_with_no_fusions_needs_no_library(tmp_path):
    built = trt_fuse.build(saved(loss(), tmp_path), backend="tensorrt", fusions="none")
    assert (built.plugin_layers, built.checks[2].status) == ((), "passed")
    assert load_in_a_new_process(built.engine) == "loaded"


def test_an_engine_from_other_weights_fails_the_check(tmp_path):
    engine = trt_fuse.build(saved(unet(seed=1), tmp_path), backend="tensorrt").engine
    onnx.save(unet(seed=2), tmp_path / "other.onnx")
    with pytest.raises(CheckError, match=r"^The engine check failed: output 'out_sample'"):
        trt_fuse.check(tmp_path / "other.onnx", engine)


@pytest.mark.parametrize("precision", [None, "fp16", "bf16"])
def test_the_engine_that_is_kept_was_timed_against_the_stock_one(tmp_path, precision):
    built = trt_fuse.build(saved(unet(), tmp_path), backend="tensorrt", precision=precision)
    stock, *others = json.loads((tmp_path / "model.engine.json").read_text())["candidates"]
    assert stock["fusions"] == [] and others
    assert all(c["failure"] is None and c["latency_ms"] > 0 for c in (stock, *others))
    (kept,) = (c for c in (stock, *others) if c["chosen"])
    assert kept["speedup"] >= 1
    assert bool(built.plugin_layers) == bool(kept["fusions"])
    assert built.checks[2].status == "passed"


def test_an_input_that_decides_a_shape_lives_through_the_timing(tmp_path):
    proto = layer_norm()
    proto.graph.input.append(onnx.helper.make_tensor_value_info("s", onnx.TensorProto.INT64, [2]))
    proto.graph.node.append(onnx.helper.make_node("Reshape", ["y", "s"], ["z"]))
    proto.graph.output.append(onnx.helper.make_tensor_value_info("z", 1, [None, None]))
    np.savez(tmp_path / "inputs.npz", x=np.random.default_rng(0).random((2, 12, 3, 5)), s=[30, 12])
    built = trt_fuse.build(
        saved(proto, tmp_path), backend="tensorrt", inputs=tmp_path / "inputs.npz"
    )
    assert [candidate.failure for candidate in built.candidates] == [None, None]
