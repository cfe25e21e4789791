"""Several optimization profiles in one engine."""

import json
from pathlib import Path

import numpy as np
import pytest

import trt_fuse
from support.builder_models import parse, saved
from support.prepared import prepare
from trt_fuse import InputError
from trt_fuse.builder.options import BuildOptions
from trt_fuse.graph_passes.io.model_io import Model

PREFILL, DECODE = "min=x:1x2 opt=x:1x8 max=x:1x16", "x:4x1"
RANGE = {"min": {"x": (1, 2)}, "opt": {"x": (1, 8)}, "max": {"x": (1, 16)}}


@pytest.fixture
def model(tmp_path):
    return saved(
        parse("(float[b,s] x, float[b] t) => (float[b,s] y, float[b] u) { y = Exp(x) u = Neg(t) }"),
        tmp_path,
    )


def inputs(folder, batch, tokens):
    feed = {"x": np.linspace(0, 1, batch * tokens).reshape(batch, tokens), "t": np.ones(batch)}
    np.savez(folder / "in.npz", **{name: array.astype(np.float32) for name, array in feed.items()})
    return folder / "in.npz"


@pytest.mark.parametrize(
    "spelling",
    [
        PREFILL,
        "x:1x8 max=x:1x16 min=x:1x2",
        "MIN = x:[1,2], opt=x=1x8;max=x:1x16",
        {"min": "x:1x2", "opt": {"x": [1, 8]}, "max": "x:1x16"},
    ],
)
def test_spellings_of_a_profile(spelling):
    assert BuildOptions(profiles=[spelling]).profiles == (RANGE,)
    assert BuildOptions(profiles=spelling).profiles == (RANGE,)


def test_an_input_may_be_named_like_a_level_or_a_number():
    (profile,) = BuildOptions(profiles=["min=min:1,0:2 max=min:3,argmax=4"]).profiles
    assert profile == {
        "min": {"min": (1,), "0": (2,)},
        "opt": {},
        "max": {"min": (3,), "argmax": (4,)},
    }


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"profiles": [""]}, "cannot read"),
        ({"profiles": ["min= opt=x:1x2"]}, "cannot read"),
        ({"profiles": ["x:1x2 opt=x:1x3"]}, "at most once each"),
        ({"profiles": [{"x": (1, 2)}]}, 'must map "min"'),
        ({"profiles": [DECODE], "max_shapes": "x:4x4"}, "can't be combined"),
        ({"profiles": ["z:1x2"]}, "Profile 0's opt names 'z'"),
        ({"profiles": ["t:3"]}, "give profile 0's opt as 'x:3x<s>,t:3'"),
        ({"opt_shapes": "z:1x2"}, "--opt-shapes names 'z'"),
        ({"profiles": [DECODE, "z:1x2"]}, "Profile 1's opt names 'z'"),
        ({"profiles": [DECODE, "x:1x2 max=x:1"]}, "Profile 1's max gives 'x' the shape"),
        ({"profiles": ["min=x:1x9 opt=x:1x2", DECODE]}, "'x' in profile 0 contradict"),
        ({"profiles": [DECODE, "t:3"]}, "give profile 1's opt as 'x:3x<s>,t:3'"),
    ],
)
def test_a_bad_profile_is_named(model, options, cause):
    with pytest.raises(InputError, match=cause):
        trt_fuse.check(model, **options)


def test_inputs_must_fit_one_profile_and_the_others_are_named_as_unchecked(model, tmp_path):
    profiles = [PREFILL, DECODE]
    with pytest.raises(InputError, match="outside every profile"):  # though within their envelope
        trt_fuse.check(model, profiles=profiles, inputs=inputs(tmp_path, 4, 8))
    (warning,) = trt_fuse.check(model, profiles=profiles, inputs=inputs(tmp_path, 4, 1)).warnings
    assert warning.startswith("Profile 0 ")


def test_every_profile_is_checked(tmp_path):
    graph = "(float[n] x) => (float[2,?] y) { s = Constant<value_ints=[2,-1]>() y = Reshape(x, s) }"
    model = saved(parse(graph), tmp_path)
    assert trt_fuse.check(model, profiles=["x:4", "x:6"]).checks[0].status == "passed"
    with pytest.raises(InputError, match=r"can't run at .*x:7"):
        trt_fuse.check(model, profiles=["x:4", "x:6 max=x:7"])


def test_a_conversion_is_measured_in_every_profile():
    graph = """(float[n,8] x) => (float[1,1] y) {
        h = MatMul(x, w) size = Abs(h) total = ReduceSum(size) y = Mul(total, total) }"""
    model = Model(parse(graph, w=np.eye(8, dtype=np.float32)), Path())

    def out_of_range(*profiles):
        prepared = prepare(model, (), precision="fp16", profiles=profiles)
        return prepared.converted.conversion.out_of_range

    assert (out_of_range("x:2x8"), out_of_range("x:2x8", "x:512x8")) == ((), ("y",))


def test_a_repair_relies_only_on_what_holds_in_every_profile():
    model = Model(parse("(float[a,b,3] x) => (float[?,3] y) { y = Squeeze(x) }"), Path())

    def repairs(*profiles):
        return [repair.kind for repair in prepare(model, (), profiles=profiles).repairs]

    assert repairs("x:1x2x3", "x:1x5x3") == ["squeeze_axes"]
    assert repairs("x:1x2x3", "x:2x1x3") == []


@pytest.mark.rtx
def test_an_engine_records_its_profiles_and_is_checked_within_them(cli, model):
    flags = ["--profile", *PREFILL.split(), "--profile", DECODE, "--triton-repo=served"]
    done = cli("build", model, "--backend=rtx", *flags)
    assert done.status == 0, done.err
    record = json.loads(Path("model.engine.json").read_text())
    assert [p["max"] for p in record["profiles"]] == [
        {"x": [1, 16], "t": [1]},
        {"x": [4, 1], "t": [4]},
    ]
    assert record["profile"] == record["profiles"][0]
    config = Path("served/model/config.pbtxt").read_text()
    assert 'profile: ["0", "1"]' in config
    assert "dims: [-1, -1]" in config  # though each profile fixes the batch

    recorded = record["checks"]["graph"]["detail"]
    assert trt_fuse.check(model, "model.engine").checks[0].detail == recorded
    assert cli("check", model, "model.engine", "--opt-shapes", DECODE).status == 0
    between = cli("check", model, "model.engine", "--profile", "x:4x8")
    assert (between.status, "outside the profile" in between.err) == (2, True)
