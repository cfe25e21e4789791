import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trt_fuse import InputError
from trt_fuse.builder.common.shapes import parse_shapes, spell_shapes


@pytest.mark.parametrize(
    "spec",
    [
        "sample:2x4x64x64,timestep:2",
        "sample:2X4X64X64, timestep:2,",
        "'sample':2x4x64x64,\"timestep\":2",
        "sample:[2,4,64,64],timestep:[2]",
        "sample:[2,4,64,64] timestep:[2]",
        " sample : [2, 4, 64, 64]\ntimestep:[2,] ",
        "sample:[2,4,64,64],timestep:2,timestep:2",
        {"sample": [2, 4, 64, 64], "timestep": (2,)},
    ],
)
def test_every_spelling_gives_the_same_shapes(spec):
    assert parse_shapes(spec, "--opt-shapes") == {"sample": (2, 4, 64, 64), "timestep": (2,)}


@pytest.mark.parametrize(
    ("spec", "shapes"),
    [
        ("input:0:1x3", {"input:0": (1, 3)}),
        ("'input:0':1x3,onnx::Gather_1:[5]", {"input:0": (1, 3), "onnx::Gather_1": (5,)}),
        ("pixel values:1x3", {"pixel values": (1, 3)}),
        ("t:[],u:scalar", {"t": (), "u": ()}),
        ("past:1x0x8", {"past": (1, 0, 8)}),
    ],
)
def test_unusual_names_and_sizes(spec, shapes):
    assert parse_shapes(spec, "--opt-shapes") == shapes


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ("2x3", "cannot read '2x3'"),
        ("x:2xN", "cannot read 'x:2xN'"),
        ("x:2,3", "cannot read '3'"),
        ("x:2.5x3", "cannot read"),
        ("x:[2,3", "cannot read"),
        ("x:-1x3", "from 0 to 2,147,483,647"),
        ("x:2147483648", "from 0 to 2,147,483,647"),
        ("x:" + "9" * 5000, "from 0 to 2,147,483,647"),
        ("x:2,x:3", "two different shapes"),
        ({"x": [1.5]}, "list of integers"),
        ({"x": 3}, "list of integers"),
        ([("x", [3])], "list of integers"),
    ],
)
def test_what_cannot_be_read_is_refused_with_its_option(spec, cause):
    with pytest.raises(InputError, match=r"^--max-shapes") as error:
        parse_shapes(spec, "--max-shapes")
    assert cause in str(error.value)


@settings(derandomize=True, database=None, deadline=None)
@given(
    st.dictionaries(
        st.from_regex(r"[a-z/][a-z0-9_./:]{0,8}", fullmatch=True),
        st.lists(st.integers(0, 2**31 - 1), max_size=5).map(tuple),
    )
)
def test_shapes_that_a_message_spells_can_be_pasted_back(shapes):
    assert parse_shapes(spell_shapes(shapes), "--opt-shapes") == shapes
