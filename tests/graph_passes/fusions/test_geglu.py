import math

import ml_dtypes
import numpy as np
import pytest

from support.graphs import Outcome, assert_declined, fuse_checked, model_of
from trt_fuse.graph_passes import DOMAIN, fuse

SPLIT = "v, g = Split<axis=-1>(x, halves)"
ERF = "d = Div(g, root) e = Erf(d) p = Add(e, one)"
GELU = f"{ERF} m = Mul(g, p) u = Mul(m, half) y = Mul(v, u)"
AFTER_TANH = "e = Tanh(d) p = Add(one, e) h = Mul(g, half) u = Mul(h, p) y = Mul(u, v)"
CUBIC = f"c = Pow(g, three) k = Mul(c, cubic) s = Add(g, k) d = Mul(s, slope) {AFTER_TANH}"
NUMBERS = {
    "root": math.sqrt(2),
    "inverse": math.sqrt(0.5),
    "slope": math.sqrt(2 / math.pi),
    "cubic": 0.044715,
    "three": 3,
    "one": 1,
    "half": 0.5,
}
BOUNDS = {"halves": [4, 4], "middle": [4], "end": [2**63 - 1], "back": [-4]}


def gated(body, opset=17, *, x="float[N,T,8]", y="float[?,?,?] y", kind=np.float32, **constants):
    numbers = {name: np.asarray(number, kind) for name, number in NUMBERS.items()}
    text = f"({x} x) => ({y}) {{ {body} }}"
    return model_of(text, opset, ir_version=10, **numbers | BOUNDS | constants)


SPELLINGS = {
    "half last": (13, GELU, "none"),
    "half first": (18, f"{ERF} m = Mul(half, p) u = Mul(g, m) y = Mul(u, v)", "none"),
    "value first": (17, f"{ERF} m = Mul(v, g) u = Mul(m, p) y = Div(u, two)", "none"),
    "half plus half": (
        17,
        """d = Mul(inverse, g) e = Erf(d) h = Mul(e, half) p = Add(h, half) u = Mul(g, p)
        y = Mul(v, u)""",
        "none",
    ),
    "computed root": (17, f"r = Sqrt(two) {GELU.replace('root', 'r')}", "none"),
    "node": (20, "u = Gelu(g) y = Mul(v, u)", "none"),
    "tanh node": (20, 'u = Gelu<approximate="tanh">(g) y = Mul(u, v)', "tanh"),
    "tanh": (14, CUBIC, "tanh"),
    "factored tanh": (
        14,
        f"""q = Mul(g, g) k = Mul(cubic, q) s = Add(k, one) l = Mul(g, slope) d = Mul(l, s)
        {AFTER_TANH}""",
        "tanh",
    ),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("gate_first", [0, 1])
def test_each_spelling_becomes_the_plugin_alone(spelling, gate_first):
    opset, body, approximate = SPELLINGS[spelling]
    split = SPLIT.replace("v, g", "g, v") if gate_first else SPLIT
    outcome = fuse_checked(gated(f"{split} {body}", opset))
    assert outcome.ops == ["GeGLU"]
    assert outcome.attributes == {
        "approximate": approximate,
        "gate_first": gate_first,
        "plugin_namespace": DOMAIN,
        "plugin_version": "1",
    }


CUTS = {
    "equal parts": (13, "v, g = Split<axis=2>(x)"),
    "two outputs": (18, "v, g = Split<axis=-1, num_outputs=2>(x)"),
    "slices": (17, "v = Slice(x, first, middle, last) g = Slice(x, middle, end, last)"),
    "from the end": (17, "v = Slice(x, first, back, last) g = Slice(x, back, end, last, second)"),
    "computed bounds": (
        17,
        """z = Shape(x) w = Gather(z, last) k = Add(second, second) o = Add(w, second)
        c = Div(o, k) v = Slice(x, first, c, last) g = Slice(x, c, w, last)""",
    ),
    "every axis listed": (
        17,
        """a = Concat<axis=0>(first, first, first) b = Concat<axis=0>(end, end, middle)
        c = Concat<axis=0>(first, first, middle) z = Concat<axis=0>(end, end, end)
        v = Slice(x, a, b) g = Slice(x, c, z)""",
    ),
}


@pytest.mark.parametrize("cut", CUTS)
def test_each_way_to_take_the_halves(cut):
    opset, body = CUTS[cut]
    assert fuse_checked(gated(f"{body} {GELU}", opset)).ops == ["GeGLU"]


def test_rank_1():
    assert fuse_checked(gated(f"{SPLIT} {GELU}", x="float[8]", y="float[4] y")).ops == ["GeGLU"]


@pytest.mark.parametrize("body", [GELU, CUBIC], ids=["erf", "tanh"])
@pytest.mark.parametrize(("name", "kind"), [("float16", "f2"), ("bfloat16", ml_dtypes.bfloat16)])
def test_constants_rounded_to_half_precision(body, name, kind):
    model = gated(f"{SPLIT} {body}", x=f"{name}[N,T,8]", y=f"{name}[?,?,?] y", kind=kind)
    outcome = fuse_checked(model) if name == "float16" else Outcome(*fuse(model))
    assert outcome.ops == ["GeGLU"]


@pytest.mark.parametrize(
    "body",
    [
        f"{SPLIT} w = Cast<to=1>(g) u = Gelu(w) n = Cast<to=10>(u) y = Mul(v, n)",
        "w = Cast<to=1>(x) v, g = Split<axis=2>(w, halves) u = Gelu(g) n = Mul(v, u) "
        "y = Cast<to=10>(n)",
    ],
)
def test_mixed_precision_stays_in_half(body):
    assert fuse_checked(gated(body, 20, x="float16[N,T,8]", y="float16[?,?,?] y")).ops == ["GeGLU"]


NEAR_MISSES = {
    "along the tokens": ("v, g = Split<axis=1>(x, halves)", "axis", "axis 1"),
    "two of three parts": ("v, g, o = Split<axis=2>(x, thirds)", "shape", "0:3 and 3:6"),
    "a gate of one column": ("v, g = Split<axis=2>(x, uneven)", "shape", "0:7 and 7:8"),
    "the same half twice": (
        "v = Slice(x, first, middle, last) g = Slice(x, first, middle, last)",
        "shape",
        "0:4 and 0:4",
    ),
    "interleaved": (
        "v = Slice(x, first, end, last, step) g = Slice(x, second, end, last, step)",
        "shape",
        "steps of 2",
    ),
}


@pytest.mark.parametrize("case", NEAR_MISSES)
def test_parts_that_are_not_the_halves_of_the_last_axis(case):
    body, code, words = NEAR_MISSES[case]
    bounds = {"thirds": [3, 3, 2], "uneven": [7, 1], "step": [2]}
    assert_declined(gated(f"{body} {GELU}", x="float[8,8,8]", **bounds), code, words)


@pytest.mark.parametrize("read", "vgu")
def test_an_intermediate_that_is_read_elsewhere(read):
    model = gated(f"{SPLIT} {GELU}", y=f"float[?,?,?] y, float[?,?,?] {read}")
    assert_declined(model, "outside_reader", repr(read))


def test_a_width_that_may_be_odd_is_declined():
    model = gated(f"v, g = Split<axis=2, num_outputs=2>(x) {GELU}", 18, x="float[N,T,W]")
    assert_declined(model, "shape", "no fixed length")


def test_a_constant_that_raises_the_rank_is_declined():
    model = gated(f"{SPLIT} {GELU}", y="float[?,?,?,?] y", half=np.full((1, 1, 1, 1), 0.5, "f4"))
    assert_declined(model, "shape", "one rank")


@pytest.mark.parametrize(
    "body",
    [
        GELU.replace("Div(g, root)", "Mul(g, root)"),
        GELU.replace("Div(g, root)", "Div(g, rounded)"),
        GELU.replace("Add(e, one)", "Sub(e, one)"),
        GELU.replace("Add(e, one)", "Add(e, half)"),
        GELU.replace("Mul(g, p)", "Mul(v, p)"),
        GELU.replace("Mul(m, half)", "Mul(m, one)"),
        GELU.replace("Mul(v, u)", "Add(v, u)"),
        GELU.replace("Erf", "Tanh"),
        CUBIC.replace("Pow(g, three)", "Pow(g, two)"),
        CUBIC.replace("Mul(c, cubic)", "Mul(c, half)"),
        f"o = Neg(x) w = Abs(o) a, b = Split<axis=2>(w, halves) {GELU.replace('(v,', '(a,')}",
    ],
)
def test_another_function_is_no_site(body):
    outcome = fuse_checked(gated(f"{SPLIT} {body}", rounded=np.float32(1.414)))
    assert (outcome.plugins, outcome.codes) == ([], [])
