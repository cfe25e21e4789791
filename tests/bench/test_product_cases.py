"""The cases whose baseline is a library or torch.compile."""

import json

import numpy as np
import pytest
from typer.testing import CliRunner

from trt_fuse.bench import report
from trt_fuse.bench.case import FP16
from trt_fuse.bench.cases.attention_8bit import attention
from trt_fuse.bench.cases.bmm import bmm
from trt_fuse.bench.cases.geglu import geglu
from trt_fuse.bench.cases.linear_cross_entropy import head
from trt_fuse.bench.cases.linear_glu import linear_glu
from trt_fuse.bench.cases.matmul import matmul
from trt_fuse.bench.choice import choose_cases
from trt_fuse.bench.kernels import Measurement
from trt_fuse.bench.timing import turns
from trt_fuse.bench.workload import inputs_of
from trt_fuse.cli.commands import app
from trt_fuse.plugins.host import Layer
from trt_fuse.plugins.ops import evaluate
from trt_fuse.plugins.ops.attention_8bit.emulation import emulate

PRODUCT, HEAD = matmul((1000, 1000, 1000), FP16), head((100, 8, 500), FP16)
RESULTS = [
    Measurement(geglu((2, 8)), 10**6, 2.0, 1.6, {"eager": 4.0}),
    Measurement(PRODUCT, 10**9, 10.0, 1.0, {"cuBLAS": 9.5}),
    Measurement(PRODUCT, 10**9, 10.0, 1.0, {"cuBLAS": 5.0}),
    Measurement(HEAD, 10**9, 10.0, 1.0, {"eager": 30.0, "torch.compile": 14.0}, 1000),
    Measurement(HEAD, 10**9, 10.0, 1.0, {"eager": 30.0, "torch.compile": 9.0}, 2500),
]


@pytest.mark.parametrize(
    ("case", "shapes"),
    [
        (matmul((6, 8, 16), FP16), [(6, 8), (8, 16), (6, 16)]),
        (matmul((6, 8, 16), FP16, transpose_b=True), [(6, 8), (16, 8), (6, 16)]),
        (bmm((64, 512, 8, 512), FP16), [(64, 512, 8), (64, 8, 512), (64, 512, 512)]),
        (linear_glu((6, 8, 16), FP16, "geglu"), [(6, 8), (16, 8), (16,), (6, 8)]),
        (linear_glu((6, 4, 16), FP16, "swiglu"), [(6, 4), (8, 4), (8, 4), (6, 8)]),
        (head((8192, 8, 50257), FP16), [(8192, 8), (50257, 8), (8192,), (8192,)]),
    ],
)
def test_the_plugin_gets_whole_tensors_that_repeat_the_sample(case, shapes):
    sample, specs = inputs_of(case)
    (output,) = Layer(case.op, case.attributes, specs).outputs
    assert [spec.shape for spec in (*specs, output)] == shapes
    assert [array.shape[1:] for array in (*sample, *case.expected(sample))] == [
        shape[1:] for shape in shapes
    ]


def test_the_heads_reference_is_that_of_the_whole_weight():
    case = head((9, 16, 2500), FP16)
    (x, first_rows, labels), specs = inputs_of(case)
    weight = np.resize(first_rows, specs[1].shape)
    assert labels.max() > len(first_rows)
    (expected,) = case.expected([x, first_rows, labels])
    (whole,) = evaluate(case.op, case.attributes, [x, weight, labels])
    np.testing.assert_allclose(expected, whole, rtol=1e-12)


def test_the_check_sees_one_term_missing_from_a_deep_sum():
    case = matmul((8, 4096, 64), FP16)
    (a, b), _ = inputs_of(case)
    (expected,) = case.expected([a, b])
    assert case.disagreement((expected + 1e-4 * expected.std()).astype(FP16), expected) is None
    (short,) = case.expected([a[:, 1:], b[1:]])
    assert case.disagreement(short.astype(FP16), expected)


def test_contestants_take_turns_to_start():
    assert turns(3, 3) == [0, 1, 2, 1, 2, 0, 2, 0, 1]


def test_they_are_not_held_to_the_floor():
    assert list(map(report.shortfalls, RESULTS[1:])) == [
        [],
        ["under 90%"],
        [],
        ["behind torch.compile", "workspace over 2%"],
    ]
    _, products, heads = (
        [[cell.strip() for cell in line.split("|")[2:-2]] for line in table.splitlines()]
        for table in report.table(RESULTS).split("\n\n")
    )
    assert dict(zip(products[0], products[2], strict=True)) == {
        "TFLOP/s": "200",
        "Plugin": "10.00",
        "cuBLAS": "9.50",
        "Of cuBLAS": "95%",
    }
    assert heads[0][-2:] == ["Of torch.compile", "Workspace, of logits"]
    assert heads[2][-2:] == ["140%", "1.00%"]
    assert report.summary(RESULTS).splitlines()[2:] == [
        "  all held to the floor: 80% of the floor's speed, 2.00 times the fastest peer",
        "  matmul: 69% of cuBLAS's speed",
        "  linear_cross_entropy: 1.12 times torch.compile, which misses the target of 1.2",
        "Cases that miss a target: matmul 1, linear_cross_entropy 1",
    ]


@pytest.mark.parametrize(("cublas_us", "missed"), [(86, []), (84, ["under 85%"])])
def test_the_target_of_a_models_linear_layer(cublas_us, missed):
    (case,) = choose_cases("matmul 8x4096x4096", [], pytest.fail)
    assert report.shortfalls(Measurement(case, 10**7, 100, 1, {"cuBLAS": cublas_us})) == missed


def test_the_targets_of_linear_glu():
    case = linear_glu((8, 8, 8), FP16, "geglu")
    results = [Measurement(case, 10**7, 100, 1, {"torch.compile": us}) for us in (99, 160)]
    assert list(map(report.shortfalls, results)) == [["behind torch.compile"], []]
    assert "1.26 times torch.compile, which meets the target of 1.25" in report.summary(results)


def test_the_targets_of_attention():
    cases = choose_cases("attention_8bit Wan,attention_8bit SD3", [], pytest.fail)
    results = [Measurement(case, 10**7, 100, 1, {case.baseline: 118}) for case in cases]
    assert list(map(report.shortfalls, results)) == [["under 145%"], [], *[["under 120%"]] * 2]
    assert len(report.table(results).split("\n\n")) == 2
    assert "1.18 times cuDNN, which misses the target of 1.3" in report.summary(results)
    assert "1.18 times FlashAttention, which misses the target of 1.2" in report.summary(results)


@pytest.mark.parametrize("rope", [False, True])
def test_attention_is_checked_by_its_last_queries(rope):
    case = attention("FLUX", (2, 300, 2, 64), rope=rope)
    inputs, _ = inputs_of(case)
    (expected,), y = case.expected(inputs), emulate(case.attributes, inputs)
    assert case.disagreement(y[1:, -64:], expected) is None
    assert case.disagreement(y[:1, -64:], expected)


def test_the_json_and_the_chart_name_the_yardstick(tmp_path):
    cases = json.loads(report.as_json(RESULTS, "a card", None))["cases"]
    assert [case["held_to"] for case in cases[:4]] == ["floor", "cuBLAS", "cuBLAS", "torch.compile"]
    assert cases[3]["workspace_share"] == 0.01
    report.draw_chart(RESULTS, "a card", tmp_path / "chart.svg")
    drawn = (tmp_path / "chart.svg").read_text()
    assert all(f"% of {name}" in drawn for name in ["the memory floor", "cuBLAS", "torch.compile"])


def test_without_peers_no_share_is_claimed(tmp_path):
    alone = [Measurement(case, 10**9, 10.0, 1.0, {}) for case in (PRODUCT, HEAD)]
    assert list(map(report.shortfalls, alone)) == [[], []]
    assert "matmul: held to cuBLAS, which wasn't timed" in report.summary(alone)
    assert "10%" not in report.table(alone)
    report.draw_chart(alone, "a card", tmp_path / "chart.png")


@pytest.mark.gpu
def test_a_product_is_timed_in_turns_with_cublas(tmp_path):
    pytest.importorskip("torch")
    words = ["bench", "kernels", "--only", "512x1280x1280", "--json", str(tmp_path / "run.json")]
    result = CliRunner().invoke(app, words, catch_exceptions=False)
    (case,) = json.loads((tmp_path / "run.json").read_text())["cases"]
    assert f"{case['peers']['cuBLAS'] / case['us']:.0%} of cuBLAS's speed" in result.stdout
