import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper

from trt_fuse.graph_passes.io.model_io import Model, save_model

TABLES = 3
TABLE_BYTES = 720 << 20  # 2.1 GiB in all

COPY_AND_PRINT_PEAK_KIB = """
import pathlib, re, sys
from trt_fuse.graph_passes.io.model_io import load_model, save_model
save_model(load_model(pathlib.Path(sys.argv[1])), pathlib.Path(sys.argv[2]))
print(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])
"""


def lookup_model():
    """Reads one entry from each of its tables, which hold consecutive numbers."""
    count = TABLE_BYTES // 4
    graph = helper.make_graph(
        [helper.make_node("Gather", [f"table{i}", "index"], [f"y{i}"]) for i in range(TABLES)],
        "lookup",
        [helper.make_tensor_value_info("index", onnx.TensorProto.INT64, [2])],
        [
            helper.make_tensor_value_info(f"y{i}", onnx.TensorProto.INT32, [2])
            for i in range(TABLES)
        ],
    )
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 18)])
    for i in range(TABLES):
        table = model.graph.initializer.add(name=f"table{i}", dims=[count])
        table.data_type = onnx.TensorProto.INT32
        table.raw_data = np.arange(i * count, (i + 1) * count, dtype=np.int32).tobytes()
    return model


@pytest.mark.slow
def test_is_saved_with_external_data_and_copied_without_being_held_in_memory(tmp_path):
    first, second = tmp_path / "first.onnx", tmp_path / "second.onnx"
    try:
        save_model(Model(lookup_model(), tmp_path), first)
        command = [sys.executable, "-c", COPY_AND_PRINT_PEAK_KIB, first, second]
        assert int(subprocess.check_output(command)) << 10 < TABLE_BYTES
        (tmp_path / "first.onnx.data").unlink()

        assert (tmp_path / "second.onnx.data").stat().st_size == TABLES * TABLE_BYTES > 2**31
        ends = onnxruntime.InferenceSession(second).run(None, {"index": np.array([0, -1])})
        count = TABLE_BYTES // 4
        assert np.array_equal(ends, [[i * count, (i + 1) * count - 1] for i in range(TABLES)])
    finally:
        for data in tmp_path.glob("*.data"):  # pytest keeps its last three temporary folders
            data.unlink()
