import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper


@pytest.fixture
def model():
    """y = x @ weight + bias, where the weight is big enough to stay on disk and the bias is not."""
    random = np.random.default_rng(0)
    graph = helper.make_graph(
        [
            helper.make_node("MatMul", ["x", "weight"], ["product"]),
            helper.make_node("Add", ["product", "bias"], ["y"]),
        ],
        "affine",
        [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, [1, 20])],
        [helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, [1, 20])],
        [
            numpy_helper.from_array(random.standard_normal((20, 20), np.float32), "weight"),
            numpy_helper.from_array(random.standard_normal(20, np.float32), "bias"),
        ],
    )
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 18)])


@pytest.fixture
def external(model, tmp_path):
    """The path of `model`, written by onnx itself with all of its weights in weights.bin."""
    path = tmp_path / "source" / "model.onnx"
    path.parent.mkdir()
    copy = onnx.load_from_string(model.SerializeToString())
    onnx.save(copy, path, save_as_external_data=True, location="weights.bin", size_threshold=0)
    return path


@pytest.fixture
def files_on_disk(tmp_path):
    """Returns the content of every file under tmp_path, hidden ones included."""
    return lambda: {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
