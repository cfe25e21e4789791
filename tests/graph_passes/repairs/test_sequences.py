import numpy as np
import pytest

from support.graphs import model_of, ops_of
from support.repaired import assert_left_alone, assert_rtx_builds, repaired

KIND = "sequences"
THREE = "a = Neg(x) b = Abs(x) s = SequenceConstruct(x, a, b)"
JOIN = "y = ConcatFromSequence<axis=1>(t)"
BODIES = {
    "appended": f"""e = SequenceEmpty() s = SequenceInsert(e, x) a = Neg(x)
        t = SequenceInsert(s, a) {JOIN}""",
    "inserted before the last": f"{THREE} c = Exp(x) t = SequenceInsert(s, c, m1) {JOIN}",
    "erased": f"{THREE} r = SequenceErase(s) t = SequenceErase(r, m2) {JOIN}",
    "copied": f"{THREE} t = Identity(s) {JOIN}",
    "stacked": f"{THREE} h = ConcatFromSequence<axis=-1, new_axis=1>(s) y = Flatten(h)",
    "last by length": f"{THREE} n = SequenceLength(s) i = Add(n, m1) y = SequenceAt(s, i)",
    "negative position": f"{THREE} y = SequenceAt(s, m2)",
    "position at run time": f"""{THREE} f = Reshape(x, last) g = Gather(f, i3) c = Less(g, zero)
        i = Where(c, m1, m2) y = SequenceAt(s, i)""",
    "uneven chunks": "s = SplitToSequence<axis=-1>(x, i3) y = SequenceAt(s, m1)",
    "listed lengths": "s = SplitToSequence<axis=1>(x, lengths) y = SequenceAt(s, m2)",
    "dynamic lengths": """n = Shape<end=1>(x) r = Sub(n, second) l = Concat<axis=0>(second, r)
        s = SplitToSequence(x, l) y = SequenceAt(s, m1)""",
    "columns": f"s = SplitToSequence<axis=1>(x) t = SequenceErase(s, i3) {JOIN}",
    "unbound": """s = SplitToSequence<axis=1, keepdims=0>(x)
        y = ConcatFromSequence<axis=0, new_axis=1>(s)""",
    "mapped": f"""{THREE} t = SequenceMap(s, x) <
        body = b (float[N,7] p, float[N,7] q) => (float[N,7] r) {{ z = Mul(p, q) r = Add(z, a) }}>
        {JOIN}""",
    "read in a branch": f"""{THREE} m = ReduceMax<keepdims=0>(x) c = Greater(m, zero) y = If(c) <
        then_branch = t () => (float[N,7] p) {{ p = SequenceAt(s, m1) }},
        else_branch = e () => (float[N,7] q) {{ q = SequenceAt(s, m2) }}>""",
    "appended in a loop": """e = SequenceEmpty() t, h, all = Loop(i3, yes, e, x) <
        body = b (int64 i, bool c, seq(float[N,7]) s, float[N,7] v)
            => (bool d, seq(float[N,7]) s2, float[N,7] w, float f) <float own = {3}> {
            d = Identity(c) f = Cast<to=1>(i) p = Mul(v, own) w = Add(p, f)
            s2 = SequenceInsert(s, w) }>
        j = ConcatFromSequence<axis=1>(t) k = ReduceSum(all) y = Add(j, k)""",
    "read in a loop": f"""{THREE} n = SequenceLength(s) y = Loop(n, "", x) <
        body = b (int64 i, bool c, float[N,7] v) => (bool d, float[N,7] w) {{
            d = Identity(yes) p = SequenceAt(s, i) w = Mul(v, p) }}>""",
}
CONSTANTS = {
    "m1": np.int64(-1),
    "m2": np.int64(-2),
    "i3": np.int64(3),
    "yes": np.True_,
    "lengths": np.array([2, 4, 1], np.int32),
}


def model(body, opset=17):
    return model_of(f"(float[N,7] x) => (float[?,?] y) {{ {body} }}", opset, **CONSTANTS)


@pytest.mark.parametrize("name", BODIES)
def test_no_sequence_is_left(name):
    result = repaired(model(BODIES[name]), KIND)
    assert not [op for op in ops_of(result.model) if "Sequence" in op]


@pytest.mark.parametrize("name", ["uneven chunks", "unbound", "stacked"])
def test_opset_11(name):
    repaired(model(BODIES[name], 11), KIND)


def test_a_length_that_the_profile_fixes():
    rows = model("s = SplitToSequence(x) y = SequenceAt(s, m1)")
    assert repaired(rows, KIND, ({"x": (3, 7)},) * 2).needs_profile
    assert_left_alone(rows, ({"x": (2, 7)}, {"x": (3, 7)}), because="at run time")
    assert_left_alone(rows, ({"x": (10**7, 7)},) * 2, because="too long")


def test_a_loop_that_may_end_early():
    early = "m = ReduceMax<keepdims=0>(v) d = Less(m, one)"
    body = BODIES["appended in a loop"].replace("d = Identity(c)", early)
    assert_left_alone(model(body), because="at run time")


def test_a_position_past_the_end():
    assert_left_alone(model(f"{THREE} y = SequenceAt(s, i3)"), because="outside a sequence of 3")


@pytest.mark.rtx
def test_tensorrt_builds_them():
    assert_rtx_builds({name: model(body) for name, body in BODIES.items()})
