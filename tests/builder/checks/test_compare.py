import ml_dtypes
import numpy as np
import pytest

from trt_fuse.builder.checks.compare import ACCUMULATED, ROUNDING, Comparison, Tolerance

VALUES = np.linspace(-4, 4, 1000, dtype=np.float32)


def verdict(actual, expected, precision="float32", defaults=ROUNDING, **tolerance):
    comparison = Comparison("graph", defaults, Tolerance(**tolerance))
    comparison.add("output 'y'", np.asarray(actual), np.asarray(expected), precision)
    return comparison.verdict("1 output")


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_rounding_to_a_type_passes_at_that_type_only(dtype):
    rounded = VALUES.astype(dtype)
    assert verdict(rounded, VALUES, rounded.dtype.name).status == "passed"
    assert verdict(rounded, VALUES, "float32").status == "failed"


@pytest.mark.parametrize("defaults", [ROUNDING, ACCUMULATED])
@pytest.mark.parametrize("precision", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("scale", [0.01, 1, 1000])
def test_one_value_off_by_twice_the_tolerance_fails(defaults, precision, scale):
    expected = VALUES * scale
    for factor, status in ((0.5, "passed"), (2, "failed")):
        actual = expected.copy()
        actual[500] += factor * defaults[precision] * 4 * scale
        assert verdict(actual, expected, precision, defaults).status == status


def test_a_failure_names_the_tensor_the_error_and_the_bounds():
    assert verdict([1.0, 2.5], [1.0, 2.0]).detail == (
        "output 'y' is off by up to 0.5 (allowed: --atol 0.0002 or --rtol 0.0001)"
    )


def test_the_users_bounds_replace_the_defaults():
    assert verdict([1.0, 2.5], [1.0, 2.0], atol=0.6).status == "passed"
    assert verdict([1.0, 2.5], [1.0, 2.0], rtol=0.3).status == "passed"
    assert verdict([1.0, 2.00001], [1.0, 2.0], rtol=0, atol=0).status == "failed"


@pytest.mark.parametrize(
    ("actual", "expected"),
    [(np.nan, 1), (np.inf, 1), (1, np.nan), (1, -np.inf), (np.inf, -np.inf), (np.inf, np.nan)],
)
def test_nan_and_infinity_must_match_at_any_tolerance(actual, expected):
    assert verdict([0.5, actual], [0.5, expected], atol=1e30).status == "failed"


def test_matching_nan_passes_but_is_said_and_never_passes_alone():
    check = verdict([1, np.nan, -np.inf], [1, np.nan, -np.inf])
    assert check.status == "passed"
    assert "2 values are NaN or infinite" in check.detail
    assert verdict([np.nan], [np.nan]).status == "not run"
    assert verdict(np.zeros((0, 3)), np.zeros((0, 3))).status == "not run"


def test_a_masks_fill_does_not_hide_an_error_beside_it():
    assert verdict([-1e9, 1.5], [-1e9, 1.0]).status == "failed"


def test_a_value_too_large_for_fp16_is_expected_as_infinity():
    assert verdict(np.float16([1, np.inf]), np.float32([1, 1e5]), "float16").status == "passed"


def test_shapes_must_be_equal_and_are_not_broadcast():
    assert verdict(np.ones(1), np.ones(())).detail == "output 'y' has shape [1], not []"


def test_only_a_small_share_of_integers_may_differ():
    classes = np.arange(1000) + 2**60
    few, many = classes.copy(), classes.copy()
    few[:5] += 1
    many[:20] += 1
    assert "5 integers differ" in verdict(few, classes, defaults=ACCUMULATED).detail
    assert "differs in 20 of 1,000" in verdict(many, classes, defaults=ACCUMULATED).detail
    assert verdict(few, classes).status == "failed"
    assert verdict(few, classes, defaults=ACCUMULATED, rtol=0).status == "failed"
    assert verdict([True], [False], "bfloat16", ACCUMULATED).status == "failed"


def by_parts(actual, expected, precision="float16"):
    comparison = Comparison("engine", ACCUMULATED, Tolerance(), by_parts=True)
    comparison.add("output 'y'", actual, expected, precision)
    return comparison.verdict("1 output")


JOINS = {
    "columns": lambda boxes, scores: np.hstack([boxes, scores]),
    "rows": lambda boxes, scores: np.vstack([scores.T, boxes.T]),
    "middle axis": lambda boxes, scores: np.hstack([boxes, scores]).T.reshape(1, 5, 8, 8),
    "then flattened": lambda boxes, scores: np.hstack([boxes, scores]).reshape(1, -1),
    "flattened first": lambda boxes, scores: np.concatenate([boxes, scores, boxes], axis=None),
    "three rows": lambda boxes, scores: np.hstack([boxes * 0 + 300, scores])[:3],
}


@pytest.mark.parametrize("join", JOINS.values(), ids=JOINS)
@pytest.mark.parametrize("scale", [0.01, 1, 100])
def test_an_error_in_the_smaller_part_is_not_hidden_by_the_larger(join, scale):
    rng = np.random.default_rng(0)
    boxes, scores = 640 / (1 + np.exp(rng.normal(0, 4, (64, 4)))), rng.uniform(0.2, 1, (64, 1))
    expected = scale * join(boxes, scores)
    assert by_parts(scale * join(boxes + 5, scores + 0.01), expected).status == "passed"
    check = by_parts(scale * join(boxes, scores + 0.41), expected)
    assert check.status == "failed"
    assert "in its smaller part" in check.detail


def test_parts_whose_scales_fall_gradually_are_judged_apart():
    expected = np.random.default_rng(0).uniform(0, 1, (64, 5)) * [625, 125, 25, 5, 1]
    assert by_parts(expected * 1.01, expected).status == "passed"
    assert by_parts(expected + np.array([0, 0, 0, 0, 0.41]), expected).status == "failed"


def softmax(logits):
    return np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)


@pytest.mark.parametrize("shape", [(7,), (1, 1000), (2, 10), (4, 3, 16), (64, 64)])
@pytest.mark.parametrize(
    "function",
    [np.positive, np.tanh, lambda x: np.maximum(x - 1, 0) + (x > 3), lambda x: softmax(4 * x)],
)
def test_values_that_are_small_by_chance_are_no_part(shape, function):
    rng = np.random.default_rng(0)
    for _ in range(50):
        exact = rng.standard_normal(shape).clip(-2.5, 2.5)
        exact.flat[0] = 2.5
        noisy = exact + rng.uniform(-0.01, 0.01, shape)
        assert by_parts(function(noisy), function(exact), "bfloat16").status == "passed"


def test_pixels_may_be_one_level_off_but_not_all_and_not_two():
    pixels = np.arange(250, dtype=np.uint8)
    some = (pixels % 5 == 0).astype(np.uint8)
    statuses = [by_parts(pixels + error, pixels).status for error in (some, 2 * some, 1)]
    assert statuses == ["passed", "failed", "failed"]
