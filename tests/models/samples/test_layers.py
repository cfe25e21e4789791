"""Each layer against its textbook formula, in float64."""

import math

import numpy as np
import onnx
import onnxruntime
import pytest

from trt_fuse.models.samples import layers
from trt_fuse.models.samples.tracer import Tracer


@pytest.fixture(params=["static", "dynamic"])
def run_layer(request):
    """Runs `layer(tracer, *inputs)`. Returns its result, its weights and its inputs."""

    def run(layer, *shapes):
        tracer = Tracer("layer", seed=1)
        random = np.random.default_rng(2)
        feed = {f"x{i}": random.normal(1, 2, s).astype(np.float32) for i, s in enumerate(shapes)}
        inputs = [
            tracer.input(name, np.float32, ["n" if request.param == "dynamic" else n, *rest])
            for name, (n, *rest) in zip(feed, shapes, strict=True)
        ]
        y = layer(tracer, *inputs)
        tracked_shape = y.shape
        tracer.output("y", y, [None] * len(y.shape))
        model = tracer.export()
        (result,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feed)
        assert tuple(tracked_shape[1:]) == result.shape[1:]
        weights = {w.name: onnx.numpy_helper.to_array(w) for w in model.graph.initializer}
        return result, weights, *(x.astype(float) for x in feed.values())

    return run


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)


def test_group_norm_normalises_each_group_of_each_image(run_layer):
    y, weights, x = run_layer(lambda t, x: layers.group_norm(t, "n", x, groups=2), (3, 6, 4, 5))
    groups = x.reshape(3, 2, -1)
    unit = (groups - groups.mean(2, keepdims=True)) / np.sqrt(groups.var(2, keepdims=True) + 1e-5)
    assert_close(y, unit.reshape(x.shape) * weights["n.weight"] + weights["n.bias"])


def test_geglu_gates_the_first_half_with_the_second(run_layer):
    y, weights, x = run_layer(lambda t, x: layers.geglu(t, "g", x, 5), (2, 3, 4))
    value, gate = np.split(x @ weights["g.proj.weight"] + weights["g.proj.bias"], 2, axis=-1)
    assert_close(y, value * gate * (1 + np.vectorize(math.erf)(gate / math.sqrt(2))) / 2)


def test_linear_of_a_matrix_then_silu(run_layer):
    y, weights, x = run_layer(lambda t, x: layers.silu(t, layers.linear(t, "l", x, 5)), (2, 3))
    z = x @ weights["l.weight"].T + weights["l.bias"]
    assert_close(y, z / (1 + np.exp(-z)))


def test_strided_conv_rounds_odd_sizes_up(run_layer):
    y, weights, x = run_layer(lambda t, x: layers.conv(t, "c", x, 3, 3, stride=2), (1, 2, 5, 6))
    padded = np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))[:, :, ::2, ::2]
    expected = np.einsum("nchwij,kcij->nkhw", windows, weights["c.weight"])
    assert_close(y, expected + weights["c.bias"][:, None, None])


def test_cross_attention(run_layer):
    y, weights, x, context = run_layer(
        lambda t, x, context: layers.attention(t, "a", x, context, heads=2), (2, 3, 8), (2, 5, 6)
    )
    query = (x @ weights["a.to_q.weight"]).reshape(2, 3, 2, 4)
    key = (context @ weights["a.to_k.weight"]).reshape(2, 5, 2, 4)
    value = (context @ weights["a.to_v.weight"]).reshape(2, 5, 2, 4)
    scores = np.exp(np.einsum("nqhd,nkhd->nhqk", query, key) / math.sqrt(4))
    mixed = np.einsum("nhqk,nkhd->nqhd", scores / scores.sum(-1, keepdims=True), value)
    assert_close(y, mixed.reshape(x.shape) @ weights["a.to_out.weight"] + weights["a.to_out.bias"])
