import ml_dtypes
import numpy as np
import onnx
import pytest

from support.graphs import Outcome, assert_declined, fuse_checked, model_of, run, vector
from trt_fuse.graph_passes import DOMAIN, expand, fuse

GROUPED = "r = Reshape(x, grouped)"
INSTANCE = "i = InstanceNormalization<epsilon=1e-3>(r, ones, zeros)"
BACK = "s = Shape(x) u = Reshape(i, s)"
AFFINE = "a = Mul(u, g) n = Add(a, b)"
NORM = f"{GROUPED} {INSTANCE} {BACK} {AFFINE}"
NODE = "n = GroupNormalization<num_groups=2, epsilon=1e-3>(x, flat_g, flat_b)"
SILU = "e = Sigmoid(n) y = Mul(n, e)"
CHAIN = """m = ReduceMean<axes={0}>(r) d = Sub(r, m) q = Mul(d, d) v = ReduceMean<axes={0}>(q)
    p = Add(v, eps) w = Sqrt(p) i = Div(d, w)"""
CONSTANTS = {
    "grouped": [0, 2, -1],
    "ones": np.ones(2, np.float32),
    "zeros": np.zeros(2, np.float32),
    "g": vector(6, 1, 1),
    "b": vector(1, 6, 1, 1, seed=2),
    "flat_g": vector(6),
    "flat_b": vector(6, seed=2),
    "group_g": vector(2, seed=3),
    "group_b": vector(2, seed=4),
    "pixels": [2, 3],
}


def image(body, opset=17, *, inputs="float[N,6,H,W] x", outputs="float[?,?,?,?] y", **constants):
    text = f"({inputs}) => ({outputs}) {{ {body} }}"
    return model_of(text, opset, ir_version=10, **CONSTANTS | constants)


def work(outcome):
    """The ops that touch an activation, if the rest only arrange weights."""
    return [op for op in outcome.ops if op not in ("Constant", "Reshape")]


SPELLINGS = {
    "instance norm": (13, NORM),
    "swapped operands": (17, f"{GROUPED} {INSTANCE} {BACK} a = Mul(g, u) n = Add(b, a)"),
    "no affine": (17, f"{GROUPED} {INSTANCE} s = Shape(x) n = Reshape(i, s)"),
    "computed ones": (
        18,
        """k = Constant<value_ints=[2]>() o = Expand(one, k) z = ConstantOfShape(k)
        r = Reshape(x, grouped) i = InstanceNormalization<epsilon=1e-3>(r, o, z)"""
        f" {BACK} {AFFINE}",
    ),
    "chain": (14, f"{GROUPED} {CHAIN.format([-1])} {BACK} {AFFINE}"),
    "chain at rank 4": (
        14,
        f"k = Constant<value_ints=[0,2,3,-1]>() r = Reshape(x, k) {CHAIN.format([2, 3])} "
        f"{BACK} {AFFINE}",
    ),
    "node": (21, NODE),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_each_spelling_becomes_the_plugin_alone(spelling):
    opset, body = SPELLINGS[spelling]
    outcome = fuse_checked(image(f"{body} {SILU}", opset), {"H": 5})
    assert work(outcome) == ["GroupNorm"]
    assert outcome.plugin.input[0] == "x"
    assert outcome.attributes == {
        "groups": 2,
        "epsilon": pytest.approx(1e-3),
        "activation": "silu",
        "with_addend": 0,
        "plugin_namespace": DOMAIN,
        "plugin_version": "1",
    }


def test_an_instance_norm_with_weights_of_its_own():
    body = f"{NORM.replace('ones, zeros', 'group_g, group_b')} {SILU}"
    assert fuse_checked(image(body)).ops[-1] == "GroupNorm"


def test_more_groups_than_constants_are_read_for():
    constants = {"ones": np.ones(80, np.float32), "zeros": np.zeros(80, np.float32)}
    constants |= {"grouped": [0, 80, -1], "g": vector(160, 1, 1), "b": vector(160, 1, 1, seed=2)}
    outcome = fuse_checked(image(f"{NORM} {SILU}", inputs="float[N,160,H,W] x", **constants))
    assert outcome.attributes["groups"] == 80


@pytest.mark.parametrize("affine", [False, True])
def test_before_opset_21_the_node_scales_each_group(affine):
    """ONNX's checker refuses this version of the op, so the formula is the reference."""
    body = "u = GroupNormalization<num_groups=2, epsilon=1e-3>(x, group_g, group_b)"
    outputs = f"float[?,?,?,?] {'n' if affine else 'u'}"
    outcome = Outcome(*fuse(image(f"{body} {AFFINE * affine}", 18, outputs=outputs)))
    assert outcome.ops[-1] == "GroupNorm"
    x = vector(2, 6, 3, 5)
    rows = x.reshape(2, 2, -1).astype(float)
    rows = (rows - rows.mean(-1, keepdims=True)) / np.sqrt(rows.var(-1, keepdims=True) + 1e-3)
    want = (rows * CONSTANTS["group_g"][:, None] + CONSTANTS["group_b"][:, None]).reshape(x.shape)
    want = want * CONSTANTS["g"] + CONSTANTS["b"] if affine else want
    np.testing.assert_allclose(run(expand(outcome.fused), {"x": x})[0], want, 1e-4, 1e-4)


def test_before_opset_21_a_scale_for_each_channel_is_declined():
    model = image("y = GroupNormalization<num_groups=2>(x, flat_g, flat_b)", 18)
    fused, report = fuse(model)
    assert fused == model
    assert [site.reason for site in report.skipped] == ["'flat_g' has shape [6], not [2]"]


@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (21, "e = Sigmoid(n) y = Mul(e, n)"),
        (21, "m = Neg(n) e = Exp(m) d = Add(one, e) y = Div(n, d)"),
        (21, "m = Neg(n) e = Exp(m) d = Add(e, one) r = Reciprocal(d) y = Mul(n, r)"),
        (24, "y = Swish(n)"),
    ],
)
def test_each_spelling_of_silu(opset, body):
    assert fuse_checked(image(f"{NODE} {body}", opset)).ops == ["GroupNorm"]


@pytest.mark.parametrize(
    "body",
    [
        "y = Sigmoid(n)",
        "e = Sigmoid(n) y = Mul(x, e)",
        "e = Sigmoid(x) y = Mul(n, e)",
        "h = Mul(n, two) e = Sigmoid(h) y = Mul(n, e)",
        "y = Swish<alpha=1.702>(n)",
        "e = Sigmoid(n) t = Mul(n, e) y = Add(t, n)",
        "e = Sigmoid(n) t = Mul(n, e) y = Add(t, e)",
    ],
)
def test_what_is_not_silu_alone_stays_outside(body):
    assert fuse_checked(image(f"{NODE} {body}", 24)).attributes["activation"] == "none"


def with_addend(addend, body="k = Unsqueeze(t, pixels) x = Add(h, k)", **options):
    return image(f"{body} {NORM} {SILU}", inputs=f"float[N,6,H,W] h, float[{addend}] t", **options)


@pytest.mark.parametrize("addend", ["N,6", "1,6"])
def test_the_time_embedding_is_read_as_the_model_has_it(addend):
    outcome = fuse_checked(with_addend(addend))
    assert work(outcome) == ["GroupNorm"]
    assert (outcome.plugin.input[0], outcome.plugin.input[3]) == ("h", "t")


@pytest.mark.parametrize("addend", ["N,6,1,1", "6,1,1"])
def test_an_addend_of_another_rank_is_reshaped(addend):
    assert work(fuse_checked(with_addend(addend, "x = Add(t, h)"))) == ["GroupNorm"]


@pytest.mark.parametrize("addend", ["N,1,1,1", "N,6,H,1", "6", "6,1", "M,6,1,1"])
def test_a_sum_that_is_not_one_number_a_channel_stays_outside(addend):
    """With M, the image might be the operand that is broadcast."""
    sizes = {"N": 1, "H": 6, "W": 6}
    assert fuse_checked(with_addend(addend, "x = Add(h, t)"), sizes).attributes["with_addend"] == 0


@pytest.mark.parametrize("read", ["float[?,?,?,?] x", "float[?,?,?] r"])
def test_a_sum_that_something_else_needs_stays_outside(read):
    outcome = fuse_checked(with_addend("N,6", outputs=f"float[?,?,?,?] y, {read}"))
    assert outcome.attributes["with_addend"] == 0


def test_the_beta_of_one_norm_is_not_the_addend_of_the_next():
    first = "r0 = Reshape(h, grouped) i0 = InstanceNormalization(r0, ones, zeros) s0 = Shape(h)"
    body = f"{first} u0 = Reshape(i0, s0) a0 = Mul(u0, g) x = Add(a0, b) {NORM} {SILU}"
    assert work(fuse_checked(image(body, inputs="float[N,6,H,W] h"))) == ["GroupNorm"] * 2


@pytest.mark.parametrize(
    "flattened",
    ["x = Reshape(h, rows) r = Reshape(x, grouped)", "r = Reshape(h, grouped)"],
    ids=["as written", "with the two reshapes merged"],
)
def test_the_rank_3_site_of_the_vae(flattened):
    body = f"{flattened} {INSTANCE} u = Reshape(i, rows) {AFFINE}"
    weights = {"g": vector(6, 1), "b": vector(6, 1, seed=2), "rows": [0, 6, -1]}
    model = image(body, inputs="float[N,6,H,W] h", outputs="float[?,?,?] n", **weights)
    assert work(fuse_checked(model)) == ["GroupNorm"]


def test_a_scale_along_another_axis_is_not_gamma():
    model = image(f"{NORM} {SILU}", inputs="float[2,6,6,6] x", g=vector(6, 1))
    assert work(fuse_checked(model)) == ["GroupNorm", "Mul", "Add", "Sigmoid", "Mul"]


MIXED = {
    "the norm in FP32": f"""x = Add(h, t) k = Reshape(x, grouped) r = Cast<to=1>(k) {INSTANCE}
        j = Cast<to=10>(i) s = Shape(x) u = Reshape(j, s) a = Mul(u, half_g) n = Add(a, half_g)
        {SILU}""",
    "autocast": f"""k = Add(h, t) x = Cast<to=1>(k) {NORM} e = Sigmoid(n) z = Mul(n, e)
        y = Cast<to=10>(z)""",
}


@pytest.mark.parametrize("spelling", MIXED)
def test_mixed_precision_stays_in_half(spelling):
    types = {"inputs": "float16[N,6,H,W] h, float16[N,6,1,1] t", "outputs": "float16[?,?,?,?] y"}
    outcome = fuse_checked(image(MIXED[spelling], **types, half_g=vector(6, 1, 1, dtype="f2")))
    assert work(outcome) == ["GroupNorm"]
    assert (outcome.attributes["with_addend"], outcome.attributes["activation"]) == (1, "silu")


def test_a_wider_result_is_not_rounded_to_the_input_type():
    model = image(f"x = Cast<to=1>(h) {NORM} {SILU}", inputs="float16[N,6,H,W] h")
    assert work(fuse_checked(model)) == ["Cast", "GroupNorm"]


def test_bf16_weights_reach_the_plugin_unconverted():
    weights = dict.fromkeys(("flat_g", "flat_b"), vector(6, dtype=ml_dtypes.bfloat16))
    types = {"inputs": "bfloat16[2,6,3,5] x", "outputs": "bfloat16[2,6,3,5] y"}
    outcome = Outcome(*fuse(image(f"{NODE} {SILU}", 21, **types, **weights)))
    assert outcome.plugin.input == ["x", "flat_g", "flat_b"]
    onnx.checker.check_model(expand(outcome.fused).proto, full_check=True)


NEAR_MISSES = {
    "half a channel in a group": ([2, 4, -1], "shape", "whole channels"),
    "groups across images": ([1, 2, -1], "shape", "one image"),
    "images split in two": ([4, 2, -1], "shape", "one image"),
}


@pytest.mark.parametrize("case", NEAR_MISSES)
def test_groups_that_are_not_whole_channels_of_one_image(case):
    grouped, code, words = NEAR_MISSES[case]
    neutral = {"ones": np.ones(grouped[1], "f4"), "zeros": np.zeros(grouped[1], "f4")}
    model = image(f"{NORM} {SILU}", inputs="float[2,6,4,4] x", grouped=grouped, **neutral)
    assert_declined(model, code, words)


def test_other_sites_that_are_declined():
    assert_declined(
        image(f"{NORM} {SILU}", outputs="float[?,?,?,?] y, float[?,?,?] i"), "outside_reader", "'i'"
    )
    plain = f"{GROUPED} {INSTANCE} s = Shape(x) y = Reshape(i, s)"
    assert_declined(image(plain, inputs="float[N,C,H,W] x"), "shape", "no fixed number", {"C": 6})
    assert_declined(image(plain, inputs="float[N,6] x", outputs="float[N,6] y"), "shape", "rank 2")


def test_fp64_is_declined():
    body = f"{GROUPED} {CHAIN.format([2])} s = Shape(x) y = Reshape(i, s)"
    model = image(body, inputs="double[2,6,3,5] x", outputs="double[2,6,3,5] y", eps=1e-3)
    assert_declined(model, "dtype", "DOUBLE")


@pytest.mark.parametrize(
    "body",
    [
        "y = InstanceNormalization(x, flat_g, flat_b)",
        f"{GROUPED} {CHAIN.format([1, 2])} s = Shape(x) y = Reshape(i, s)",
    ],
    ids=["instance norm", "over all groups"],
)
def test_other_normalisations_are_no_site(body):
    outcome = fuse_checked(image(body))
    assert (outcome.plugins, outcome.codes) == ([], [])
