"""Options are declared once, and the keywords and flags follow from that."""

import inspect
import pickle
import typing

import pytest

import trt_fuse
from support.public_api import commands
from trt_fuse import InputError
from trt_fuse.builder import options
from trt_fuse.builder.options import OPTIONS, BuildOptions
from trt_fuse.graph_passes.precision.formats import FORMATS

KEYWORDS = {
    "build": options.BuildKeywords,
    "fuse": options.FuseKeywords,
    "check": options.CheckKeywords,
    "pipeline": options.PipelineKeywords,
    "bench engine": options.BenchKeywords,
}


def test_the_typed_keywords_are_the_declared_options():
    assert typing.get_type_hints(options.BuildKeywords).keys() == OPTIONS.keys()
    assert all(each.__annotations__.keys() <= OPTIONS.keys() for each in KEYWORDS.values())


@pytest.mark.parametrize(
    ("function", "command"),
    [
        ("build", "build"),
        ("build_all", "build"),
        ("build_pipeline", "pipeline"),
        ("fuse", "fuse"),
        ("check", "check"),
    ],
)
def test_a_function_shows_its_keywords_and_refuses_others(function, command):
    function = getattr(trt_fuse, function)
    shown = inspect.signature(function).parameters
    assert shown.keys() & OPTIONS.keys() == KEYWORDS[command].__annotations__.keys()
    assert (shown["cache"].default, shown["cache"].annotation) == (True, bool)
    for name in {"precison", *OPTIONS} - shown.keys():
        with pytest.raises(TypeError, match=f"unexpected keyword argument '{name}'"):
            function("a", "b", **{name: None})


@pytest.mark.parametrize("command", KEYWORDS)
def test_a_command_has_a_flag_for_each_keyword(command):
    flags = commands(*command.split())[f"trt-fuse {command}"]
    taken = {name for name, option in OPTIONS.items() if option.flag in flags}
    assert taken == KEYWORDS[command].__annotations__.keys()


@pytest.mark.parametrize(
    ("name", "spellings", "value"),
    [
        ("fusions", ["b, a,b", ["a", "b"]], ("a", "b")),
        ("outputs", ["y,x,", {"x", "y"}], ("x", "y")),
        ("opt_shapes", ["x:2x3", {"x": [2, 3]}], {"x": (2, 3)}),
        ("workspace", ["4GB", "4g", " 4000 MB", "4000000000B", 4 * 10**9], 4 * 10**9),
        ("workspace", ["0.5GiB", "512Mi", "512mib"], 2**29),
        ("optimization_level", [0], 0),
        ("compute_capability", ["8.9", "89", "sm_89", "SM89", 89, 8.9, (8, 9), [(8, 9)]], (89,)),
        ("compute_capability", ["12.0,86", "sm_86 sm_120", (120, 86), [8.6, "120"]], (86, 120)),
        *(("precision", [name], name) for name in FORMATS),
    ],
)
def test_spellings_give_one_value_that_survives_a_copy(name, spellings, value):
    for spelling in spellings:
        read = BuildOptions(**{name: spelling})
        assert getattr(read, name) == value
        assert BuildOptions(**vars(read)) == pickle.loads(pickle.dumps(read)) == read


@pytest.mark.parametrize(
    ("name", "values", "cause"),
    [
        ("workspace", ["4096", "1.5"], "no unit"),
        ("workspace", ["lots", "-1GB", "4GBs", ""], "not a size"),
        ("workspace", [0, "0", "0MB", -1, "99999999999TB"], "out of range"),
        ("optimization_level", [-1, 6, 2.5, "high"], "from 0 to 5"),
        ("compute_capability", ["8", "ada", "", "8.9.1", "sm_90a", 0], "as 8.9, 89 or sm_89"),
        ("max_builds", [1], "2 or more"),
        ("precision", ["int8"], "fp16 or bf16, or fp8"),
        ("error_limit", [-0.1, 5, float("nan")], "such as 0.05 for 5%"),
        ("rtol", [-1, float("nan")], "finite number"),
        ("atol", [-1, float("nan"), float("inf")], "finite number"),
        ("outputs", [",", []], "names no output"),
    ],
)
def test_a_bad_value_is_refused_before_the_model_is_read(name, values, cause):
    for value in values:
        with pytest.raises(InputError, match=cause):
            trt_fuse.build("missing.onnx", **{name: value})
