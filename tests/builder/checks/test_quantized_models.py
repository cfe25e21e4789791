"""Models with Q/DQ nodes: INT32 biases, FP8, and checks that allow for quantization."""

import dataclasses

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnxruntime import quantization

from support.graphs import assert_same_results, feed_for, model_of, ops_of, vector
from support.prepared import prepare
from trt_fuse import build
from trt_fuse.builder.checks.checker import Checker
from trt_fuse.builder.checks.compare import Tolerance
from trt_fuse.builder.checks.reference import Evaluator
from trt_fuse.builder.common.child import no_progress
from trt_fuse.graph_passes import FUSIONS
from trt_fuse.graph_passes.io.model_io import load_model, save_model
from trt_fuse.graph_passes.repairs.driver import repair_for_tensorrt
from trt_fuse.graph_passes.view import copy_of

FP8 = ml_dtypes.float8_e4m3fn
PAIRS = {
    "int8": "{1}8 = QuantizeLinear({0}, step, z8) {1} = DequantizeLinear({1}8, step, z8)",
    "fp8": "{1}8 = QuantizeLinear({0}, step, zf) {1} = DequantizeLinear({1}8, step, zf)",
    "modelopt": "{1}8 = trt.TRT_FP8QuantizeLinear({0}, step) "
    "{1} = trt.TRT_FP8DequantizeLinear({1}8, step)",
}


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(0, 0.2, shape).astype(np.float32)


def quantized_by_onnx_runtime(folder, per_channel):
    model = model_of(
        """(float[2,3,8,8] x) => (float[2,8] y) {
            c = Conv(x, kernel, conv_bias) r = Relu(c) f = Flatten(r)
            g = Gemm<transB = 1>(f, rows, gemm_bias) m = MatMul(g, columns) y = Add(m, last_bias)
        }""",
        kernel=normal(4, 3, 3, 3),
        conv_bias=normal(4),
        rows=normal(2048, 144),
        gemm_bias=normal(2048),
        columns=normal(2048, 8),
        last_bias=normal(8),
    )
    feeds = iter([feed_for(model)])

    class Samples(quantization.CalibrationDataReader):
        def get_next(self):
            return next(feeds, None)

    save_model(model, folder / "float.onnx")
    quantization.quantize_static(
        folder / "float.onnx",
        folder / "int8.onnx",
        Samples(),
        per_channel=per_channel,
        use_external_data_format=True,
        extra_options={"ActivationSymmetric": True},
    )
    return folder / "int8.onnx"


def with_modelopt_declarations(model):
    quantizers = [n for n in model.proto.graph.node if n.op_type == "TRT_FP8QuantizeLinear"]
    if quantizers:
        model.proto.opset_import.append(onnx.helper.make_opsetid("trt", 1))
    model.proto.graph.value_info.extend(
        onnx.helper.make_tensor_value_info(node.output[0], onnx.TensorProto.UINT8, None)
        for node in quantizers
    )
    return model


def norm_then_product(kind):
    """The fused norm differs from the spelled-out one in its last bits."""
    opset, mean = (17, "<axes = [-1]>({})") if kind == "modelopt" else (19, "({}, last)")
    model = model_of(
        f"""(float[2048,256] x, float[2048,256] r) => (float[2048,256] y) {{
            s = Add(x, r) mean = ReduceMean{mean.format("s")} d = Sub(s, mean) square = Pow(d, two)
            variance = ReduceMean{mean.format("square")} e = Add(variance, eps) root = Sqrt(e)
            n = Div(d, root) scaled = Mul(n, gamma) h = Add(scaled, beta)
            {PAIRS[kind].format("h", "a")} {PAIRS[kind].format("w", "b")} y = MatMul(a, b)
        }}""",
        opset,
        ir_version=9,
        gamma=vector(256),
        beta=normal(256),
        w=normal(256, 256),
        step=np.float32(0.03),
        z8=np.int8(0),
        zf=np.zeros((), FP8),
    )
    return with_modelopt_declarations(model)


def graph_check(prepared):
    return Checker(prepared, Tolerance(), no_progress).graph(prepared)


@pytest.mark.parametrize("per_channel", [False, True])
def test_int32_biases_become_float_constants_and_the_rest_stays_quantized(tmp_path, per_channel):
    model = load_model(quantized_by_onnx_runtime(tmp_path, per_channel))
    repaired = repair_for_tensorrt(model)
    assert [made.kind for made in repaired.repairs] == ["int32_dequantize"] * 2
    nodes = repaired.model.proto.graph.node
    producers = {node.output[0]: node.op_type for node in nodes}
    for layer in (node for node in nodes if node.op_type in ("Conv", "Gemm")):
        sources = [producers.get(name, "Constant") for name in layer.input]
        assert sources == ["DequantizeLinear", "DequantizeLinear", "Constant"]
    feed = feed_for(model)
    np.testing.assert_array_equal(Evaluator(repaired.model)(feed)["y"], Evaluator(model)(feed)["y"])


@pytest.mark.parametrize(
    ("axis", "scale"), [(1, np.float32(0.5)), (1, vector(3)), (-1, vector(4)), (0, vector(2))]
)
def test_int32_that_is_computed_is_dequantized_by_arithmetic(axis, scale):
    model = model_of(
        f"(int32[2,3,4] x) => (float[2,3,4] y) {{ y = DequantizeLinear<axis = {axis}>(x, s) }}",
        s=scale,
    )
    repaired = repair_for_tensorrt(model).model
    assert "DequantizeLinear" not in ops_of(repaired)
    assert_same_results(model, repaired, feed_for(model, x=normal(2, 3, 4) * 1e6))


@pytest.mark.parametrize("opset", [13, 17, 21])
@pytest.mark.parametrize(("axis", "scale"), [(0, np.float32(2)), (-1, np.float32([1, 0.25]))])
def test_modelopts_operators_round_as_fp8_does(opset, axis, scale):
    levels = np.arange(127, dtype=np.uint8).view(FP8).astype(np.float32)
    ties = (levels[1:] + levels[:-1]) / 2
    sizes = [*levels, *ties, *np.nextafter(ties, 0), *np.nextafter(ties, 1e3), 500, np.inf]
    exact = np.outer(sizes, [1, -1]).astype(np.float32)
    model = model_of(
        f"""(float[n,2] x) => (float[n,2] y) {{
            q = trt.TRT_FP8QuantizeLinear<axis = {axis}>(x, s)
            y = trt.TRT_FP8DequantizeLinear<axis = {axis}>(q, s) }}""",
        opset,
        s=scale,
    )
    actual = Evaluator(with_modelopt_declarations(model))({"x": exact * scale})["y"]
    expected = exact.clip(-448, 448).astype(FP8).astype(np.float32) * scale
    np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize("kind", PAIRS)
def test_the_check_passes_a_right_fusion_before_a_quantizer_and_fails_a_wrong_one(kind):
    prepared = prepare(norm_then_product(kind), FUSIONS)
    assert [site.fusion for site in prepared.report.fused] == ["add_layernorm"]
    assert not prepared.warnings
    assert graph_check(prepared).status == "passed"

    wrong = copy_of(prepared.expanded)
    (gamma,) = [tensor for tensor in wrong.proto.graph.initializer if tensor.name == "gamma"]
    gamma.CopyFrom(onnx.numpy_helper.from_array(vector(256) * np.float32(1.002), "gamma"))
    assert graph_check(dataclasses.replace(prepared, expanded=wrong)).status == "failed"


@pytest.mark.rtx
def test_onnx_runtimes_default_int8_model_builds(tmp_path):
    path = quantized_by_onnx_runtime(tmp_path, per_channel=True)
    result = build(path, tmp_path / "model.engine", backend="rtx")
    assert result.checks[0].status == "passed"


@pytest.mark.rtx
def test_a_modelopt_model_is_checked_and_keeps_its_fp8_operators(tmp_path):
    model = norm_then_product("modelopt")
    assert repair_for_tensorrt(model).model is model
    save_model(model, tmp_path / "model.onnx")
    result = build(tmp_path / "model.onnx", tmp_path / "model.engine", backend="rtx")
    assert result.checks[0].status == "passed"
