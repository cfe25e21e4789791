"""What commit 4971ec9 wrote still opens, whole. write_4971ec9.py wrote the files."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import trt_fuse
from support.public_api import run_command
from trt_fuse.plugins.host import Layer, TensorSpec

RELEASE = Path(__file__).parent / "4971ec9"
LAYERS = json.loads((RELEASE / "plugin_fields.json").read_text())
REPORT = json.loads((RELEASE / "report.json").read_text())
OPTIONS = {
    "fusions": "all,softmax,matmul,bmm,transpose,pointwise",
    "kernels": [RELEASE / "kernels.py"],
}


def test_a_model_with_every_op_expands_to_what_its_original_computes(tmp_path):
    trt_fuse.expand(RELEASE / "fused.onnx", tmp_path / "plain.onnx")
    rng, feed = np.random.default_rng(0), {}
    for value in onnx.load(RELEASE / "original.onnx").graph.input:
        tensor = value.type.tensor_type
        values = rng.standard_normal([dim.dim_value or 4 for dim in tensor.shape.dim])
        feed[value.name] = values.astype(onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type))
    feed["labels"] = np.array([0, 3, 7, 1])  # one loss ignores 3
    expected, actual = (
        onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"]).run(None, feed)
        for path in (RELEASE / "original.onnx", tmp_path / "plain.onnx")
    )
    for ours, theirs in zip(actual, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=2e-3, atol=1e-5, strict=True)


def test_it_keeps_every_site_when_it_is_fused_again(tmp_path):
    result = trt_fuse.fuse(RELEASE / "fused.onnx", tmp_path / "again.onnx", **OPTIONS)
    sites = {(site.fusion, site.node) for site in result.report.fused}
    assert sites == {(site["fusion"], site["node"]) for site in REPORT["fused"]}
    assert {node for _, node in sites} == LAYERS.keys()


def specs(tensors):
    return [TensorSpec(tuple(shape), np.dtype(dtype)) for shape, dtype in tensors]


@pytest.mark.parametrize("stored", LAYERS.values(), ids=LAYERS)
def test_a_plugin_loads_the_fields_that_an_engine_holds(stored):
    fields = {
        name: value if isinstance(value, str) else np.dtype(value[1]).type(value[0])
        for name, value in stored["fields"].items()
    }
    layer = Layer(stored["op"], fields, specs(stored["inputs"]))
    assert layer.outputs == specs(stored["outputs"])
    assert layer.serialized_fields.items() >= fields.items()


def test_an_engine_is_checked_as_its_record_says():
    """Nothing here gives the shapes, the fusions, the precision or the outputs."""
    result = trt_fuse.check(RELEASE / "small.onnx", RELEASE / "small.plan")
    assert [site.fusion for site in result.report.fused] == ["add_layernorm"]
    assert (result.conversion.precision, result.checks[0].status) == ("fp16", "passed")
    assert "1 output " in result.checks[0].detail
    assert all(level in result.checks[0].detail for level in ("min", "opt", "max"))


def test_a_pipelines_manifest_gives_each_parts_weights():
    # `use_engines`, its only public reader, needs a GPU.
    from trt_fuse.models.diffusion.manifest import read_parts

    parts = json.loads((RELEASE / "pipeline.json").read_text())["parts"]
    expected = {name: {"weight": tuple(part["weights"]["weight"])} for name, part in parts.items()}
    assert read_parts(RELEASE) == expected


def test_cache_entries_are_listed_and_cleared(cache_home):
    """Our own code is part of an engine's key, so no other version gets a hit from them."""
    shutil.copytree(RELEASE / "cache", cache_home / "trt-fuse")
    status, printed = run_command("cache", "list")
    assert (status, printed.count("small.onnx"), "2 entries" in printed) == (0, 2, True)
    assert "Removed 2 entries" in run_command("cache", "clear")[1]
    assert not list(cache_home.rglob("entry.json"))
