"""`precision` keeps comparisons, indices and counts as they are, and still converts the layers."""

import numpy as np
import pytest

import trt_fuse
from support.builder_models import parse, saved
from support.narrow_runs import converted, run

TOKENS = 2100  # past the whole numbers of both types
RNG = np.random.default_rng(0)
X = RNG.standard_normal((TOKENS, 8), np.float32)
CONSTANTS = {
    "w": RNG.standard_normal((8, 8), np.float32) / 3,
    "v": RNG.standard_normal((8, 8), np.float32) / 3,
    "zero": np.float32(0),
    "half": np.float32(0.5),
    "one": np.float32(1),
    "full": np.float32(255),
    "middle": np.float32(100),
    "wide": np.array([8]),
    "late": np.float32(TOKENS - 3),
    "length": np.float32(TOKENS),
    "lowest": np.float32(-np.inf),
    "table": np.arange(TOKENS, dtype=np.float32),
    "axis": np.int64(0),
    "eight": np.int64(8),
    "ones": np.array([1]),
    "tokens": np.array([TOKENS]),
    "yes": np.bool_(True),
}
INPUTS = {"x": X, "given": CONSTANTS["table"], "valid": np.ones(TOKENS, bool)}
FUNCTIONS = """
    <domain: "custom", opset_import: ["" : 18]>
    Rounded (i) => (o) { o = Round(i) }"""

pytestmark = pytest.mark.parametrize("precision", ["fp16", "bf16"])


def model_of(body, **more):
    """`body` makes `y` of `x`, `given` and `valid`."""
    inputs = f"float[{TOKENS},8] x, float[{TOKENS}] given, bool[{TOKENS}] valid"
    words = set(body.replace("(", " ").replace(")", " ").replace(",", " ").split())
    used = {name: value for name, value in CONSTANTS.items() if name in words}
    functions = FUNCTIONS * ("custom." in body)
    return parse(
        f"({inputs}) => (float[{TOKENS},8] y) {{ {body} }} {functions}", 18, **used, **more
    )


def before_and_after(model, folder, precision):
    return run(model, INPUTS), run(converted(model, folder, precision), INPUTS)


def is_narrow(tensors, *names):
    return [tensors[name].dtype.itemsize == 2 for name in names]


POSITIONS = {
    "a range": "p = Range(zero, length, one)",
    "a table": "p = Identity(table)",
    "an input": "p = Mul(given, one)",
    "a mask's running sum": "m = Cast<to=1>(valid) c = CumSum(m, axis) p = Sub(c, one)",
    "a running sum of ones": """m = ConstantOfShape<value=float[1] {1}>(tokens)
        p = CumSum<exclusive=1>(m, axis)""",
    "a mask times a triangle": """m = Cast<to=1>(valid) square = Concat<axis=0>(tokens, tokens)
        all = Expand(one, square) upper = Trilu(all) p = MatMul(m, upper)""",
    "a branch": f"""p = If(yes) <
        then_branch = a () => (float[{TOKENS}] q) {{ q = Range(zero, length, one) }},
        else_branch = b () => (float[{TOKENS}] r) {{ r = Neg(table) }}>""",
    "a running sum of ones made from data": """z = Mul(given, zero) m = Add(z, one)
        p = CumSum(m, axis)""",
    "a branch that reads a shape": f"""p = If(yes) <
        then_branch = a () => (float[{TOKENS}] q) {{
            n = Shape(given) m = Expand(one, n) q = CumSum(m, axis) }},
        else_branch = b () => (float[{TOKENS}] r) {{ r = Neg(table) }}>""",
}


@pytest.mark.parametrize("positions", POSITIONS.values(), ids=POSITIONS)
def test_a_comparison_of_positions_is_exact(tmp_path, precision, positions):
    model = model_of(f"""{positions} column = Unsqueeze(p, ones) gap = Sub(column, late)
        seen = GreaterOrEqual(gap, zero) a = MatMul(x, w) b = Where(seen, a, zero)
        y = MatMul(b, v)""")
    before, after = before_and_after(model, tmp_path, precision)
    np.testing.assert_array_equal(after["seen"], before["seen"])
    assert is_narrow(after, "a", "v") == [True, True]


@pytest.mark.parametrize("kind", [kind for kind in POSITIONS if kind != "an input"])
def test_so_is_a_distance_between_them(tmp_path, precision, kind):
    model = model_of(f"""{POSITIONS[kind]} column = Unsqueeze(p, ones) gap = Sub(column, late)
        bias = Mul(gap, half) a = MatMul(x, w) b = Add(a, bias) y = MatMul(b, v)""")
    before, after = before_and_after(model, tmp_path, precision)
    np.testing.assert_array_equal(after["bias"], before["bias"], strict=True)
    assert is_narrow(after, "a", "v") == [True, True]


DECISIONS = {
    "the largest": "top = ReduceMax(s, ones) hot = Equal(s, top) d = Cast<to=1>(hot)",
    "after a norm": """gain = Expand(one, wide) n = LayerNormalization(s, gain)
        top = ReduceMax(n, ones) hot = Equal(n, top) d = Cast<to=1>(hot)""",
    "a threshold": "hot = Less(s, middle) d = Cast<to=1>(hot)",
    "ArgMax": "i = ArgMax<axis=1>(s) d = Cast<to=1>(i)",
    "TopK": "top, i = TopK(s, ones) d = Cast<to=1>(i)",
    "Hardmax": "d = Hardmax(s)",
    "UINT8": "i = Cast<to=2>(s) d = Cast<to=1>(i)",
    "INT16": "i = Cast<to=5>(s) d = Cast<to=1>(i)",
    "CastLike": "i = CastLike(s, eight) d = Cast<to=1>(i)",
    "BOOL": "r = Relu(g) i = Cast<to=9>(r) d = Cast<to=1>(i)",
    "through FP64": "r = Cast<to=11>(s) i = Cast<to=7>(r) d = Cast<to=1>(i)",
    "through a sequence": "r = SequenceConstruct(s) i = SequenceAt(r, axis) d = Ceil(i)",
    "Floor": "d = Floor(s)",
    "Sign": "d = Sign(g)",
    "Mod": "d = Mod<fmod=1>(s, one)",
    "a function": "d = custom.Rounded(s)",
    "a subgraph": f"""d = If(yes) <
        then_branch = a () => (float[{TOKENS},8] q) {{ q = Round(s) }},
        else_branch = b () => (float[{TOKENS},8] r) {{ r = Neg(s) }}>""",
    "after a subgraph": f"""i = If(yes) <
        then_branch = a () => (float[{TOKENS},8] q) {{ q = Abs(s) }},
        else_branch = b () => (float[{TOKENS},8] r) {{ r = Neg(s) }}> d = Round(i)""",
}


@pytest.mark.parametrize("decision", DECISIONS.values(), ids=DECISIONS)
def test_a_decision_on_a_layers_scores_is_exact(tmp_path, precision, decision):
    model = model_of(f"""g = MatMul(x, w) e = Sigmoid(g) s = Mul(e, full) {decision}
        a = MatMul(x, v) y = Add(a, d)""")
    before, after = before_and_after(model, tmp_path, precision)
    np.testing.assert_array_equal(after["d"], before["d"], strict=True)
    assert is_narrow(after, "g", "s", "a") == [False, False, True]


def blocks(block, ending="y = Identity(h3)"):
    """Three residual blocks. `block` makes `b#` of `a#`."""
    layer = f"a# = MatMul(h#, w) {block} o# = MatMul(b#, v) h@ = Add(h#, o#)"
    layers = (layer.replace("#", str(i)).replace("@", str(i + 1)) for i in range(3))
    return f"h0 = Identity(x) {' '.join(layers)} {ending}"


PRODUCTS = ("a0", "o0", "a1", "o1", "a2", "o2")
STILL_NARROW = {
    "an IsNaN guard": "n# = IsNaN(a#) b# = Where(n#, zero, a#)",
    "a guard that compares a tensor with itself": "n# = Equal(a#, a#) b# = Where(n#, a#, zero)",
    "a guard for infinities": "n# = Equal(a#, lowest) t# = Tanh(a#) b# = Where(n#, zero, t#)",
    "a spelled-out LeakyRelu": "n# = Greater(a#, zero) t# = Mul(a#, half) b# = Where(n#, a#, t#)",
    "a router": """g# = MatMul(h#, router) t# = ReduceMax(g#, ones) n# = Equal(g#, t#)
        b# = Where(n#, a#, zero)""",
}


@pytest.mark.parametrize("block", STILL_NARROW.values(), ids=STILL_NARROW)
def test_a_comparison_in_each_block_leaves_its_products_in_16_bits(tmp_path, precision, block):
    model = model_of(blocks(block), router=CONSTANTS["w"].T)
    assert all(is_narrow(run(converted(model, tmp_path, precision), INPUTS), *PRODUCTS))


@pytest.mark.parametrize(
    ("scores", "last"), [("s = MatMul(h3, w)", "s"), ("s = Softmax(h3)", "o2")]
)
def test_a_final_argmax_keeps_only_the_last_layer(tmp_path, precision, scores, last):
    ending = f"{scores} i = ArgMax<axis=1>(s) d = Cast<to=1>(i) y = Add(x, d)"
    after = run(converted(model_of(blocks("b# = Tanh(a#)", ending)), tmp_path, precision), INPUTS)
    assert is_narrow(after, last) == [False]
    assert all(is_narrow(after, *set(PRODUCTS) - {last}))


def test_what_is_quantized_is_not_rounded_twice(tmp_path, precision):
    body = """q = QuantizeLinear(x, step) r = DequantizeLinear(q, step)
        k = DequantizeLinear(u, step) a = MatMul(r, k) s = Add(a, half) t = Relu(s)
        i = QuantizeLinear(t, step) d = DequantizeLinear(i, step)
        b = MatMul(d, k) c = Tanh(b) y = MatMul(c, v)"""
    model = model_of(body, step=np.float32(0.02), u=RNG.integers(-50, 50, (8, 8), np.int8))
    model.opset_import[0].version = 21
    before, after = before_and_after(model, tmp_path, precision)
    np.testing.assert_array_equal(after["i"], before["i"], strict=True)
    assert is_narrow(after, "r", "k", "v") == [False, False, True]
    assert trt_fuse.check(saved(model, tmp_path), precision=precision).checks[0].status == "passed"
