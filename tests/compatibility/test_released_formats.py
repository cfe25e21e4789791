"""What earlier versions wrote must still open. write_samples.py wrote the files."""

import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import trt_fuse
from trt_fuse.builder.artifacts.record import read_record
from trt_fuse.builder.cache.settings import cache_folder
from trt_fuse.builder.cache.store import open_cache
from trt_fuse.builder.runtime.provenance import read_provenance
from trt_fuse.plugins.host import Layer, TensorSpec

HERE = Path(__file__).parent
RELEASE = HERE / "0.1.0"
# Each op's input shapes, and its output's.
SITES = {
    "TransposeLayerNorm": ([(4, 8, 2, 3), (8,), (8,)], (4, 2, 3, 8)),
    "GroupNorm": ([(4, 8, 2, 3), (8,), (8,)], (4, 8, 2, 3)),
    "AddLayerNorm": ([(4, 8), (4, 8), (8,), (8,)], (4, 8)),
    "GeGLU": ([(4, 8)], (4, 4)),
    "SoftmaxCrossEntropy": ([(4, 8), (4,)], (1,)),
}


def test_a_fused_model_expands_to_what_its_original_computes(tmp_path):
    trt_fuse.expand(RELEASE / "fused.onnx", tmp_path / "plain.onnx")
    rng = np.random.default_rng(0)
    shapes = {"image": (4, 8, 2, 3), "rows": (4, 8), "residual": (4, 8)}
    feed = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    feed["labels"] = np.array([0, 3, 7, 1])  # 3 is ignored
    expected, actual = (
        onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"]).run(None, feed)
        for path in (RELEASE / "original.onnx", tmp_path / "plain.onnx")
    )
    for ours, theirs in zip(actual, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("op", SITES)
def test_todays_plugin_takes_the_fields_of_a_fused_node(op):
    (node,) = (node for node in onnx.load(RELEASE / "fused.onnx").graph.node if node.op_type == op)
    values = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
    fields = {
        name: value.decode() if isinstance(value, bytes) else value
        for name, value in values.items()
        if not name.startswith("plugin_")
    }
    shapes, output = SITES[op]
    inputs = [
        TensorSpec(shape, np.dtype("int64" if name == "labels" else "float32"))
        for name, shape in zip(node.input, shapes, strict=True)
    ]
    assert [spec.shape for spec in Layer(op, fields, inputs).outputs] == [output]


@pytest.mark.rtx
def test_a_fused_model_builds(tmp_path):
    engine = tmp_path / "model.engine"
    result = trt_fuse.build(RELEASE / "fused.onnx", engine, opt_shapes="labels:2", backend="rtx")
    assert (len(result.report.fused), result.checks[0].status) == (len(SITES), "passed")


def test_a_record_describes_its_engine(tmp_path):
    """The plan itself is NVIDIA's format, so a few bytes and their digest take its place."""
    engine, record = tmp_path / "model.engine", json.loads((RELEASE / "record.json").read_text())
    engine.write_bytes(b"vtrt")
    record["engine_sha256"] = hashlib.sha256(b"vtrt").hexdigest()
    (tmp_path / "model.engine.json").write_text(json.dumps(record))

    origin = read_record(engine)
    assert (origin.backend, origin.precision.precision) == ("rtx", "fp16")
    assert len(origin.fusions.enabled) == 5
    assert (origin.profile.min["rows"], origin.profile.max["rows"]) == ((1, 8), (4, 8))
    assert [b.name for b in origin.bindings if b.is_input] == list(origin.profile.opt)
    assert read_provenance(engine).version == "1.7.1.116"


def test_a_cache_entry_of_format_1_is_a_hit():
    shutil.copytree(HERE / "cache_format_1", cache_folder())
    description = {"text": "naïve", "sizes": [1, 2.5], "nested": {"on": True, "off": None}}
    with open_cache().entry("sample", description, lambda _: pytest.fail("a miss")) as entry:
        assert (entry.folder / "code").read_text() == "compiled\n"
        assert (entry.folder / "more/notes").read_text() == "nested\n"
