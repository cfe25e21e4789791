"""With the limit on work lowered, a small model is checked as a large one would be."""

import dataclasses
import re

import numpy as np
import pytest

import trt_fuse
from support.builder_models import damage_the_rewrite, parse, saved, with_attribute
from trt_fuse import CheckError
from trt_fuse.builder.checks import checker, stretches, workload
from trt_fuse.builder.checks import engine as engine_check
from trt_fuse.builder.checks.baseline import run_baseline
from trt_fuse.builder.checks.compare import Tolerance
from trt_fuse.builder.checks.reference import Evaluator
from trt_fuse.builder.checks.rounding import check_rounding
from trt_fuse.builder.checks.sites import PluginRunner
from trt_fuse.builder.common import backends
from trt_fuse.builder.common.profile import resolve_profile
from trt_fuse.builder.common.signature import model_inputs
from trt_fuse.graph_passes.io.model_io import Model, load_model
from trt_fuse.plugins.host import Format
from trt_fuse.plugins.ops import evaluate

RNG = np.random.default_rng(0)
# The start of a model at 600 tokens fits the limit below, and its wide end doesn't.
WEIGHTS = {
    "w": RNG.standard_normal((8, 8), np.float32),
    "up": RNG.standard_normal((8, 256), np.float32),
    "gamma": np.ones(8, np.float32),
    "beta": np.zeros(8, np.float32),
    "one": np.float32(1),
    "axis": np.int64(1),
}


@pytest.fixture(autouse=True)
def low_limit(monkeypatch):
    monkeypatch.setattr(workload, "MAX_FLOPS", 2e6)


def tokens(body="h = Identity(x)", inputs="float[b,n,8] x"):
    return parse(f"({inputs}) => (float[b,m,256] y) {{ {body}  y = MatMul(h, up) }}", **WEIGHTS)


def baseline_of(proto, folder, opt, low=None, high=None, feeds=(), **options):
    profile = resolve_profile(model_inputs(proto.graph), low, opt, high)
    return run_baseline(Model(proto, folder), [profile], feeds, (), with_partial=True, **options)


def shapes_of(baseline):
    return [case.shapes["x"] for case in baseline.cases]


def test_only_the_shapes_that_cost_too_much_shrink(tmp_path):
    baseline = baseline_of(tokens(), tmp_path, "x:1x600x8", "x:1x5x8", "x:3x900x8")
    assert shapes_of(baseline) == [(1, 128, 8), (1, 5, 8), (3, 32, 8)]
    assert baseline.scope == (
        "opt shapes reduced to x:1x128x8, min shapes, max shapes reduced to x:3x32x8 "
        "(opt shapes, max shapes need --full-check; 1 of 2 nodes ran at max shapes)"
    )


def test_equal_axes_stay_equal_and_others_unequal(tmp_path):
    inputs = "float[1,n,8] x, float[1,?,8] like_x, float[1,t,8] text"
    model = tokens("s = Add(x, like_x)  h = Concat<axis=1>(s, text)", inputs)
    (case,) = baseline_of(model, tmp_path, "x:1x900x8,like_x:1x900x8,text:1x500x8").cases
    assert [shape[1] for shape in case.shapes.values()] == [64, 64, 48]


def test_given_inputs_are_cropped_and_none_is_dropped(tmp_path):
    feeds = [{"x": RNG.standard_normal((1, 600, 8), np.float32)} for _ in range(4)]
    baseline = baseline_of(tokens(), tmp_path, "x:1x600x8", feeds=feeds)
    for case, feed in zip(baseline.cases, feeds, strict=True):
        np.testing.assert_array_equal(case.feed["x"], feed["x"][:, :128])
    assert "4 sets of inputs, such as input set 1 reduced to x:1x128x8" in baseline.scope


@pytest.mark.parametrize(
    "body",
    [
        "s = Constant<value_ints=[1,600,8]>()  h = Reshape(x, s)",
        "i = Constant<value_ints=[599]>()  last = Gather<axis=1>(x, i)  h = Add(x, last)",
    ],
)
def test_a_model_that_refuses_smaller_shapes_runs_at_its_own(tmp_path, body):
    baseline = baseline_of(tokens(body), tmp_path, "x:1x600x8")
    assert (shapes_of(baseline), baseline.scope) == ([(1, 600, 8)], "opt shapes")


def test_within_a_profile_only_its_cheapest_shapes_run(tmp_path):
    shapes = ("x:1x600x8", "x:1x400x8", "x:2x900x8")
    baseline = baseline_of(tokens(), tmp_path, *shapes, shrink="within its profile")
    assert shapes_of(baseline) == [(1, 400, 8)]


def test_given_inputs_that_no_profile_holds_run_as_they_are(tmp_path):
    feeds = [{"x": np.ones((1, 500, 8), np.float32)}]
    baseline = baseline_of(
        tokens(), tmp_path, "x:1x600x8", feeds=feeds, shrink="within its profile"
    )
    assert shapes_of(baseline) == [(1, 500, 8)]


def test_a_large_model_shrinks_until_its_activations_are_smaller_than_its_weights(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(stretches, "LARGE_MODEL", 0)
    assert shapes_of(baseline_of(tokens(), tmp_path, "x:1x100x8")) == [(1, 2, 8)]


@pytest.mark.parametrize(
    ("node", "first", "second", "multiplications"),
    [
        ("MatMul(a, b)", "2,30,40", "40,50", 2 * 30 * 40 * 50),
        ("Gemm<transA=1>(a, b)", "40,30", "40,50", 30 * 40 * 50),
        ("Conv(a, b)", "1,4,10,10", "6,4,3,3", 6 * 8 * 8 * 36),
        ('Einsum<equation="...ij,...kj->...ik">(a, b)', "7,3,4", "7,5,4", 7 * 3 * 4 * 5),
    ],
)
def test_the_work_of_a_product(tmp_path, monkeypatch, node, first, second, multiplications):
    monkeypatch.setattr(workload, "_FLOPS_PER_VALUE", 0)
    model = parse(f"(float[{first}] a, float[{second}] b) => (float y) {{ y = {node} }}")
    assert workload.Workload(Model(model, tmp_path)).flops({}) == 2 * multiplications


@pytest.mark.parametrize(
    ("use", "fault"),
    [
        (
            "d = Equal(p, count)  e = Cast<to=1>(d)  f = Mul(e, zero)",
            "'d', from Equal .* at opt shapes differs",
        ),
        ("f = Sin(p)", "'h' at opt shapes is off by"),
    ],
)
def test_positions_that_bf16_breaks_only_at_full_length_fail(tmp_path, use, fault):
    def model(rounding):
        body = f"""zero = Sub(x, x)  ones = Add(zero, one)  count = CumSum(ones, axis)
                   {rounding}  {use}  h = MatMul(f, w)"""
        return tokens(body)

    exact, narrow = model("p = Identity(count)"), model("q = Cast<to=16>(count) p = Cast<to=1>(q)")
    baseline = dataclasses.replace(baseline_of(exact, tmp_path, "x:1x600x8"), precision="bfloat16")

    def check(baseline):
        return check_rounding(
            Model(exact, tmp_path), Model(narrow, tmp_path), baseline, Tolerance()
        )

    assert check(dataclasses.replace(baseline, partial=None)).status == "passed"
    assert re.search(fault, check(baseline).detail)


def test_a_conversion_that_was_measured_on_a_crop_says_so(tmp_path):
    x = RNG.standard_normal((1, 600, 8), np.float32)
    np.savez(tmp_path / "in.npz", x=x)
    files = saved(tokens(), tmp_path), tmp_path / "out.onnx"
    options = {"precision": "fp16", "inputs": tmp_path / "in.npz"}
    (warning,) = trt_fuse.fuse(*files, **options).warnings
    assert "on a crop of --inputs" in warning
    assert trt_fuse.fuse(*files, **options, full_check=True).warnings == ()


@pytest.fixture
def normed(tmp_path):
    body = "s = Add(x, r)  h = LayerNormalization(s, gamma, beta)"
    return saved(tokens(body, "float[b,n,8] x, float[b,n,8] r"), tmp_path)


def test_a_right_model_passes_and_full_check_shrinks_nothing(normed):
    reduced = trt_fuse.check(normed, opt_shapes="x:1x600x8").checks[0]
    full = trt_fuse.check(normed, opt_shapes="x:1x600x8", full_check=True).checks[0]
    assert reduced.status == full.status == "passed"
    assert "1 site at opt shapes reduced to x:1x128x8,r:1x128x8 (" in reduced.detail
    assert "1 site at opt shapes;" in full.detail


def test_a_wrong_site_fails_at_the_smaller_shapes_and_at_the_full_ones(normed, monkeypatch):
    damage_the_rewrite(monkeypatch, with_attribute("epsilon", 0.1))
    with pytest.raises(CheckError, match=r"at opt shapes reduced to .* \(and 2 more\)"):
        trt_fuse.check(normed, opt_shapes="x:1x600x8")


def test_a_plugin_that_is_wrong_only_at_the_full_shapes_fails(normed, monkeypatch):
    def run(op, attributes, inputs, _):
        outputs = evaluate(op, attributes, inputs)
        return [(y + (y.shape[1] == 600)).astype(np.float32) for y in outputs]

    runner = PluginRunner(lambda *_: [Format.LINEAR], run)
    monkeypatch.setattr(checker, "gpu_plugin_runner", lambda: runner)
    with pytest.raises(CheckError, match=r"^The sites check failed: .* at opt shapes in LINEAR"):
        trt_fuse.check(normed, opt_shapes="x:1x600x8")


@pytest.mark.rtx
def test_the_engine_runs_only_at_shapes_that_its_profile_holds(normed, monkeypatch):
    trt_fuse.build(
        normed, backend="rtx", check=False, min_shapes="x:1x400x8", opt_shapes="x:1x600x8"
    )
    original, lengths = Evaluator(load_model(normed)), []

    def run(job):
        lengths.extend(feed["x"].shape[1] for feed in job.feeds)
        return [{0: original(feed)} for feed in job.feeds]

    monkeypatch.setattr(backends.Backend, "why_no_run", lambda backend: None)
    monkeypatch.setattr(engine_check, "run_in_child", run)
    result = trt_fuse.check(normed, normed.with_suffix(".engine")).checks[2]
    assert (result.status, lengths) == ("passed", [400])
    assert "opt shapes need --full-check" in result.detail
