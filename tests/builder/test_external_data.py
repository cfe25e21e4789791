"""Weights outside the model file, and past protobuf's 2 GB (NVIDIA/TensorRT issues 2802, 2325)."""

import shutil
import tempfile
from pathlib import Path

import numpy as np
import onnx
import pytest

import trt_fuse
from support.builder_models import each_backend, layer_norm, parse, saved
from trt_fuse.builder.common import open_model
from trt_fuse.graph_passes.io.model_io import read_tensor


@each_backend
def test_fused_into_a_second_folder_and_built_from_a_third(tmp_path, monkeypatch, backend):
    first, second, third = (tmp_path / name for name in ("first", "second größer", "third"))
    for folder in (first, second, third):
        folder.mkdir()
    proto = layer_norm(channels=600)
    gamma = proto.graph.initializer[0].raw_data
    onnx.save(proto, first / "model.onnx", save_as_external_data=True, location="weights")
    monkeypatch.chdir(third)

    trt_fuse.fuse("../first/model.onnx", second / "fused.onnx")
    shutil.rmtree(first)
    assert gamma not in (second / "fused.onnx").read_bytes()
    result = trt_fuse.build(Path("..", second.name, "fused.onnx"), "m.engine", backend=backend)
    assert (len(result.report.fused), result.checks[0].status) == (1, "passed")
    assert gamma in (third / "m.engine").read_bytes()


@pytest.fixture
def large_model(tmp_path, monkeypatch):
    """Its weights are inline, and count as large. Temporary files go to `tmp_path`/scratch."""
    monkeypatch.setattr(open_model, "_WORTH_A_FILE_BYTES", 1)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "scratch"))
    return saved(layer_norm(channels=1500), tmp_path)


@each_backend
def test_large_inline_weights_wait_on_disk_and_reach_the_engine(tmp_path, large_model, backend):
    (tmp_path / "scratch").mkdir()
    gamma, beta, _ = (tensor.raw_data for tensor in onnx.load(large_model).graph.initializer)
    with open_model.open_model(large_model) as model:
        assert model.proto.ByteSize() < len(gamma)
        assert read_tensor(model.proto.graph.initializer[1], model.folder).tobytes() == beta
    result = trt_fuse.build(large_model, backend=backend)
    assert (len(result.report.fused), result.checks[0].status) == (1, "passed")
    assert gamma in result.engine.read_bytes()
    assert not list((tmp_path / "scratch").iterdir())


def test_with_no_temporary_folder_the_weights_stay_in_memory(large_model):
    assert trt_fuse.check(large_model).checks[0].status == "passed"


@pytest.mark.slow
def test_a_model_over_2_gb_is_fused_and_checked(tmp_path):
    rows, channels = 2**19 + 2**15, 1024
    proto = parse(
        f"""(int64[2,3] ids) => (float[2,3,{channels}] y) {{
            embedded = Gather(table, ids)
            channels_first = Transpose<perm=[0,2,1]>(embedded)
            active = Relu(channels_first)
            tokens = Transpose<perm=[0,2,1]>(active)
            y = LayerNormalization(tokens, gamma)
        }}""",
        gamma=np.ones(channels, np.float32),
    )
    table = proto.graph.initializer.add(name="table", dims=[rows, channels])
    table.data_type, table.data_location = onnx.TensorProto.FLOAT, onnx.TensorProto.EXTERNAL
    table.external_data.add(key="location", value="table")
    last_row = np.random.default_rng(0).standard_normal(channels, np.float32)
    with (tmp_path / "table").open("wb") as file:
        assert file.seek((rows - 1) * last_row.nbytes) > 2**31
        file.write(last_row.tobytes())
    np.savez(tmp_path / "ids.npz", ids=np.full((2, 3), rows - 1))
    (tmp_path / "out").mkdir()

    try:
        trt_fuse.fuse(saved(proto, tmp_path), tmp_path / "out/fused.onnx")
        (tmp_path / "table").unlink()
        result = trt_fuse.check(tmp_path / "out/fused.onnx", inputs=tmp_path / "ids.npz")
        assert (len(result.report.fused), result.checks[0].status) == (1, "passed")
        with (tmp_path / "out/fused.onnx.data").open("rb") as data:
            data.seek(2**31)
            assert last_row.tobytes() in data.read()
    finally:
        shutil.rmtree(tmp_path / "out")  # pytest keeps the folders of its last runs
