import pytest

from trt_fuse import InputError
from trt_fuse.builder.common.shapes import parse_shapes
from trt_fuse.cli.arguments import with_shapes_joined


@pytest.mark.parametrize(
    "typed",
    [
        "t:1 x:1X3X4",
        "t:1, x:1x3x4,",
        "t:1 , x:1x3x4",
        "t:1; x:1*3*4",
        "t=1 x=1\N{MULTIPLICATION SIGN}3\N{MULTIPLICATION SIGN}4",
        "t: 1 x: 1 x 3 x 4",
        "t:[1] x:[1, 3, 4]",
        "t:[1] x:[1 3 4]",
        "t:(1,) x:(1, 3, 4)",
        "t:1 'x':[1x3x4]",
        "t:1\N{NO-BREAK SPACE}x:1x3x4",
    ],
)
@pytest.mark.parametrize("after", [["model.onnx"], ["run:1.onnx"], ["-j", "2"], ["--", "a:1"], []])
def test_shapes_may_be_typed_as_several_words(typed, after):
    _, value, *rest = with_shapes_joined(["--opt-shapes", *typed.split(" "), *after])
    assert (parse_shapes(value, "--opt-shapes"), rest) == ({"t": (1,), "x": (1, 3, 4)}, after)


def test_the_first_shape_may_follow_an_equals_sign():
    assert with_shapes_joined(["--max-shapes=t:1", "x:2"]) == ["--max-shapes=t:1 x:2"]


def test_a_file_that_looks_like_a_shape_stays_a_file(tmp_path):
    (model := tmp_path / "epoch=3").touch()
    words = ["--opt-shapes", "t:1", str(model)]
    assert with_shapes_joined(words) == words


@pytest.mark.parametrize("second", ["x:1xNx4", "x:1.5", "x:[1,3", "x:<batch>x3"])
def test_a_mistyped_shape_is_reported_as_a_shape(second):
    _, value = with_shapes_joined(["--opt-shapes", "t:1", second])
    with pytest.raises(InputError, match="--opt-shapes: cannot read 'x:"):
        parse_shapes(value, "--opt-shapes")
