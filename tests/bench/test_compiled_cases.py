"""The cases whose kernels are compiled: pointwise groups, and users' kernels."""

import json

import numpy as np
import pytest
from typer.testing import CliRunner

from support.user_kernels import EXAMPLE, edited_example
from trt_fuse.bench import report
from trt_fuse.bench.cases.pointwise import CASES as POINTWISE_CASES
from trt_fuse.bench.choice import choose_cases
from trt_fuse.bench.kernels import Measurement
from trt_fuse.bench.targets import floor_target
from trt_fuse.bench.workload import inputs_of
from trt_fuse.cli.commands import app
from trt_fuse.errors import InputError, TrtFuseError
from trt_fuse.plugins.harness.numpy_run import specs_of
from trt_fuse.plugins.host import Layer, TensorSpec

SMALL = ('("float16", 2048, 768)', '("float16", 5, 24)')
GROUPS = {
    "swiglu": lambda gate, up: gate / (1 + np.exp(-gate)) * up,
    "gated residual": lambda x, gate, skip: x * np.tanh(gate) + skip,
    "bias silu": lambda x, bias: (x + bias) / (1 + np.exp(-x - bias)),
    "bit mask": lambda x, flags: x * (flags % 2),
}


def bench(*arguments):
    words = ["bench", "kernels", *map(str, arguments)]
    return CliRunner().invoke(app, words, catch_exceptions=False)


def layer_of(case, specs):
    plugin = case.plugin(specs)
    assert sorted(plugin.order) == list(range(len(specs)))
    return Layer(case.op, plugin.fields, [specs[index] for index in plugin.order])


@pytest.mark.parametrize("case", POINTWISE_CASES, ids=lambda case: case.label)
def test_each_group_is_one_plugin_with_the_right_reference(case):
    layer = layer_of(case, inputs_of(case)[1])
    assert layer.outputs == [TensorSpec(case.shape, np.dtype(case.dtype))]
    moved = sum(spec.nbytes for spec in (*layer.inputs, *layer.outputs))
    target = floor_target(Measurement(case, moved, 1, 1, {}))
    assert target == (0.75 if case is POINTWISE_CASES[-1] else 0.9)

    inputs = case.make_inputs((3, 8), np.random.default_rng(0))
    wanted = GROUPS[case.mode](*(array.astype(np.float64) for array in inputs))
    np.testing.assert_allclose(case.expected(inputs)[0], wanted, atol=1e-5)


def test_ours_run_unless_a_file_is_named():
    assert choose_cases("pointwise", [], pytest.fail) == POINTWISE_CASES
    cases = choose_cases("", [EXAMPLE / "kernels.py"], pytest.fail)
    assert [case.label for case in cases][:2] == [
        "rms_norm 8192x4096 float16",
        "rms_norm 4096x8192 bfloat16",
    ]
    for case in cases:
        assert layer_of(case, case.specs).outputs == case.specs[:1]
        assert report.shortfalls(Measurement(case, 10**9, 100.0, 1.0, {})) == []


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_a_kernel_is_held_to_its_definition(tmp_path, dtype):
    small = (SMALL[0], SMALL[1].replace("float16", dtype))
    file = edited_example(tmp_path, small, ('{"x":', '{"epsilon": 0.5, "x":'))
    (case,) = choose_cases("5x24", [file], pytest.fail)
    assert case.label == f"rms_norm 5x24 {dtype} epsilon=0.5"
    inputs, specs = inputs_of(case)
    assert specs == specs_of(inputs, case.format) == case.specs
    x, weight = (array.astype(np.float64) for array in inputs)
    right = x / np.sqrt((x * x).mean(-1, keepdims=True) + 0.5) * weight
    (expected,) = case.expected(inputs)
    assert case.disagreement(right.astype(dtype), expected) is None
    assert "off by" in case.disagreement((right * 1.1).astype(dtype), expected)
    for wrong in (np.nan, np.inf, 100):
        one_wrong = right.astype(dtype)
        one_wrong[3, 7] = wrong
        assert case.disagreement(one_wrong, expected)
    nothing = np.full_like(expected, np.nan)
    assert "no finite value" in case.disagreement(nothing.astype(dtype), nothing)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (("(width,)", "(1,)"), r"kernels.py:5: Cannot time rms_norm .*a weight for each column"),
        (("rsqrtf", "rsqrt_f"), r"rms_norm.cu\(\d+\): error"),
        (("for dtype, rows, width in [", "for dtype, rows, width in 0 * ["), "Give it `examples`"),
    ],
)
def test_mistakes_are_found_before_a_gpu_is_needed(tmp_path, change, message):
    with pytest.raises(InputError, match=message):
        bench("--kernels", edited_example(tmp_path, change))


@pytest.mark.gpu
def test_a_users_kernel_is_timed_beside_the_floor(tmp_path):
    result = bench("--kernels", edited_example(tmp_path), "--json", tmp_path / "run.json")
    cases = json.loads((tmp_path / "run.json").read_text())["cases"]
    assert [case["op"] for case in cases] == ["rms_norm"] * 4
    assert cases[0]["bytes"] == 2 * (2 * 8192 * 4096 + 4096)
    assert all(case["us"] > 0 and case["floor_us"] > 0 and not case["peers"] for case in cases)
    assert "rms_norm 8192x4096 float16" in result.stdout
    assert "No peer" not in result.stdout


@pytest.mark.gpu
def test_a_wrong_kernel_is_not_timed(tmp_path):
    file = edited_example(tmp_path, SMALL, ("value * value", "value * value * 2"))
    with pytest.raises(TrtFuseError, match="is wrong, so it wasn't timed"):
        bench("--kernels", file, "--only", "5x24")


@pytest.mark.gpu
def test_every_group_is_checked_and_timed(tmp_path):
    bench("--only", "pointwise", "--no-peers", "--json", tmp_path / "run.json")
    cases = json.loads((tmp_path / "run.json").read_text())["cases"]
    assert [case["mode"] for case in cases] == [case.mode for case in POINTWISE_CASES]
    assert cases[0]["bytes"] == 3 * 2 * 8192 * 4096
