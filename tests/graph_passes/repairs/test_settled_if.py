import numpy as np
import pytest

from support.graphs import model_of, ops_of, vector
from support.repaired import assert_left_alone, assert_rtx_builds, repaired

KIND = "settled_if"


def squeeze_if_one(axis, declared="[N,4]", then="a = Squeeze(x, second)"):
    text = f"""(float[N,1,4] x) => (float{declared} y) {{
        s = Shape(x) n = Gather(s, axes) c = Equal(n, second)
        h = If(c) <
            then_branch = t () => (float[?,?] p) <float[4] own = {{1,2,3,4}}> {{
                {then} p = Mul(a, own) }},
            else_branch = e () => (float[N,1,4] q) {{ q = Add(x, w) }}>
        y = Neg(h)
    }}"""
    return model_of(text, axes=np.array([axis]), w=vector(4))


@pytest.mark.parametrize(("axis", "declared", "kept"), [(1, "[N,4]", "Mul"), (2, "[N,1,4]", "Add")])
def test_only_the_branch_that_is_taken_stays(axis, declared, kept):
    ops = set(ops_of(repaired(squeeze_if_one(axis, declared), KIND).model))
    assert ops & {"If", "Shape", "Add", "Mul"} == {kept}


def test_a_nested_if_keeps_what_it_reads():
    then = """z = Squeeze(x, axes) m = ReduceSum<keepdims=0>(x) d = Greater(m, zero) a = If(d) <
        then_branch = u () => (float[N,4] i) { i = Add(z, own) },
        else_branch = v () => (float[N,4] j) { j = Sub(z, w) }>"""
    for sign in (1, -1):
        result = repaired(squeeze_if_one(1, then=then), KIND, x=sign * vector(3, 1, 4))
        assert ops_of(result.model).count("If") == 1


def test_a_condition_on_a_dynamic_size_needs_the_profile():
    model = squeeze_if_one(0)
    assert repaired(model, KIND, ({"x": (1, 1, 4)},) * 2, {"N": 1}).needs_profile
    assert_left_alone(model, ({"x": (1, 1, 4)}, {"x": (2, 1, 4)}))


def test_branches_of_one_shape_stay():
    text = """(float[N] x) => (float[N] y) { y = If(yes) <
        then_branch = t () => (float[N] p) { p = Neg(x) },
        else_branch = e () => (float[N] q) { q = Abs(x) }> }"""
    assert_left_alone(model_of(text, yes=np.True_))


@pytest.mark.rtx
def test_tensorrt_builds_them():
    assert_rtx_builds({"then": squeeze_if_one(1), "else": squeeze_if_one(2, "[N,1,4]")})
