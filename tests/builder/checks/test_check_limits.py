"""Models that generated inputs say nothing about, and models that overflow in their own FP16."""

import numpy as np
import onnx
import pytest

import trt_fuse
from support.builder_models import parse, saved
from trt_fuse import CheckError, InputError
from trt_fuse.builder.checks import loop_limit

W = np.random.default_rng(0).standard_normal((8, 8), np.float32) / 3


def behind_a_layer(body, outputs="float[8,8] y"):
    graph = f"(float[8,8] x) => ({outputs}) {{ a = MatMul(x, w) s = Sub(a, k) {body} }}"
    return parse(graph, w=W, k=np.float32(50))


BLANK = {
    "all NaN": "y = Sqrt(s)",
    "all zero": "r = Relu(s) y = MatMul(r, w)",
    "-1 throughout": "y = Tanh(s)",
}


@pytest.mark.parametrize("precision", [None, "fp16"])
@pytest.mark.parametrize(("kind", "body"), BLANK.items(), ids=BLANK)
def test_blank_outputs_ask_for_real_inputs(tmp_path, kind, body, precision):
    model = saved(behind_a_layer(body), tmp_path)
    with pytest.raises(InputError, match=f"output 'y' is {kind}.* pass real --inputs"):
        trt_fuse.check(model, precision=precision, fusions="none")
    np.savez(tmp_path / "real.npz", x=np.linalg.solve(W.T, 52 + W).T)
    result = trt_fuse.check(model, precision=precision, inputs=tmp_path / "real.npz", rtol=0.1)
    assert result.checks[0].status == "passed"


def test_an_output_that_no_input_changes_does_not_make_up_for_a_blank_one(tmp_path):
    model = behind_a_layer("y = Relu(s) n = Shape(a)", "float[8,8] y, int64[2] n")
    with pytest.raises(InputError, match="output 'y' is all zero"):
        trt_fuse.check(saved(model, tmp_path), precision="bf16")


def test_one_blank_output_among_others_is_named(tmp_path):
    model = behind_a_layer("y = Relu(s)", "float[8,8] y, float[8,8] a")
    result = trt_fuse.check(saved(model, tmp_path), precision="fp16")
    assert result.checks[0].status == "passed"
    assert "output 'y' is all zero" in result.checks[0].detail
    assert "output 'y' is all zero" in result.warnings[-1]


def loop(trips):
    """Adds `x` to itself until every sum is over 100, or `trips` times."""
    return parse(
        f"""(float[8] x) => (float[8] y) {{
            y = Loop({trips}, yes, x) <body = b (int64 i, bool go, float[8] old)
                                               => (bool on, float[8] new) {{
                new = Add(old, x)
                least = ReduceMin<keepdims=0>(new)
                on = Less(least, goal)
            }}>
        }}""",
        yes=np.array(True),
        goal=np.float32(100),
        forever=np.int64(2**63 - 1),
        many=np.int64(6000),
    )


@pytest.mark.parametrize("trips", ['""', "forever"])
def test_a_loop_that_ends_only_on_real_inputs_asks_for_them(tmp_path, monkeypatch, trips):
    monkeypatch.setattr(loop_limit, "_LAST_LIMIT", 4000)
    model = saved(loop(trips), tmp_path)
    with pytest.raises(InputError, match=r"a Loop hasn't ended after \d,000 .*pass --inputs"):
        trt_fuse.check(model)
    np.savez(tmp_path / "real.npz", x=np.full(8, 0.01))
    assert trt_fuse.check(model, inputs=tmp_path / "real.npz").checks[0].status == "passed"


def test_a_loop_with_a_trip_count_is_not_cut_short(tmp_path, monkeypatch):
    monkeypatch.setattr(loop_limit, "_LAST_LIMIT", 4000)
    assert trt_fuse.check(saved(loop("many"), tmp_path)).checks[0].status == "passed"


def test_the_limit_rises_while_iterations_are_cheap():
    assert loop_limit.next_limit(1000, seconds=0.1) == 100_000
    assert loop_limit.next_limit(1000, seconds=60) is None


def half_model(body, functions=""):
    return parse(
        f"(float16[4,64] x) => (float16[4,64] y) {{ {body} }} {functions}",
        loud=np.float16(500),
        two=np.float16(2),
        eps=np.float16(1e-5),
        gamma=np.ones(64, np.float16),
        fill=np.float16([-65504] * 8 + [0] * 56),
    )


RMS = "q = Pow(h, two) v = ReduceMean<axes=[1]>(q) e = Add(v, eps) d = Sqrt(e) y = Div(h, d)"
MASKED = "m = Add(fill, fill) s = Add(x, m) p = Softmax(s)"


def test_an_overflow_warns_on_generated_inputs_and_fails_on_real_ones(tmp_path):
    model = saved(half_model(f"h = Mul(x, loud) {RMS}"), tmp_path)
    result = trt_fuse.check(model, fusions="none")
    assert "in FP16 the model overflows" in result.checks[0].detail
    assert "the first to overflow is Pow 'q_node'" in result.warnings[0]
    x = np.random.default_rng(0).standard_normal((4, 64))
    np.savez(tmp_path / "loud.npz", x=x)
    np.savez(tmp_path / "faint.npz", x=x / 100)
    with pytest.raises(CheckError, match=r"overflows in FP16: .*Pow 'q_node'"):
        trt_fuse.check(model, fusions="none", inputs=tmp_path / "loud.npz")
    assert not trt_fuse.check(model, fusions="none", inputs=tmp_path / "faint.npz").warnings


def test_an_overflow_in_a_local_function_is_found(tmp_path):
    norm = f'<domain: "custom", opset_import: ["" : 17]> Norm (h, two, eps) => (y) {{ {RMS} }}'
    model = half_model("h = Mul(x, loud) y = custom.Norm(h, two, eps)", norm)
    (warning,) = trt_fuse.check(saved(model, tmp_path), fusions="none").warnings
    assert "the first to overflow is Pow" in warning


def test_a_mask_that_overflows_is_harmless_and_is_not_blamed(tmp_path):
    assert not trt_fuse.check(saved(half_model(f"{MASKED} y = Add(p, x)"), tmp_path)).warnings
    model = half_model(f"{MASKED} r = Add(p, x) h = Mul(r, loud) {RMS}")
    (warning,) = trt_fuse.check(saved(model, tmp_path), fusions="none").warnings
    assert "Pow 'q_node'" in warning


def test_an_overflow_that_fusing_removes_does_not_fail(tmp_path):
    model = half_model(
        """a = Mul(x, loud) r = Add(a, x) m = ReduceMean<axes=[-1]>(r) h = Sub(r, m)
        q = Pow(h, two) v = ReduceMean<axes=[-1]>(q) e = Add(v, eps) d = Sqrt(e) n = Div(h, d)
        g = Mul(n, gamma) y = Add(g, gamma)"""
    )
    np.savez(tmp_path / "real.npz", x=np.random.default_rng(0).standard_normal((4, 64)))
    result = trt_fuse.check(saved(model, tmp_path), inputs=tmp_path / "real.npz")
    assert result.report.fused
    assert "unless it is fused" in result.warnings[0] and "Pow 'q_node'" in result.warnings[0]


def test_onnx_runtimes_own_operators_are_evaluated_in_an_fp16_model(tmp_path):
    model = half_model("y = com.microsoft.SkipLayerNormalization(x, x, gamma, gamma)")
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    graph = trt_fuse.check(saved(model, tmp_path)).checks[0]
    assert graph.status == "passed"
    assert "not compared" not in graph.detail and "No repair" not in graph.detail


# The squares overflow, and the norm is then 0: finite, and wrong.
HALF_NORM = "big = Mul(x, k) squares = Mul(big, big) root = Sqrt(squares) r = Div(big, root)"
BRANCH = f"""If(yes) <then_branch = a () => (float16[8] r) {{ {HALF_NORM} }},
    else_branch = b () => (float16[8] q) {{ q = Neg(x) }}>"""
IN_A_BODY = {
    "If": BRANCH,
    "an If in a Loop": f"""Loop(two, yes, x) <body = c (int64 i, bool go, float16[8] old)
        => (bool on, float16[8] new) {{ on = Identity(go) new = {BRANCH} }}>""",
}


@pytest.mark.parametrize("node", IN_A_BODY.values(), ids=IN_A_BODY)
def test_an_overflow_in_a_body_fails_on_real_inputs_and_is_named(tmp_path, node):
    graph = f"(float16[8] x) => (float16[8] y) {{ y = {node} }}"
    model = saved(parse(graph, k=np.float16(1000), yes=np.array(True), two=np.int64(2)), tmp_path)
    values, inputs = np.linspace(-2, 2, 8, dtype=np.float16), tmp_path / "real.npz"
    np.savez(inputs, x=values)
    with pytest.raises(CheckError, match="the first to overflow is Mul 'squares'"):
        trt_fuse.check(model, inputs=inputs)
    np.savez(inputs, x=values / 100)
    assert trt_fuse.check(model, inputs=inputs).warnings == ()
