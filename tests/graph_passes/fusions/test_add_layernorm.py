import numpy as np
import pytest

from support.graphs import assert_declined, fuse_checked, model_of, vector
from trt_fuse.graph_passes import DOMAIN, fuse

SUM = "s = Add(x, r)"
NORM = "y = LayerNormalization<epsilon=1e-3>(s, g, b)"
CHAIN = """m = ReduceMean<axes=[-1]>(s) d = Sub(s, m) q = Pow(d, two) v = ReduceMean<axes=[-1]>(q)
    p = Add(v, eps) w = Sqrt(p) n = Div(d, w) a = Mul(n, g) y = Add(a, b)"""
Y = "float[?,?,?] y"


def block(body, opset=17, *, x="N,T,4", r="N,T,4", dtype="float", outputs=Y, **constants):
    constants = {"g": vector(4), "b": vector(4, seed=2), "bias": vector(4, seed=3)} | constants
    text = f"({dtype}[{x}] x, {dtype}[{r}] r) => ({outputs}) {{ {body} }}"
    return model_of(text, opset, **constants)


SUMS = {
    "plain": (SUM, 0),
    "bias on the first term": ("t = Add(x, bias) s = Add(t, r)", 1),
    "bias on the second term": ("t = Add(bias, x) s = Add(r, t)", 1),
    "bias last": ("t = Add(x, r) s = Add(t, bias)", 1),
    "divided by 1": ("t = Add(bias, x) u = Div(t, one) s = Add(u, r)", 1),
}


@pytest.mark.parametrize("spelling", SUMS)
@pytest.mark.parametrize(("opset", "norm"), [(13, CHAIN), (17, NORM)], ids=["chain", "node"])
@pytest.mark.parametrize("with_sum", [0, 1])
def test_each_spelling_becomes_the_plugin_alone(spelling, opset, norm, with_sum):
    body, with_bias = SUMS[spelling]
    outputs = Y + ", float[?,?,?] s" * with_sum
    outcome = fuse_checked(block(f"{body} {norm}", opset, outputs=outputs), {"T": 5})
    assert outcome.ops == ["AddLayerNorm"]
    assert outcome.plugin.input == ["x", "r", "g", "b", *["bias"] * with_bias]
    assert outcome.attributes == {
        "epsilon": pytest.approx(1e-3),
        "with_bias": with_bias,
        "output_sum": with_sum,
        "plugin_namespace": DOMAIN,
        "plugin_version": "1",
    }


@pytest.mark.parametrize(
    "body",
    [
        "t = Add(x, column) s = Add(t, r)",
        "t = Add(x, one) s = Add(t, r)",
        "t = Add(x, bias) u = Div(t, two) s = Add(u, r)",
        "t = Add(x, bias) u = Mul(t, r) s = Add(t, u)",
        "t = Add(x, bias) s = Add(t, t)",
    ],
    ids=["along the tokens", "scalar", "scaled", "read twice", "both terms"],
)
def test_what_is_not_a_private_bias_stays_outside(body):
    model = block(f"{body} {NORM}", x="4,4,4", r="4,4,4", column=vector(4, 1))
    assert fuse_checked(model).attributes["with_bias"] == 0


def test_each_sum_of_a_stack_feeds_the_next():
    body = f"{SUM} {NORM} t = Add(y, s) z = LayerNormalization(t, g, b)"
    outcome = fuse_checked(block(body, outputs="float[?,?,?] z"))
    assert outcome.ops == ["AddLayerNorm"] * 2
    assert [list(node.output) for node in outcome.plugins] == [["y", "s"], ["z"]]


def test_the_beta_of_one_norm_is_not_the_bias_of_the_next():
    body = f"{SUM} {CHAIN} t = Add(y, r) z = LayerNormalization(t, g, b)"
    outcome = fuse_checked(block(body, outputs="float[?,?,?] z"))
    assert outcome.ops == ["AddLayerNorm"] * 2
    assert [len(node.input) for node in outcome.plugins] == [4, 4]


def test_a_term_may_be_the_result_of_another_fusion_after_a_cast():
    first = "t = Transpose<perm=[0,2,1]>(x) n = LayerNormalization(t, g) c = Cast<to=1>(n)"
    outcome = fuse_checked(block(f"{first} s = Add(c, r) {NORM}", x="N,4,T"))
    assert outcome.ops[-2:] == ["TransposeLayerNorm", "AddLayerNorm"]


def test_two_norms_of_one_sum_write_it_once():
    body = f"{SUM} {NORM} z = LayerNormalization(s, b, g)"
    outcome = fuse_checked(block(body, outputs=f"{Y}, float[?,?,?] z, float[?,?,?] s"))
    assert sorted(len(node.output) for node in outcome.plugins) == [1, 2]
    assert "Add" not in outcome.ops


def test_a_reshape_that_keeps_the_rows_moves_after_the_plugin():
    body = f"""t = Add(x, r) c = Shape<start=2>(t) to = Concat<axis=0>(last, c) s = Reshape(t, to)
        {NORM}"""
    outcome = fuse_checked(block(body, outputs="float[?,?] y"))
    assert outcome.attributes["output_sum"] == 0
    assert "Add" not in outcome.ops


@pytest.mark.parametrize(
    ("r", "sizes"), [("M,U,4", {"N": 1, "U": 1}), ("M,U,4", {"M": 1}), ("1,T,4", {}), ("T,4", {})]
)
def test_terms_are_broadcast_by_the_plugin_and_not_by_an_expand(r, sizes):
    outcome = fuse_checked(block(f"{SUM} {NORM}", r=r, outputs=f"{Y}, float[?,?,?] s"), sizes)
    assert outcome.ops == ["AddLayerNorm"]


def test_a_term_that_may_have_one_channel_is_declined():
    assert_declined(block(f"{SUM} {NORM}", r="N,T,C"), "shape", "along the channels", {"C": 1})


def half(body, outputs="float16[?,?,?] y"):
    norm = "n = LayerNormalization(s, g, b) y = Cast<to=10>(n)"
    return block(f"{body} {norm}", dtype="float16", outputs=outputs, bias=vector(4, dtype="f2"))


WIDENED = "t = Add(x, bias) a = Cast<to=1>(t) c = Cast<to=1>(r) s = Add(a, c)"


@pytest.mark.parametrize("body", ["t = Add(x, bias) u = Add(t, r) s = Cast<to=1>(u)", WIDENED])
def test_mixed_precision_stays_in_half(body):
    outcome = fuse_checked(half(body))
    assert (outcome.ops, outcome.attributes["with_bias"]) == (["AddLayerNorm"], 1)


def test_a_sum_that_is_kept_in_fp32_is_not_rounded():
    outcome = fuse_checked(half(WIDENED, "float16[?,?,?] y, float[?,?,?] s"))
    assert outcome.plugin.output[1] == "s"


NEAR_MISSES = {
    "one number a row": (f"{SUM} {NORM}", "4,4,1", "shape", "along the channels"),
    "two axes": (f"{SUM} y = LayerNormalization<axis=1>(s, square)", "4,4,4", "axis", "[1, 2]"),
    "gamma for each token": (f"{SUM} y = LayerNormalization(s, square)", "4,4,4", "operand", "4,4"),
    "rows of two tokens": (
        "t = Add(x, r) s = Reshape(t, pairs) y = LayerNormalization(s, long)",
        "4,4,4",
        "shape",
        "[4,2,8]",
    ),
    "mean read": (
        f"{SUM} n, m = LayerNormalization(s, g) y = Add(n, m)",
        "4,4,4",
        "outside_reader",
        "'m'",
    ),
    "gamma made from the sum": (
        f"{SUM} h = ReduceMax<axes=[0,1], keepdims=0>(s) y = LayerNormalization(s, h)",
        "4,4,4",
        "cycle",
        "'s'",
    ),
}


@pytest.mark.parametrize("case", NEAR_MISSES)
def test_near_miss_with_all_sizes_equal(case):
    body, residual, code, words = NEAR_MISSES[case]
    constants = {"square": vector(4, 4), "long": vector(8), "pairs": [4, 2, 8]}
    assert_declined(block(body, x="4,4,4", r=residual, **constants), code, words)


def test_fp64_is_declined():
    weights = dict.fromkeys("gb", vector(4, dtype=np.float64))
    model = block(f"{SUM} {NORM}", dtype="double", outputs="double[?,?,?] y", **weights)
    assert_declined(model, "dtype", "DOUBLE")


def test_a_term_of_unknown_rank_is_declined():
    model = block(f"{SUM} {NORM}", r="")
    fused, report = fuse(model)
    assert (fused, [site.reason for site in report.skipped]) == (
        model,
        ["the rank of 'r' is unknown"],
    )


@pytest.mark.parametrize("body", ["s = Add(x, bias)", "s = Sub(x, r)", "s = Mul(x, r)"])
def test_what_is_no_residual_sum_is_no_site(body):
    outcome = fuse_checked(block(f"{body} {NORM}"))
    assert (outcome.plugins, outcome.codes) == ([], [])
