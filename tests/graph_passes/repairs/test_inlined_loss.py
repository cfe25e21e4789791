"""A loss that ONNX Runtime saved as its function body is fused as the original is."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest

from support.graphs import assert_same_results, feed_for, model_of, ops_of
from support.repaired import assert_left_alone, repaired_unrun
from trt_fuse.graph_passes import fuse
from trt_fuse.graph_passes.io.model_io import Model


def optimized(folder, inputs="float[n,7] x, int64[n] t"):
    body = "y = SoftmaxCrossEntropyLoss <ignore_index = 2> (x, t)"
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(folder / "optimized.onnx")
    model = model_of(f"({inputs}) => (float y) {{ {body} }}")
    ort.InferenceSession(model.proto.SerializeToString(), options)
    saved = Model(onnx.load(options.optimized_model_filepath), Path())
    assert "SoftmaxCrossEntropyLoss" not in ops_of(saved)
    return saved


@pytest.mark.parametrize("inputs", ["float[n,7] x, int64[n] t", "float[n,7,4,5] x, int32[n,4,5] t"])
def test_it_keeps_its_value_and_its_site(inputs, tmp_path):
    model = optimized(tmp_path, inputs)
    repaired = repaired_unrun(model, "inlined_loss").model
    assert_same_results(model, repaired, feed_for(model, {"n": 9}))
    assert [site.fusion for site in fuse(repaired)[1].fused] == ["softmax_cross_entropy"]


def test_another_weight_for_the_rows_is_another_loss(tmp_path):
    model = optimized(tmp_path)
    for tensor in model.proto.graph.initializer:
        if tensor.data_type == tensor.FLOAT and onnx.numpy_helper.to_array(tensor) == 0:
            tensor.CopyFrom(onnx.numpy_helper.from_array(np.float32([0.5]), tensor.name))
    assert_left_alone(model)
