import json
from types import SimpleNamespace

import numpy as np
import pytest
from typer.testing import CliRunner

from trt_fuse.bench import kernels, report
from trt_fuse.bench.case import BF16, FP16, Baseline, Case
from trt_fuse.bench.cases import CASES
from trt_fuse.bench.cases.groupnorm import groupnorm
from trt_fuse.bench.cases.softmax import softmax
from trt_fuse.bench.cases.softmax_cross_entropy import cross_entropy
from trt_fuse.bench.cases.transpose import transpose
from trt_fuse.bench.cases.transpose_layernorm import transpose_layernorm
from trt_fuse.bench.choice import choose_cases
from trt_fuse.bench.kernels import Measurement
from trt_fuse.bench.workload import inputs_of
from trt_fuse.cli.commands import app
from trt_fuse.errors import InputError, TrtFuseError
from trt_fuse.plugins import gpu
from trt_fuse.plugins.harness import accuracy
from trt_fuse.plugins.harness.numpy_run import specs_of
from trt_fuse.plugins.host import Format, Layer
from trt_fuse.plugins.ops import BY_PLUGIN, evaluate

NORM = transpose_layernorm((2, 8, 4, 4), FP16, Format.HWC8)
RESULTS = [
    Measurement(NORM, 10**6, 2.0, 1.6, {"eager": 16.0, "torch.compile": 8.0}),
    Measurement(cross_entropy((4, 7), FP16), 10**8, 100.0, 80.0, {"eager": 100.0, "liger": 99.0}),
    Measurement(groupnorm((1, 32, 2, 2), Format.LINEAR), 10**8, 100.0, 61.0, {}),
]


def bench(*arguments):
    return CliRunner().invoke(
        app, ["bench", "kernels", *map(str, arguments)], catch_exceptions=False
    )


def small_inputs(case):
    """Keeps axis 1, which the attributes may have to divide, unless it is a matmul's."""
    second = case.shape[1] if case.baseline == Baseline.FLOOR else 8
    shape = (2, second, *(min(extent, 4) for extent in case.shape[2:]))
    return case.make_inputs(shape, np.random.default_rng(0))


def test_labels_are_distinct():
    assert len({case.label for case in CASES}) == len(CASES)


@pytest.mark.parametrize("op", BY_PLUGIN)
def test_each_plugin_accepts_its_cases(op):
    for case in (case for case in CASES if case.op == op):
        inputs = small_inputs(case)
        outputs = Layer(case.op, case.attributes, specs_of(inputs, case.format)).outputs
        expected = evaluate(case.op, case.attributes, inputs)
        assert [output.shape for output in outputs] == [array.shape for array in expected]


@pytest.mark.parametrize("op", BY_PLUGIN)
def test_the_pytorch_peer_computes_what_the_plugin_does(op):
    torch = pytest.importorskip("torch")
    for case in (case for case in CASES if case.op == op):
        inputs = [a if a.dtype.kind == "i" else a.astype(np.float64) for a in small_inputs(case)]
        outputs = case.eager()(*map(torch.tensor, inputs))
        for output, expected in zip(outputs, evaluate(op, case.attributes, inputs), strict=True):
            np.testing.assert_allclose(torch.atleast_1d(output), expected, atol=1e-9)


def test_each_missed_target_is_named():
    assert list(map(report.shortfalls, RESULTS)) == [[], ["under 90%", "behind liger"], []]
    assert report.table(RESULTS).splitlines()[3].endswith("| under 90%, behind liger |")


@pytest.mark.parametrize("case", [softmax((4, 7), FP16), transpose((4, 7), FP16)])
@pytest.mark.parametrize(
    ("moved", "floor_us", "missed"),
    [(10**8, 86, []), (10**8, 84, ["under 85%"]), (10**7, 76, []), (10**7, 74, ["under 75%"])],
)
def test_the_targets_of_softmax_and_transpose(case, moved, floor_us, missed):
    assert report.shortfalls(Measurement(case, moved, 100, floor_us, {})) == missed


def test_a_large_transpose_is_checked_by_its_last_rows():
    case = transpose((2100, 2050), FP16)
    (x,), _ = inputs_of(case)
    (expected,) = case.expected([x])
    assert 1000 < len(expected) < 2050
    assert case.disagreement(x.T[-len(expected) :], expected) is None
    assert case.disagreement(x.reshape(2050, 2100)[-len(expected) :], expected)


@pytest.mark.parametrize(
    ("words", "ops"),
    [
        ("softmax", {"softmax", "softmax_cross_entropy"}),
        ("softmax ,transpose ,matmul", {"softmax", "transpose", "matmul"}),
        ("bmm, linear_cross float16,", {"bmm", "linear_cross_entropy"}),
    ],
)
def test_only_takes_alternatives(words, ops):
    assert {case.fusion for case in choose_cases(words, [], pytest.fail)} == ops


def test_the_lead_is_over_the_fastest_peer():
    assert "transpose_layernorm: 80% of the floor's speed, 4.00 times" in report.summary(RESULTS)


def test_a_report_of_all_the_cases_has_a_row_for_each():
    peers = dict.fromkeys(Baseline, 2.0)
    rows = report.table([Measurement(case, 1, 1.0, 1.0, peers) for case in CASES]).splitlines()
    assert {case.label for case in CASES} <= {row[1:].split("|")[0].strip() for row in rows}


def test_bf16_is_compared_with_the_same_case_in_fp16():
    twin, alone = (transpose_layernorm((n, 8, 4, 4), BF16, Format.HWC8) for n in (2, 3))
    results = [*RESULTS, *(Measurement(case, 10**6, 2.5, 1.6, {}) for case in (twin, alone))]
    assert "BF16: 80% of FP16's speed" in report.summary(results)
    assert "BF16" not in report.summary(RESULTS)


def test_a_case_that_fails_loses_no_other_result(tmp_path, monkeypatch):
    def measure(case, with_peers):
        if case.dtype == BF16:
            raise RuntimeError("out of memory")
        return Measurement(case, 10**6, 2.0, 1.6, {})

    monkeypatch.setattr(kernels, "_measure", measure)
    monkeypatch.setattr(gpu, "current_gpu", lambda: SimpleNamespace(name="a card"))
    with pytest.raises(RuntimeError, match="out of memory"):
        bench("--only", "2x320x96x96", "--no-peers", "--json", tmp_path / "run.json")
    (case,) = json.loads((tmp_path / "run.json").read_text())["cases"]
    assert case["dtype"] == "float16"


def test_json():
    assert json.loads(report.as_json(RESULTS[:1], "a card", "abc")) == {
        "format_version": 1,
        "device": "a card",
        "commit": "abc",
        "cases": [
            {
                "op": "transpose_layernorm",
                "shape": [2, 8, 4, 4],
                "dtype": "float16",
                "format": "kHWC8",
                "mode": "",
                "bytes": 10**6,
                "us": 2.0,
                "floor_us": 1.6,
                "peers": {"eager": 16.0, "torch.compile": 8.0},
                "held_to": "floor",
                "workspace_share": None,
            }
        ],
    }


def test_the_chart_names_cases_and_peers(tmp_path):
    report.draw_chart(RESULTS, "a card", tmp_path / "chart.svg")
    drawn = (tmp_path / "chart.svg").read_text()
    assert all(text in drawn for text in [NORM.label, "liger", "a card"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--only", "nothing"], "No case"),
        (["--only", "geglu", "--only", "gelgu"], "No case is named 'gelgu'"),
        (["--chart", "x.doc"], "must end in"),
    ],
)
def test_bad_options_are_refused_before_any_work(arguments, message):
    with pytest.raises(InputError, match=message):
        bench(*arguments)


@pytest.mark.parametrize(
    ("actual", "expected", "agrees"),
    [
        (np.float16(1.001), 1.001, True),
        (np.float16(1.002), 1.001, False),
        (np.float32(1.0001), 1.0, False),
        (np.float16(np.inf), 70000.0, True),
        (np.float16(np.inf), 60000.0, False),
        (np.float32(np.nan), 0.0, False),
        (np.float32(0), np.nan, False),
        (np.float32(0), np.inf, False),
        (np.float32(np.nan), np.nan, True),
    ],
)
def test_what_counts_as_agreeing_with_float64(actual, expected, agrees):
    assert (accuracy.disagreement(np.array([actual]), np.array([expected])) is None) == agrees


@pytest.mark.gpu
def test_a_run_writes_its_json_and_chart(tmp_path):
    result = bench("--only", "256x1000", "--no-peers", "--json", tmp_path / "run.json")
    (case,) = json.loads((tmp_path / "run.json").read_text())["cases"]
    assert case["bytes"] == 256 * (4000 + 8 + 4)
    assert f"{case['us']:.2f}" in result.stdout
    assert (tmp_path / "run.chart.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.gpu
def test_a_wrong_result_is_not_timed(tmp_path, monkeypatch):
    monkeypatch.setattr(Case, "expected", lambda *_: [np.zeros(256)])
    with pytest.raises(TrtFuseError, match="is wrong"):
        bench("--only", "256x1000", "--no-peers", "--json", tmp_path / "run.json")
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_torch_compile_finds_a_precompiled_case_in_its_cache(tmp_path, monkeypatch, device):
    torch = pytest.importorskip("torch")
    from torch._dynamo.utils import counters

    from trt_fuse.bench.precompile import compile_only

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    case = softmax((4, 7), FP16)
    compile_only(case, device)
    torch.compiler.reset()
    counters.clear()
    with torch.no_grad():
        torch.compile(case.eager(), dynamic=False)(torch.ones(4, 7, device=device).half())
    assert counters["inductor"]["fxgraph_cache_hit"] == 1
