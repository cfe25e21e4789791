import pytest

from support.graphs import model_of, ops_of
from support.repaired import assert_left_alone, assert_rtx_builds, repaired

KIND = "squeeze_axes"
ONE_BATCH = {"x": (1, 2, 4)}, {"x": (1, 9, 4)}


def model(result="[T,4]", opset=17, source="[N,T,4]"):
    return model_of(
        f"(float{source} x) => (float{result} y) {{ h = Neg(x) y = Squeeze(h) }}", opset
    )


@pytest.mark.parametrize("opset", [11, 17])
def test_an_axis_that_the_profile_fixes_at_one(opset):
    assert repaired(model(opset=opset), KIND, ONE_BATCH, {"N": 1}).needs_profile


def test_no_axis_is_ever_one():
    result = repaired(model("[N,T,4]"), KIND, ({"x": (2, 2, 4)}, {"x": (5, 9, 4)}))
    assert "Squeeze" not in ops_of(result.model)


def test_a_fixed_shape_in_a_dynamic_model_needs_no_profile():
    text = "(float[N,4] x) => (float[4] y) { h = ReduceSum(x, first) y = Squeeze(h) }"
    assert not repaired(model_of(text), KIND).needs_profile


def test_a_rank_that_changes_within_the_profile():
    assert_left_alone(model(), ({"x": (1, 2, 4)}, {"x": (2, 2, 4)}), because="[0] at the profile's")


def test_dynamic_sizes_without_a_profile():
    assert_left_alone(model(), because="isn't known")


def test_a_static_model_stays():
    assert_left_alone(model("[2,4]", source="[1,2,4]"))


@pytest.mark.rtx
def test_tensorrt_builds_it():
    assert_rtx_builds({"one batch": model()}, ONE_BATCH)
