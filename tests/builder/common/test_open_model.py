"""Large inline weights wait in a temporary file, however they are spelled, and come back inline."""

import numpy as np
import onnx
import pytest

import trt_fuse
from support.builder_models import each_backend, parse, saved
from support.narrow_runs import run
from trt_fuse.builder.common import open_model
from trt_fuse.graph_passes.io.external_data import is_external
from trt_fuse.graph_passes.io.proto_walk import all_tensors

WEIGHTS = np.random.default_rng(0).standard_normal((4, 64, 64), np.float32) / 8


@pytest.fixture
def model(tmp_path, monkeypatch):
    """Has a weight in each of: raw_data, float_data, a Constant node, and one in a subgraph."""
    monkeypatch.setattr(open_model, "_WORTH_A_FILE_BYTES", 1)
    graph = """(float[64,64] x, bool c) => (float[64,64] y) {
        k = Constant<value=float {0}>()
        a = MatMul(x, raw) b = MatMul(a, listed) d = MatMul(b, k)
        y = If(c) <
            then_branch = yes () => (float[64,64] p) {
                inner = Constant<value=float {0}>() p = MatMul(d, inner) },
            else_branch = no () => (float[64,64] q) { q = Neg(d) }>
    }"""
    proto = parse(graph, raw=WEIGHTS[0])
    listed = onnx.helper.make_tensor("listed", onnx.TensorProto.FLOAT, (64, 64), WEIGHTS[1])
    proto.graph.initializer.append(listed)
    for tensor, values in zip(list(all_tensors(proto))[2:], WEIGHTS[2:], strict=True):
        tensor.CopyFrom(onnx.numpy_helper.from_array(values))
    return saved(proto, tmp_path)


def test_every_weight_leaves_memory(model):
    with open_model.open_model(model) as opened:
        assert [is_external(tensor) for tensor in all_tensors(opened.proto)] == [True] * 4


@pytest.mark.parametrize(("precision", "atol"), [(None, 0), ("fp16", 0.02)])
def test_fuse_writes_them_inline_again(model, tmp_path, precision, atol):
    output = tmp_path / "out.onnx"
    result = trt_fuse.fuse(model, output, precision=precision)
    assert all("bodies" in warning for warning in result.warnings)
    assert sorted(tmp_path.iterdir()) == [model, output]
    feed = {"x": WEIGHTS[0] * 8, "c": np.array(True)}
    got, expected = (run(onnx.load(path), feed)["y"] for path in (output, model))
    np.testing.assert_allclose(got, expected, rtol=0, atol=atol, strict=True)


@each_backend
def test_tensorrt_finds_them(model, backend):
    assert trt_fuse.build(model, backend=backend).checks[0].status == "passed"
