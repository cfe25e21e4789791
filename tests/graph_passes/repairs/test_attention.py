"""Attention nodes that TensorRT's parser refuses or misreads."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from support.graphs import assert_same_results, feed_for, model_of, ops_of
from support.repaired import assert_rtx_builds, repaired_unrun
from trt_fuse import build
from trt_fuse.builder.checks.reference import Evaluator
from trt_fuse.graph_passes.io.model_io import save_model
from trt_fuse.graph_passes.repairs.driver import repair_for_tensorrt

SIZES = {"B": 2, "S": 3, "P": 4, "T": 7, "M": 5}
HEADS = "float[B,4,S,8] q, float[B,2,S,8] k, float[B,2,S,8] v"
CROSS = "float[B,4,S,8] q, float[B,2,T,8] k, float[B,2,T,8] v"
PAST = "float[B,2,P,8] pk, float[B,2,P,8] pv"
Y = "float[B,4,S,8] y"
CACHED = f"{Y}, float[B,2,T,8] nk, float[B,2,T,8] nv"


def attention(inputs, call, outputs=Y, opset=23):
    names = ", ".join(value.split()[-1] for value in outputs.split(", "))
    return model_of(f"({inputs}) => ({outputs}) {{ {names} = {call} }}", opset, ir_version=10)


STAYS_ATTENTION = {
    "cache": attention(f"{HEADS}, {PAST}", "Attention<scale = 0.3>(q, k, v, , pk, pv)", CACHED),
    "causal cache": attention(
        f"{HEADS}, {PAST}", "Attention<is_causal = 1>(q, k, v, , pk, pv)", CACHED
    ),
    "causal cache with a mask": attention(
        f"{HEADS}, {PAST}, bool[B,1,S,T] m", "Attention<is_causal = 1>(q, k, v, m, pk, pv)", CACHED
    ),
    "3D cache": attention(
        f"float[B,S,32] q, float[B,S,16] k, float[B,S,16] v, {PAST}",
        "Attention<is_causal = 1, q_num_heads = 4, kv_num_heads = 2>(q, k, v, , pk, pv)",
        CACHED.replace("[B,4,S,8]", "[B,S,32]"),
    ),
    "present without a past": attention(CROSS, "Attention<is_causal = 1>(q, k, v)", CACHED),
    "causal with a bias": attention(
        f"{CROSS}, float[S,T] m", "Attention<is_causal = 1>(q, k, v, m)"
    ),
    "softmax precision": attention(CROSS, "Attention<softmax_precision = 1>(q, k, v)"),
    "key lengths": attention(f"{CROSS}, int64[B] n", "Attention(q, k, v, , , , n)", opset=24),
    "causal key lengths with a short mask": attention(
        f"{CROSS}, float[S,M] m, int64[B] n",
        "Attention<is_causal = 1>(q, k, v, m, , , n)",
        opset=24,
    ),
    "window": attention(
        CROSS, "Attention<left_window_size = 1, right_window_size = 2>(q, k, v)", opset=25
    ),
    "causal window with a cache": attention(
        f"{HEADS}, {PAST}",
        "Attention<is_causal = 1, left_window_size = 2>(q, k, v, , pk, pv)",
        CACHED,
        opset=25,
    ),
}
INLINED = {
    "softcap": attention(CROSS, "Attention<softcap = 2.0, is_causal = 1>(q, k, v)"),
    "narrower values": attention(
        CROSS.replace("8] v", "4] v"), "Attention(q, k, v)", "float[B,4,S,4] y"
    ),
    "masked scores": attention(
        f"{HEADS}, {PAST}",
        "Attention<is_causal = 1, qk_matmul_output_mode = 2>(q, k, v, , pk, pv)",
        f"{CACHED}, float[B,4,S,T] scores",
    ),
}
MODELS = STAYS_ATTENTION | INLINED


def repaired_checked(model):
    repaired = repair_for_tensorrt(model)
    assert [made.kind for made in repaired.repairs][:1] == ["attention"]
    onnx.checker.check_model(repaired.model.proto, full_check=True)
    feed = feed_for(model, SIZES, n=[5, 4])
    expected = ReferenceEvaluator(model.proto).run(None, feed)
    for form in (repaired.model, repaired.reference):
        for got, wanted in zip(Evaluator(form)(feed).values(), expected, strict=True):
            np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-5, strict=True)
    return repaired.model


def only_attention(model):
    (node,) = [node for node in model.proto.graph.node if node.op_type == "Attention"]
    return node, {attribute.name: attribute.i for attribute in node.attribute}


@pytest.mark.parametrize("name", STAYS_ATTENTION)
def test_what_a_mask_and_a_concat_can_say_stays_one_plain_node(name):
    node, attributes = only_attention(repaired_checked(MODELS[name]))
    assert len(node.output) == 1
    assert len(node.input) + attributes.get("is_causal", 0) <= 4
    assert attributes.keys() <= {"is_causal", "scale"}


@pytest.mark.parametrize("name", INLINED)
def test_what_the_layer_cannot_compute_is_inlined(name):
    assert "Attention" not in ops_of(repaired_checked(MODELS[name]))


def test_a_decoding_step_needs_no_causal_mask():
    step = attention(
        f"{HEADS}, {PAST}".replace("S", "1"),
        "Attention<is_causal = 1>(q, k, v, , pk, pv)",
        CACHED.replace("S", "1"),
    )
    node, attributes = only_attention(repaired_checked(step))
    assert (len(node.input), attributes) == (3, {"is_causal": 0})


@pytest.mark.parametrize(
    "call", ["Attention(q, k, v)", "Attention<is_causal = 1>(q, k, v)", "Attention(q, k, v, m)"]
)
@pytest.mark.parametrize("opset", [23, 25])
def test_a_node_that_the_parser_takes_is_left_alone(call, opset):
    model = attention(f"{CROSS}, bool[S,M] m", call, opset=opset)
    assert repair_for_tensorrt(model).model is model


def test_a_node_in_a_branch_is_repaired():
    branch = "{0} () => (float[B,4,S,8] {0}) {{ {0} = Attention<{1}>(q, k, v, m) }}"
    causal, capped = branch.format("a", "is_causal = 1"), branch.format("b", "softcap = 2.0")
    model = attention(
        f"{CROSS}, float[S,T] m, bool c", f"If<then_branch = {causal}, else_branch = {capped}>(c)"
    )
    assert ops_of(repaired_checked(model)).count("Attention") == 1


@pytest.mark.rtx
@pytest.mark.parametrize(
    ("name", "precision"), [("causal cache with a mask", "fp16"), ("3D cache", None)]
)
def test_a_cache_builds_with_heads_that_no_fused_kernel_has(name, precision, tmp_path):
    model = MODELS[name]
    save_model(model, tmp_path / "model.onnx")
    shapes = {key: array.shape for key, array in feed_for(model, SIZES).items()}
    result = build(
        tmp_path / "model.onnx",
        tmp_path / "model.engine",
        opt_shapes=shapes,
        precision=precision,
        backend="rtx",
    )
    assert result.checks[0].status == "passed"


def odd_heads(kind, attributes="", cache=""):
    text = f"""({kind}[2,2,3,12] q, {kind}[2,2,3,12] k, bool[3,3] m) => ({kind}[2,2,3,12] y) {{
        y{", a, b" * bool(cache)} = Attention {attributes} (q, k, k, {cache or "m"}) }}"""
    return model_of(text, 23, ir_version=10)


def test_a_boolean_mask_at_an_odd_head_size_keeps_its_meaning():
    model = odd_heads("float")
    feed = feed_for(model, m=[[1, 0, 1], [0, 0, 0], [0, 1, 1]])
    assert_same_results(model, repaired_unrun(model, "attention").model, feed)


CHOSEN_MASKS = [
    "w = Where(m, open, shut)",
    "u = Where(m, shut, open) w = Expand(u, whole)",
]


def chosen_mask(steps, dtype):
    heads = f"{'float' if dtype is np.float32 else 'float16'}[2,2,3,12]"
    body = f"{steps} y = Attention(q, k, k, w)"
    text = f"({heads} q, {heads} k, bool[3,3] m) => ({heads} y) {{ {body} }}"
    constants = {"open": dtype(0), "shut": dtype(-np.inf), "whole": np.int64([2, 2, 3, 3])}
    return model_of(text, 23, ir_version=10, **constants)


@pytest.mark.parametrize("steps", CHOSEN_MASKS)
def test_a_where_mask_at_an_odd_head_size_keeps_its_meaning(steps):
    model = chosen_mask(steps, np.float32)
    feed = feed_for(model, m=[[1, 0, 1], [1, 0, 0], [0, 1, 1]])
    assert_same_results(model, repaired_unrun(model, "attention").model, feed)


@pytest.mark.rtx
def test_tensorrt_builds_odd_head_sizes_and_fp64():
    models = {kind: odd_heads(kind) for kind in ("float16", "bfloat16", "double")}
    models |= {steps: chosen_mask(steps, np.float16) for steps in CHOSEN_MASKS}
    models["cache"] = odd_heads("float16", "<is_causal = 1>", '"", k, k')
    assert_rtx_builds(models)
