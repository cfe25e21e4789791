"""ONNX Runtime's norms, activations and products, against its CPU kernels where it has them."""

import numpy as np
import onnx
import pytest

from support.graphs import ops_of, run
from support.onnx_runtime_ops import (
    assert_close,
    assert_matches_kernel,
    int32,
    normal,
    one_node,
    reason_for_declining,
    run_repaired,
    standard,
)
from trt_fuse.graph_passes import fuse

TYPES = pytest.mark.parametrize("dtype", [np.float32, np.float16])


def fusions_in(model):
    return [site.fusion for site in fuse(standard(model))[1].fused]


@TYPES
@pytest.mark.parametrize("opset", [11, 20])
@pytest.mark.parametrize(
    ("op", "count"),
    [("Gelu", 1), ("BiasGelu", 2), ("FastGelu", 1), ("FastGelu", 2), ("QuickGelu", 1)],
)
def test_gelu(op, count, opset, dtype):
    inputs = [(2 * normal(2, 3, 8, dtype=dtype), "BS."), normal(8, dtype=dtype)][:count]
    assert_matches_kernel(*one_node(op, inputs, opset=opset))


def test_gemm_fast_gelu_is_fast_gelu_of_the_product():
    x, weights, bias = normal(2, 3, 4), normal(4, 8), normal(8)
    got = run_repaired(*one_node("GemmFastGelu", [x, weights, bias]))
    assert_close(got, run(*one_node("FastGelu", [x @ weights, bias])))


@TYPES
@pytest.mark.parametrize("opset", [11, 20])
def test_bias_split_gelu_becomes_a_geglu(opset, dtype):
    x, bias = normal(2, 3, 16, dtype=dtype), normal(16, dtype=dtype)
    value, gate = np.split(x + bias, 2, axis=-1)
    model, feed = one_node("BiasSplitGelu", [(x, "BS."), bias], opset=opset)
    assert_close(run_repaired(model, feed), [value * run(*one_node("Gelu", [gate]))[0]])
    assert fusions_in(model) == ["geglu"]


def test_bias_add_and_bias_softmax():
    x, bias = normal(2, 3, 8), normal(8)
    assert_close(run_repaired(*one_node("BiasAdd", [x, bias, 2 * x])), [3 * x + bias])
    got = run_repaired(*one_node("BiasSoftmax", [x, bias], axis=2, is_inner_broadcast=0))
    assert_close(got, [np.exp(x + bias) / np.exp(x + bias).sum(-1, keepdims=True)])


@TYPES
@pytest.mark.parametrize("opset", [11, 17, 23])
@pytest.mark.parametrize("skip", [(2, 3, 8), (1, 3, 8), (3, 8)])
@pytest.mark.parametrize(
    ("op", "vectors"),
    [
        ("SkipLayerNormalization", 1),
        ("SkipLayerNormalization", 3),
        ("SkipSimplifiedLayerNormalization", 2),
    ],
)
def test_skip_norms(op, vectors, skip, opset, dtype):
    inputs = [(3 * normal(2, 3, 8, dtype=dtype) ** 2, "BS."), normal(*skip, dtype=dtype)]
    inputs += list(normal(vectors, 8, dtype=dtype))
    assert_matches_kernel(*one_node(op, inputs, "ymis", opset=opset, epsilon=0.1))


@TYPES
@pytest.mark.parametrize("opset", [11, 17])
def test_skip_layer_norm_becomes_an_add_layernorm(opset, dtype):
    inputs = [(normal(2, 3, 8, dtype=dtype), "BS.")] * 2 + list(normal(3, 8, dtype=dtype))
    model, _ = one_node("SkipLayerNormalization", inputs, "y..s", opset=opset)
    assert fusions_in(model) == ["add_layernorm"]


@pytest.mark.parametrize(
    ("x_type", "gamma_type"), [("f4", "f4"), ("f2", "f2"), ("f2", "f4"), ("f8", "f8")]
)
@pytest.mark.parametrize("axis", [-1, 1])
@pytest.mark.parametrize(
    ("op", "opset"),
    [
        ("LayerNormalization", 11),
        ("SimplifiedLayerNormalization", 14),
        ("SimplifiedLayerNormalization", 23),
    ],
)
def test_norms_in_the_default_domain(op, opset, axis, x_type, gamma_type):
    x = 300 * normal(2, 3, 8, dtype=x_type)  # its squares overflow FP16
    gamma = normal(*x.shape[axis:], dtype=gamma_type)
    inputs, outputs = ([gamma, -gamma], "ymi") if opset == 11 else ([gamma], "yi")
    model, feed = one_node(op, [(x, "B.."), *inputs], outputs, opset=opset, axis=axis)
    repaired = assert_matches_kernel(model, feed, 2e-2 if x_type == "f2" else None)
    assert ("RMSNormalization" in ops_of(repaired)) == (opset == 23 and x_type == gamma_type)


@pytest.mark.parametrize("opset", [11, 17])
@pytest.mark.parametrize("segments", [False, True])
@pytest.mark.parametrize("mask", [None, int32([[1, 1, 0], [0, 1, 1]])], ids=["unmasked", "masked"])
@pytest.mark.parametrize("positions", [None, int32([[3, 1, 2]])], ids=["counted", "given"])
def test_embed_layer_norm(positions, mask, segments, opset):
    ids = int32([[4, 0, 2], [1, 1, 3]])
    kinds, table = ((ids % 2, "BS"), normal(2, 8)) if segments else (None, None)
    inputs = [(ids, "BS"), kinds, normal(5, 8), normal(4, 8), table, normal(8), -normal(8)]
    assert_matches_kernel(
        *one_node("EmbedLayerNormalization", [*inputs, mask, positions], "yms", opset=opset)
    )


@TYPES
@pytest.mark.parametrize("channels_last", [0, 1])
@pytest.mark.parametrize("skip", [None, (2, 8), (2, 8, 1, 1), (2, 8, 3, 5)])
def test_group_norms_become_a_groupnorm(skip, channels_last, dtype):
    def laid_out(x):
        return x.transpose(0, 2, 3, 1) if channels_last and x.ndim == 4 else x

    x, (gamma, beta, bias) = normal(2, 8, 3, 5, dtype=dtype) ** 3, normal(3, 8)
    inputs, total = [(laid_out(x), "BHW." if channels_last else "B.HW"), gamma, beta], x
    if skip:
        addend, bias = normal(*skip, dtype=dtype), bias.astype(dtype)
        inputs += [laid_out(addend), bias]
        total = x + bias[:, None, None] + addend.reshape(*skip, *[1] * (4 - len(skip)))
    groups = total.astype(np.float32).reshape(2, 4, -1)
    y = (groups - groups.mean(-1, keepdims=True)) / np.sqrt(groups.var(-1, keepdims=True) + 0.1)
    y = y.reshape(x.shape) * gamma[:, None, None] + beta[:, None, None]
    want = [laid_out(y / (1 + np.exp(-y))).astype(dtype), laid_out(total)]
    op, outputs = ("SkipGroupNorm", "ys") if skip else ("GroupNorm", "y")
    attrs = {"groups": 4, "activation": 1, "epsilon": 0.1, "channels_last": channels_last}
    model, feed = one_node(op, inputs, outputs, **attrs)
    assert_close(run_repaired(model, feed), want[: len(outputs)])
    assert fusions_in(model) == ["groupnorm"]


@pytest.mark.parametrize("flags", range(16))
def test_fused_matmul(flags):
    names = ("transA", "transB", "transBatchA", "transBatchB")
    attrs = {name: flags >> place & 1 for place, name in enumerate(names)}
    inputs = [normal(3, 3, 3, 3), normal(3, 3, 3, 3) ** 2]
    assert_matches_kernel(*one_node("FusedMatMul", inputs, alpha=0.3, **attrs))


@pytest.mark.parametrize(
    ("activation", "parameters"),
    [
        ("Relu", {}),
        ("LeakyRelu", {"activation_alpha": 0.3}),
        ("HardSigmoid", {"activation_alpha": 0.3, "activation_beta": 0.1}),
        ("Selu", {"activation_alpha": 1.2, "activation_gamma": 0.4}),
    ],
)
def test_fused_gemm(activation, parameters):
    attrs = {"activation": activation, "transB": 1, "alpha": 0.5, "beta": 2.0, **parameters}
    assert_matches_kernel(*one_node("FusedGemm", [normal(3, 4), normal(5, 4), normal(5)], **attrs))


@pytest.mark.parametrize("opset", [9, 17])
@pytest.mark.parametrize(
    ("activation", "parameters"),
    [("Tanh", None), ("LeakyRelu", [0.3]), ("Clip", [-1.0, 2.0]), ("HardSigmoid", [0.3, 0.1])],
)
def test_fused_conv(activation, parameters, opset):
    inputs = [normal(2, 4, 5, 5), normal(6, 2, 3, 3), normal(6), normal(2, 6, 5, 5)]
    attrs = {"activation": activation, "activation_params": parameters, "pads": [1] * 4, "group": 2}
    assert_matches_kernel(*one_node("FusedConv", inputs, opset=opset, **attrs))


def test_nhwc_conv_is_a_conv_with_channels_last():
    x, weights, bias = normal(2, 4, 7, 5), normal(6, 4, 3, 2), normal(6)
    attrs = {"strides": [2, 1], "pads": [1, 0, 0, 1]}
    (want,) = run(*one_node("FusedConv", [x, weights, bias], **attrs))
    x, weights, want = (array.transpose(0, 2, 3, 1) for array in (x, weights, want))
    assert_close(run_repaired(*one_node("NhwcConv", [x, weights, bias], **attrs)), [want])


@pytest.mark.parametrize(
    ("integer", "channels", "needed"), [("i1", (), 11), ("u1", (3,), 13), ("i2", (), 21)]
)
def test_quantization_twins_raise_the_opset_only_as_needed(integer, channels, needed):
    operands = [np.full(channels, 0.02, np.float32), np.full(channels, 3, integer)]
    attrs = {"axis": 0} if channels else {}
    x = 2 * normal(3, 4)
    for op, first in (("QuantizeLinear", x), ("DequantizeLinear", abs(x * 9).astype(integer))):
        repaired = assert_matches_kernel(*one_node(op, [first, *operands], opset=11, **attrs))
        assert repaired.proto.opset_import[0].version == needed


def test_an_activation_that_onnx_lacks_is_declined():
    model, _ = one_node("FusedGemm", [normal(3, 3)] * 2, activation="ScaledTanh")
    assert "'ScaledTanh' is no standard operator" in reason_for_declining(model)


def test_bf16_is_kept():
    x = normal(2, 3, 8, dtype=onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.BFLOAT16))
    model, _ = one_node("MultiHeadAttention", [x, x, x, None, int32([3, 2])], num_heads=2)
    inferred = onnx.shape_inference.infer_shapes(standard(model).proto, strict_mode=True)
    assert inferred.graph.output[0].type.tensor_type.elem_type == onnx.TensorProto.BFLOAT16
