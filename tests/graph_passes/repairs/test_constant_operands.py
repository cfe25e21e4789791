import numpy as np
import pytest

from support.graphs import model_of, ops_of
from support.repaired import assert_left_alone, assert_rtx_builds, repaired

KIND = "constant_operands"
BODIES = {
    "reshaped axes": "a = Reshape(last, last) y = ReduceMean(x, a)",
    "axes from the rank": "s = Shape(x) r = Size(s) a = Sub(r, second) y = ReduceMax(x, a)",
    "a range of axes": "s = Shape(x) r = Size(s) a = Range(i1, r, i1) y = ReduceL2(x, a)",
    "one half of a Split": "a, b = Split<num_outputs=2>(pair) y = ReduceSum(x, b)",
    "through a large table": "a = Gather(table, second) y = ReduceMin(x, a)",
    "NonZero": "n = NonZero(mask) a = Reshape(n, last) y = ReduceSum(x, a)",
    "Squeeze": "a = Neg(last) u = Unsqueeze(x, a) y = Squeeze(u, a)",
    "CumSum": "a = Abs(i1) y = CumSum(x, a)",
    "K": """s = Shape<start=1, end=2>(x) f = Cast<to=1>(s) r = Sqrt(f) c = Floor(r)
        k = Cast<to=7>(c) y, i = TopK(x, k)""",
    "pads": "t = Transpose(pads) p = Reshape(t, last) y = Pad(x, p)",
    "Pad's axes": 'a = Neg(last) y = Pad(x, pair, "", a)',
    "split": "s = Add(pair, second) z, y = Split<axis=2>(x, s)",
    "repeats": "r = Concat<axis=0>(second, pair) y = Tile(x, r)",
    "scales": 's = Cast<to=1>(pair) y = Resize<axes=[1,2]>(x, "", s)',
    "Trilu": "k = Neg(i1) y = Trilu(x, k)",
    "training_mode": 't = Cast<to=9>(zero) y = Dropout(x, "", t)',
    "in a branch": """a = Neg(last) m = ReduceMax<keepdims=0>(x) c = Greater(m, zero) y = If(c) <
        then_branch = t () => (float[N,1,5] p) { p = ReduceSum(x, a) },
        else_branch = e () => (float[N,1,5] q) { b = Abs(a) q = ReduceMax(x, b) }>""",
}
CONSTANTS = {
    "i1": np.int64(1),
    "pair": np.array([1, 2]),
    "table": np.arange(100),
    "mask": np.array([0, 1, 1]),
    "pads": np.array([[0, 0], [1, 0], [0, 2]]),
}


def model(body, **options):
    return model_of(
        f"(float[N,4,5] x) => (float[?,?,?] y) {{ {body} }}", 18, **CONSTANTS, **options
    )


@pytest.mark.parametrize("name", BODIES)
def test_a_computed_operand_becomes_a_constant(name):
    assert not repaired(model(BODIES[name]), KIND).needs_profile


def test_in_a_local_function():
    functions = """<domain: "local", opset_import: ["" : 18]>
        Total(x, n) => (y) { a = Neg(n) y = ReduceSum(x, a) }"""
    result = repaired(model("y = local.Total(x, last)", functions=functions), KIND)
    assert ops_of(result.model) == ["Constant", "ReduceSum"]


def test_axes_that_the_profile_settles():
    from_batch = model("s = Shape<end=1>(x) a = Sub(s, second) y = ReduceSum(x, a)")
    assert repaired(from_batch, KIND, ({"x": (3, 4, 5)},) * 2).needs_profile
    assert_left_alone(from_batch, ({"x": (2, 4, 5)}, {"x": (3, 4, 5)}), because="at run time")


@pytest.mark.parametrize(
    "body",
    [
        "y = ReduceSum(x, last)",
        "a = Constant<value_ints=[1]>() y = ReduceSum(x, a)",
        "k = Shape<end=1>(x) y, i = TopK(x, k)",
        "r = RandomUniform<shape=[1], low=1.0, high=3.0>() k = Cast<to=7>(r) y, i = TopK(x, k)",
    ],
)
def test_constants_and_shape_tensors_that_vary_stay(body):
    assert_left_alone(model(body), ({"x": (3, 4, 5)},) * 2)


@pytest.mark.rtx
def test_tensorrt_builds_them():
    spectrum = """(float[1,400] x) => (float[1,?,?,2] y) {
        w = HannWindow(length) step = Div(length, four) y = STFT(x, step, w) }"""
    stft = model_of(spectrum, length=np.int64(128), four=np.int64(4))
    assert_rtx_builds({"STFT": stft} | {name: model(body) for name, body in BODIES.items()})
