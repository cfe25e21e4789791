"""Whole models with ONNX Runtime's operators, from its real optimizers and written by hand."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnxruntime.transformers.optimizer import optimize_by_fusion

from support.graphs import feed_for, model_of, ops_of, run, vector
from support.onnx_runtime_ops import assert_close, assert_matches_kernel, normal, standard
from support.repaired import assert_rtx_builds
from trt_fuse.graph_passes import fuse
from trt_fuse.graph_passes.io.model_io import Model
from trt_fuse.models import unet


def microsoft_model(text, opset=17, **options):
    model = model_of(text, opset, **options)
    model.proto.opset_import.add(domain="com.microsoft", version=1)
    return model


def in_a_session(proto, folder):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(folder / "optimized.onnx")
    ort.InferenceSession(proto.SerializeToString(), options)
    return onnx.load(options.optimized_model_filepath)


def as_a_unet(proto, _):
    pytest.importorskip("sympy", reason="ONNX Runtime's transformers optimizer needs sympy")
    return optimize_by_fusion(proto, "unet").model


@pytest.mark.parametrize(
    ("optimize", "written"),
    [
        (in_a_session, {"QuickGelu", "FusedMatMul"}),
        pytest.param(as_a_unet, {"NhwcConv", "SkipLayerNormalization"}, marks=pytest.mark.slow),
    ],
)
def test_an_optimized_unet_keeps_its_values_and_its_sites(optimize, written, tmp_path):
    original, optimized = Model(unet(), Path()), Model(optimize(unet(), tmp_path), Path())
    assert written <= set(ops_of(optimized))
    repaired, feed = standard(optimized), feed_for(original)
    assert_close(run(repaired, feed), run(original, feed), 1e-3)
    before, after = ([s.fusion for s in fuse(model)[1].fused] for model in (original, repaired))
    assert sorted(after) == sorted(before)


def bert():
    return microsoft_model(
        """(int32[B,S] ids, int32[B,S] mask) => (float[B,S,16] y) {
            x, lengths = com.microsoft.EmbedLayerNormalization(ids, , table, table, , g, g, mask)
            mixed = com.microsoft.Attention<num_heads = 2>(x, qkv, qkv_bias, lengths)
            projected = com.microsoft.FusedMatMul<transB = 1, alpha = 0.5>(mixed, table)
            h = com.microsoft.SkipLayerNormalization(projected, x, g, g, g)
            up = MatMul(h, table)
            active = com.microsoft.BiasGelu(up, g)
            y = com.microsoft.SkipLayerNormalization(active, h, g, g)
        }""",
        opset=11,
        table=normal(16, 16) / 4,
        qkv=normal(16, 48) / 4,
        qkv_bias=normal(48),
        g=vector(16),
    )


def llama():
    """The lengths come from the mask, as in the models of ONNX Runtime's generative API."""
    return microsoft_model(
        """(float[B,S,64] x, int32[B,S] mask, float[B,1,P,16] past)
        => (float[B,S,32] y, float[B,1,T,16] k) {
            h = SimplifiedLayerNormalization(x, g)
            count = ReduceSum<keepdims = 0>(mask, second)
            ends = Sub(count, unit)
            shape = Shape(mask)
            length = Gather(shape, second)
            total = Cast<to = 6>(length)
            y, k, v = com.microsoft.GroupQueryAttention<
                num_heads = 2, kv_num_heads = 1, do_rotary = 1
            >(h, , , past, past, ends, total, angles, angles)
        }""",
        g=vector(64),
        unit=np.int32(1),
        angles=normal(8, 8),
    )


@pytest.mark.parametrize("make", [bert, llama])
def test_a_chain_of_operators_with_dynamic_shapes(make):
    model = make()
    assert_matches_kernel(model, feed_for(model, {"B": 2}, mask=[[1, 1, 1], [1, 1, 0]]))


def test_residual_sums_of_a_bert_fuse_with_no_copy():
    fused, report = fuse(standard(bert()))
    assert [site.fusion for site in report.fused] == ["add_layernorm"] * 3
    assert "Expand" not in ops_of(fused)


@pytest.mark.rtx
def test_tensorrt_builds_them():
    assert_rtx_builds({"bert": bert(), "llama": llama()})


def test_stale_declarations_are_not_believed():
    model = bert()
    feed = feed_for(model, mask=np.ones((3, 3)))
    want = run(model, feed)
    for name in ("x", "mixed", "h"):
        model.proto.graph.value_info.append(onnx.helper.make_tensor_value_info(name, 1, [1, 7, 32]))
    assert_close(run(standard(model), feed), want)


def test_operators_in_a_body_and_in_a_function():
    model = microsoft_model(
        """(float[B,4] x, bool c) => (float[B,4] y) {
            h = local.Activate<slope = 0.5>(x)
            y = If(c) <
                then_branch = a () => (float[B,4] p) { p = com.microsoft.BiasGelu(h, bias) },
                else_branch = b () => (float[B,4] q) { q = com.microsoft.FastGelu(h) }
            >
        }""",
        functions="""<domain: "local", opset_import: ["" : 17, "com.microsoft" : 1]>
            Activate <slope> (a) => (b) {
                b = com.microsoft.QuickGelu<alpha: float = @slope>(a)
            }""",
        bias=vector(4),
    )
    for condition in (False, True):
        assert_matches_kernel(model, feed_for(model, c=condition))


def test_an_fp16_input_normalized_to_fp32():
    """The optimizer folds a Cast into the LayerNormalization that follows it."""
    model = model_of(
        """(float16[2,4] x) => (float[2,4] y) {
            h = LayerNormalization(x, g, g)
            y = Add(h, g)
        }""",
        opset=14,
        g=vector(4),
    )
    assert_matches_kernel(model, feed_for(model))
