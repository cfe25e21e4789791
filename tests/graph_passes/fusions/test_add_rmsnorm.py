import numpy as np
import pytest

from support.graphs import assert_declined, fuse_checked, model_of, vector

VARIANCE = "q = Pow(f, two) v = ReduceMean<axes=[-1]>(q)"
ROOT = f"{VARIANCE} p = Add(v, eps) w = Sqrt(p)"
UNIT = f"f = Cast<to=1>(s) {ROOT} i = Div(one, w) n = Mul(f, i)"
# TO is the model's type.
SPELLINGS = {
    "llama": (17, f"{UNIT} c = Cast<to=TO>(n) y = Mul(g, c)"),
    "gamma before the cast": (17, f"{UNIT} h = Cast<to=1>(g) m = Mul(n, h) y = Cast<to=TO>(m)"),
    "gemma": (17, f"{UNIT} h = Cast<to=1>(g) k = Add(one, h) m = Mul(n, k) y = Cast<to=TO>(m)"),
    "no gamma": (17, f"{UNIT} y = Cast<to=TO>(n)"),
    "node": (23, "y = RMSNormalization<epsilon=1e-3>(s, g)"),
}


def block(body, opset=17, dtype="float", outputs="y", result=None):
    declared = ", ".join(f"{result or dtype}[N,4,4] {name}" for name in outputs)
    text = f"({dtype}[N,4,4] x, {dtype}[N,4,4] r) => ({declared}) {{ s = Add(x, r) {body} }}"
    code, numpy_type = {"float": (1, np.float32), "float16": (10, np.float16)}[dtype]
    return model_of(text.replace("TO", str(code)), opset, g=vector(4, dtype=numpy_type))


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize(("dtype", "outputs"), [("float", "y"), ("float16", "ys")])
def test_each_spelling_reads_the_terms_and_writes_the_results(spelling, dtype, outputs):
    opset, body = SPELLINGS[spelling]
    outcome = fuse_checked(block(body, opset, dtype, outputs))
    assert (outcome.plugin.op_type, outcome.plugin.input[:2]) == ("AddRMSNorm", ["x", "r"])
    assert outcome.plugin.output[1:] == list(outputs[1:])
    assert outcome.attributes["epsilon"] == pytest.approx(1e-3)
    assert "Pow" not in outcome.ops


def test_the_next_sum_may_read_the_cast_inside_the_norm():
    body = f"{UNIT} t = Add(f, n) y = RMSNormalization(t, g)"
    model = block(body.replace("<axes=[-1]>(q)", "(q, last)"), 23)
    assert [op for op in fuse_checked(model).ops if op != "Constant"] == ["AddRMSNorm"] * 2


NEAR_MISSES = {
    "over the tokens": (UNIT.replace("-1", "1") + " y = Mul(n, g)", "axis", "[1]"),
    "epsilon outside the root": (
        f"f = Identity(s) {VARIANCE} w = Sqrt(v) p = Add(w, eps) y = Div(f, p)",
        "operand",
        "after the square root",
    ),
    "clipped": (f"f = Clip(s, zero, two) {ROOT} y = Div(f, w)", "operand", "clamps its sum"),
    "clamped by tensors": (
        f"m = Max(s, x) c = Min(m, r) f = Cast<to=1>(c) {ROOT} y = Div(f, w)",
        "operand",
        "clamps its sum",
    ),
    "variance read": (f"{UNIT} y = Add(n, v)", "outside_reader", "'v'"),
    "rounded on the way": (
        f"{UNIT} c = Cast<to=10>(n) d = Cast<to=1>(c) y = Mul(d, g)",
        "dtype",
        "rounds an intermediate to FLOAT16",
    ),
}


@pytest.mark.parametrize("case", NEAR_MISSES)
def test_near_miss_with_all_sizes_equal(case):
    body, code, words = NEAR_MISSES[case]
    assert_declined(block(body), code, words, {"N": 4})


def test_a_half_sum_with_an_fp32_result_is_declined():
    model = block(f"{UNIT} y = Identity(n)", dtype="float16", result="float")
    assert_declined(model, "dtype", "its sum is FLOAT16 and its result FLOAT")


@pytest.mark.parametrize(
    "body",
    [
        f"f = Identity(s) {ROOT} y = Div(x, w)",
        f"f = Relu(s) {ROOT} y = Div(f, w)",
    ],
    ids=["another tensor's statistics", "no sum"],
)
def test_what_is_no_rmsnorm_of_a_sum_is_no_site(body):
    assert fuse_checked(block(body)).plugins == []
