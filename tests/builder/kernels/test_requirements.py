"""A kernel gets only the types and shapes that it is proven right for."""

import pytest

from support.graphs import model_of
from support.user_kernels import assert_near_miss, fuse_with, kernel_of
from trt_fuse import InputError
from trt_fuse.graph_passes import fuse

ADD = "(a, b) => (y) { y = Add(a, b) }"


def sum_of(a, b, y=None):
    return model_of(f"({a} x, {b} z) => ({y or a} y) {{ y = Add(x, z) }}")


def test_by_default_inputs_are_alike():
    assert fuse_with(kernel_of(ADD), sum_of("float[n,6]", "float[n,6]")).plugins


@pytest.mark.parametrize(
    ("options", "a", "b", "code", "words"),
    [
        ({}, "float[n,6]", "float[6]", "operand", "input 1 shaped as input 0"),
        ({}, "float[n,6]", "float[n,1]", "shape", "[n,1] is not [n,6]"),
        ({}, "float[n,6]", "float[m,6]", "shape", "[m,6] isn't known to be [n,6]"),
        ({}, "float[?,6]", "float[?,6]", "shape", "isn't known to be"),
        ({}, "int32[6]", "int32[6]", "dtype", "as float32, float16 or bfloat16, not int32"),
        ({}, "double[6]", "double[6]", "dtype", "'x' is DOUBLE, which no plugin takes"),
        ({}, "float", "float", "shape", "not 0"),
        ({}, "float[]", "float[]", "shape", "the rank of 'x' isn't known"),
        ({"dtypes": {"b": ["float16"]}}, "float[6]", "float[6]", "dtype", "b as float16, not"),
        ({"ranks": [2, 3]}, "float[6]", "float[6]", "shape", "of rank 2 or 3, not 1"),
        ({"threads": lambda a, b: a.size}, "float[2000]", "float[2000]", "shape", "2000 threads"),
        ({"outputs": lambda a, b: [a.shape[::-1]]}, "float[n,6]", "float[n,6]", "shape", "[6,n]"),
        ({"outputs": lambda a, b: [[a.size]]}, "float[2,6]", "float[2,6]", "shape", "[12] is not"),
    ],
)
def test_what_the_kernel_would_get_wrong_is_skipped(options, a, b, code, words):
    assert_near_miss(kernel_of(ADD, **options), sum_of(a, b), code, words)


def test_a_broadcast_shows_in_the_output_even_with_no_requirement():
    kernel = kernel_of(ADD, requires=lambda a, b: {})
    model = sum_of("float[1,6]", "float[4,1]", "float[4,6]")
    assert_near_miss(kernel, model, "shape", "output 0 must have the graph's shape")


@pytest.mark.parametrize(("shape", "fuses"), [("n,8", 1), ("n,6", 0), ("8,n", 0)])
def test_a_requirement_with_arithmetic(shape, fuses):
    kernel = kernel_of(
        "(a) => (y) { y = Exp(a) }", requires=lambda a: {"whole vectors": (a.shape[-1] % 4, 0)}
    )
    model = model_of(f"(float[{shape}] x) => (float[{shape}] y) {{ y = Exp(x) }}")
    outcome = fuse_with(kernel, model)
    assert (len(outcome.plugins), len(outcome.codes)) == (fuses, 1 - fuses)


def test_a_scalars_size_is_like_any_other():
    kernel = kernel_of(ADD, ranks=[0], blocks=lambda a, b: a.size.ceil_div(256))
    assert fuse_with(kernel, sum_of("float", "float")).plugins


@pytest.mark.parametrize(("width", "fuses"), [(8, 1), (6, 0)])
def test_a_size_as_a_divisor(width, fuses):
    kernel = kernel_of(ADD, requires=lambda a, b: {"whole rows a block": (256 % a.size, 0)})
    assert len(fuse_with(kernel, sum_of(f"float[{width}]", f"float[{width}]")).plugins) == fuses


def test_an_output_shape_is_proven_from_symbols_and_parameters():
    kernel = kernel_of(
        "<axis: int = 1> (a) => (y) { e = Exp(a) y = Transpose <perm = [1, 0]> (e) }",
        ranks=[2],
        outputs=lambda a, axis: [(a.shape[axis], a.size // a.shape[axis])],
    )
    text = "(float[n,m] x) => (float[m,n] y) { e = Exp(x) y = Transpose <perm = [1, 0]> (e) }"
    assert fuse_with(kernel, model_of(text)).ops == ["CompiledKernel"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"blocks": lambda a, b: a.shape[2]}, r"`blocks` .* rank \[1, 1\]: IndexError"),
        ({"blocks": lambda a, b: 1 if a.size < 9 else 2}, "isn't known until the engine runs"),
        ({"requires": lambda a, b: {"alike": a.shape == b.shape}}, "a pair of what must be equal"),
        ({"blocks": lambda a, b: 1 if a.size == b.size else 2}, "can't be compared"),
        ({"blocks": lambda a, b: 1.5}, "must give one integer, not a float"),
        ({"blocks": lambda a: 1}, "takes 1 positional argument"),
        ({"outputs": lambda a, b: a.shape}, r"must give a list of 1 shape"),
        ({"outputs": lambda a, b: [a.shape] * 2}, r"must give a list of 1 shape"),
        ({"requires": lambda a, b: [(a.shape, b.shape)]}, "must give a dict"),
        ({"requires": lambda a, b: {"rows": a.size}}, "unlike that of 'rows'"),
    ],
)
def test_a_faulty_rule_names_its_own_line(options, words):
    (rule,) = options.values()
    with pytest.raises(InputError, match=words) as raised:
        fuse(sum_of("float[6]", "float[6]"), [], [kernel_of(ADD, **options).fusion])
    assert str(raised.value).startswith(f"{__file__}:{rule.__code__.co_firstlineno}: ")
