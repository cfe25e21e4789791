import numpy as np
import pytest

from support.builder_models import parse
from trt_fuse import InputError
from trt_fuse.builder.common.profile import profile_around, require_within, resolve_profile
from trt_fuse.builder.common.signature import model_inputs


def inputs_of(declarations):
    graph = f"({declarations}) => (float y) {{ y = Constant<value_float=0.0>() }}"
    return model_inputs(parse(graph).graph)


UNET = inputs_of("float[batch,4,?,?] sample, int64[batch] timestep, float[77] text")


def test_opt_shapes_alone_fix_the_profile_and_the_axes_of_one_name():
    profile = resolve_profile(UNET, None, "sample:2x4x8x8", None)
    assert profile.opt == {"sample": (2, 4, 8, 8), "timestep": (2,), "text": (77,)}
    assert profile.min == profile.max == profile.opt
    assert list(profile.distinct()) == ["opt"]


def test_each_level_takes_what_it_lacks_from_opt():
    profile = resolve_profile(UNET, "timestep:1", "sample:2x4x8x8", "sample:4x4x16x32")
    assert profile.min == {"sample": (1, 4, 8, 8), "timestep": (1,), "text": (77,)}
    assert profile.max == {"sample": (4, 4, 16, 32), "timestep": (4,), "text": (77,)}


def test_without_opt_the_largest_shapes_are_the_usual_ones():
    profile = resolve_profile(UNET, "sample:1x4x8x8", None, "sample:4x4x16x16")
    assert profile.opt == profile.max != profile.min


def test_missing_shapes_print_the_flag_to_pass():
    with pytest.raises(InputError) as error:
        resolve_profile(UNET, None, None, None)
    assert "--opt-shapes 'sample:<batch>x4x<size>x<size>,timestep:<batch>'" in str(error.value)


def test_the_printed_flag_keeps_the_sizes_already_given():
    with pytest.raises(InputError, match="--opt-shapes 'sample:3x4x<size>x<size>,timestep:3'"):
        resolve_profile(UNET, None, "timestep:3", None)


@pytest.mark.parametrize(
    ("shapes", "cause"),
    [
        ((None, "smaple:2x4x8x8", None), "Its inputs are: sample, timestep, text"),
        ((None, "sample:2x4x8", None), "declares [batch,4,?,?]"),
        ((None, "sample:2x3x8x8", None), "declares [batch,4,?,?]"),
        ((None, "sample:2x4x8x8,timestep:1", None), "'batch' 2 in 'sample' but 1 in 'timestep'"),
        (("sample:2x4x9x8", "sample:2x4x8x8", None), "min <= opt <= max"),
        ((None, "sample:2x4x8x8", "timestep:1"), "min <= opt <= max"),
    ],
)
def test_contradictions_are_named(shapes, cause):
    with pytest.raises(InputError) as error:
        resolve_profile(UNET, *shapes)
    assert cause in str(error.value)


def feed(batch, size):
    shapes = {"sample": (batch, 4, size, size), "timestep": (batch,), "text": (77,)}
    return {name: np.zeros(shape) for name, shape in shapes.items()}


def test_a_profile_around_inputs_holds_them_all_and_no_more():
    feeds = [feed(2, 8), feed(1, 16), feed(3, 4)]
    profile = profile_around(UNET, feeds)
    levels = [level["sample"] for level in (profile.min, profile.opt, profile.max)]
    assert levels == [(1, 4, 4, 4), (2, 4, 8, 8), (3, 4, 16, 16)]
    require_within([profile], feeds)
    with pytest.raises(InputError, match=r"'sample' the shape \[2,4,17,17\], outside"):
        require_within([profile], [feed(2, 17)])


def test_weights_listed_as_inputs_need_no_shape():
    model = parse("(float[n] x, float[m] w) => (float[n] y) { y = Add(x, w) }", w=np.float32([1]))
    assert [i.name for i in model_inputs(model.graph)] == ["x"]


def test_an_input_of_an_unknown_type_is_refused():
    model = parse("(float[1] x) => (float[1] y) { y = Relu(x) }")
    model.graph.input[0].type.tensor_type.elem_type = 99
    with pytest.raises(InputError, match="'x' is not a tensor of numbers"):
        model_inputs(model.graph)


def test_a_size_of_minus_one_is_dynamic():
    model = parse("(float[1,3] x) => (float[?,3] y) { y = Relu(x) }")
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = -1
    assert resolve_profile(model_inputs(model.graph), None, "x:5x3", None).opt == {"x": (5, 3)}


@pytest.mark.parametrize(
    ("declaration", "cause"),
    [
        ("string[2] x", "not a tensor of numbers"),
        ("seq(float[2]) x", "not a tensor of numbers"),
        ("float[] x", "declares no shape"),
    ],
)
def test_inputs_that_tensorrt_cannot_take(declaration, cause):
    with pytest.raises(InputError, match=cause):
        inputs_of(declaration)
