import numpy as np
import pytest

from support.graphs import assert_declined, fuse_checked, model_of, vector
from trt_fuse.graph_passes import FUSIONS
from trt_fuse.plugins.ops.adaln.spec import OPERANDS

GATED = "p = Mul(gate, h) s = Add(x, p)"
NORM = "n = LayerNormalization<epsilon=1e-3>(s, ones, zeros)"
CHAIN = """u = ReduceMean<axes=[-1]>(s) d = Sub(s, u) q = Pow(d, two) v = ReduceMean<axes=[-1]>(q)
    e = Add(v, eps) w = Sqrt(e) n = Div(d, w)"""
SCALED = "f = Add(scale, one) m = Mul(n, f)"
MODULATED = f"{SCALED} y = Add(m, shift)"
BLOCK = f"{GATED} {NORM} {MODULATED}"
ALL = "branch gate scale shift"


def block(body, opset=17, *, outputs="y", dtype="float", channels=4, **shapes):
    """Every axis has the same length, so that a wrong one would still broadcast."""
    rows, samples = f"N,4,{channels}", f"N,1,{channels}"
    shapes = {"x": rows, "h": rows, "gate": samples, "scale": samples, "shift": samples} | shapes
    inputs = ", ".join(f"{dtype if n in 'xh' else 'float'}[{s}] {n}" for n, s in shapes.items())
    declared = ", ".join(f"{dtype}[?,?,?] {name}" for name in outputs)
    return model_of(
        f"({inputs}) => ({declared}) {{ {body} }}",
        opset,
        ones=np.ones(channels, np.float32),
        zeros=np.zeros(channels, np.float32),
        g=vector(channels),
        b=vector(channels, seed=2),
    )


def operands(node):
    given = {attribute.name for attribute in node.attribute if attribute.i}
    return " ".join(name for name in OPERANDS if f"with_{name}" in given)


def fused(model, sizes=None, **options):
    return fuse_checked(model, {"N": 4} | (sizes or {}), **options)


SPELLINGS = {
    "flux": (BLOCK, ALL),
    "commuted": (
        f"p = Mul(h, gate) s = Add(p, x) {NORM} f = Add(one, scale) m = Mul(f, n)"
        " y = Add(shift, m)",
        ALL,
    ),
    "decomposed": (f"{GATED} {CHAIN} {MODULATED}", ALL),
    "n + n * scale": (f"{GATED} {NORM} k = Mul(n, scale) m = Add(n, k) y = Add(m, shift)", ALL),
    "casts that change nothing": (
        "p = Mul(gate, h) c = Cast<to=1>(p) t = Add(x, c) s = Cast<to=1>(t)"
        f" {NORM} {SCALED} k = Cast<to=1>(m) y = Add(k, shift)",
        ALL,
    ),
    "no gate": (f"s = Add(x, h) {NORM} {MODULATED}", "branch scale shift"),
    "weights": (
        f"{GATED} n = LayerNormalization(s, g, b) {MODULATED}",
        "branch gate gamma beta scale shift",
    ),
    "no modulation": (f"{GATED} y = LayerNormalization(s, g, b)", "branch gate gamma beta"),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_each_spelling_becomes_the_plugin_alone(spelling):
    body, expected = SPELLINGS[spelling]
    outcome = fused(block(body))
    assert (outcome.ops, operands(outcome.plugin), outcome.codes) == (["AdaLN"], expected, [])


@pytest.mark.parametrize("shape", ["N,4,4", "1,4,4", "4,4", "4", "M,1,4"])
def test_the_modulation_may_be_per_token_or_shared(shape):
    outcome = fused(block(BLOCK, scale=shape, shift=shape, outputs="ys"), {"M": 1})
    assert (outcome.ops, outcome.plugin.output) == (["AdaLN"], ["y", "s"])


def test_a_gate_for_each_token_is_known_by_its_split():
    body = f"a, k = Split<axis=-1>(gate) p = Mul(h, a) s = Add(x, p) {NORM} {MODULATED}"
    assert fused(block(body, gate="N,4,8")).plugin.input == ["x", "h", "a", "scale", "shift"]


def test_a_batch_of_one_does_not_turn_the_modulation_into_weights():
    shapes = dict.fromkeys(["scale", "shift"], "1,1,4")
    outcome = fused(block(f"s = Add(x, h) {CHAIN} {MODULATED}", **shapes))
    assert (outcome.ops, operands(outcome.plugin)) == (["AdaLN"], "branch scale shift")


def test_ones_and_zeros_of_a_real_width_are_dropped():
    assert operands(fused(block(BLOCK, channels=3072)).plugin) == ALL


def test_the_final_norm_unsqueezes_after_adding_one():
    body = """n = LayerNormalization(x, ones) k = Add(scale, one) f = Unsqueeze(k, second)
        m = Mul(n, f) y = Add(m, shift)"""
    outcome = fused(block(body, scale="N,4"))
    assert (outcome.ops, operands(outcome.plugin)) == (["Unsqueeze", "AdaLN"], "scale shift")


def test_an_rmsnorm_without_a_shift():
    body = f"{GATED} n = RMSNormalization(s, g) f = Add(scale, one) y = Mul(n, f)"
    outcome = fused(block(body, 23))
    assert (outcome.ops, outcome.attributes["norm"]) == (["AdaLN"], "rms")
    assert operands(outcome.plugin) == "branch gate gamma scale"


def test_fp32_arithmetic_in_a_half_model_leaves_no_cast():
    body = f"""a = Cast<to=1>(x) c = Cast<to=1>(h) p = Mul(c, gate) t = Add(a, p) r = Cast<to=10>(t)
        s = Cast<to=1>(r) {NORM} {SCALED} k = Add(m, shift) y = Cast<to=10>(k)"""
    outcome = fused(block(body, dtype="float16", outputs="yr"))
    assert (outcome.ops, outcome.plugin.output) == (["AdaLN"], ["y", "r"])


def test_the_second_modulation_of_a_norm_reads_the_sum_of_the_first():
    outcome = fused(block(f"{BLOCK} k = Add(gate, one) z = Mul(n, k)", outputs="yz"))
    assert outcome.ops == ["AdaLN"] * 2
    assert [node.input[0] for node in outcome.plugins] == ["x", "s"]


def test_a_residual_is_not_taken_for_a_shift():
    body = f"n = LayerNormalization(h, ones) {SCALED} s = Add(x, m) y = LayerNormalization(s, g, b)"
    assert fused(block(body)).ops == ["AdaLN", "AddLayerNorm"]


def test_a_shape_of_an_intermediate_keeps_nothing_alive():
    shapes = "i = Shape(p) j = Shape(m) k = Max(i, j) z = Expand(shift, k)"
    outcome = fused(block(f"{BLOCK} {shapes}", outputs="yz"))
    assert not {"Mul", "Add", "LayerNormalization"} & set(outcome.ops)


PARTS = {
    "gate for each row": (BLOCK, {"gate": "N,4,1"}, "branch scale shift"),
    "shift for each row": (BLOCK, {"shift": "N,4,1"}, "branch gate scale"),
    "product read": (BLOCK, {"outputs": "yp"}, "branch scale shift"),
    "scaled result read": (BLOCK, {"outputs": "ym"}, "branch gate scale"),
    "sum rounded": (
        f"t = Add(x, h) r = Cast<to=10>(t) s = Cast<to=1>(r) {NORM} {MODULATED}",
        {},
        "scale shift",
    ),
    "scale made from the sum": (
        f"{GATED} {NORM} k = Tanh(s) f = Add(k, one) y = Mul(n, f)",
        {},
        "scale",
    ),
    "tokens reshaped": (
        f"t = Add(x, h) k = Shape(x) s = Reshape(t, k) {NORM} {MODULATED}",
        {},
        "scale shift",
    ),
}


@pytest.mark.parametrize("case", PARTS)
def test_what_the_plugin_cannot_take_stays_outside_it(case):
    body, options, expected = PARTS[case]
    assert operands(fused(block(body, **options)).plugin) == expected


ALONE = f"s = Relu(x) {NORM} {MODULATED}"
NEAR_MISSES = {
    "scale for each row": (ALONE, {"scale": "N,4,1"}, "shape", "along the channels"),
    "over two axes": (ALONE.replace("epsilon=1e-3", "axis=1"), {}, "axis", "[1, 2]"),
    "over the tokens": (f"s = Relu(x) {CHAIN.replace('-1', '1')} {MODULATED}", {}, "axis", "[1]"),
    "norm read": (ALONE, {"outputs": "yn"}, "outside_reader", "'n'"),
    "rounded on the way": (
        f"s = Relu(x) {NORM} {SCALED} c = Cast<to=10>(m) k = Cast<to=1>(c) y = Add(k, shift)",
        {},
        "dtype",
        "rounds an intermediate to FLOAT16",
    ),
}


@pytest.mark.parametrize("case", NEAR_MISSES)
def test_near_miss(case):
    body, options, code, words = NEAR_MISSES[case]
    assert_declined(block(body, **options), code, words, {"N": 4}, fusions=["adaln"])


@pytest.mark.parametrize(
    ("body", "options"),
    [
        (f"s = Add(x, h) {NORM} f = Add(scale, two) y = Mul(n, f)", {}),
        ("p = Mul(g, h) s = Add(x, p) y = LayerNormalization(s, g, b)", {}),
        (BLOCK, {"outputs": "yn"}),
    ],
    ids=["2 + scale", "layer scale", "declined"],
)
def test_add_layernorm_keeps_what_adaln_leaves(body, options):
    assert fused(block(body, **options)).plugin.op_type == "AddLayerNorm"


def test_it_wins_over_transpose_layernorm():
    model = block(f"s = Transpose<perm=[0,2,1]>(x) {NORM} {MODULATED}")
    assert fused(model).ops == ["Transpose", "AdaLN"]
    others = [name for name in FUSIONS if name != "adaln"]
    assert fused(model, fusions=others).plugin.op_type == "TransposeLayerNorm"
