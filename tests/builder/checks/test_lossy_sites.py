"""A lossy site is measured, reported, and kept exact if its error is over the limit."""

import json

import numpy as np
import onnx
import pytest

import trt_fuse
from support.attention_8bit import OP, call, model_with
from support.builder_models import saved
from support.graphs import feed_for, model_of
from support.kernels import FP32
from support.prepared import prepare
from trt_fuse.builder import steps
from trt_fuse.builder.checks import checker, engine
from trt_fuse.builder.checks.sites import PluginRunner
from trt_fuse.builder.common.backends import RTX, TENSORRT, Backend
from trt_fuse.builder.common.child import no_progress
from trt_fuse.builder.selection.space import search_space
from trt_fuse.cli.summary import show_sites
from trt_fuse.graph_passes.io.model_io import load_model
from trt_fuse.plugins import gpu
from trt_fuse.plugins.ops import evaluate
from trt_fuse.plugins.ops.attention_8bit import support

FUSIONS = "all,attention_8bit"
REAL_OBSTACLE, REAL_RUNNER = support.obstacle, checker.gpu_plugin_runner


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch):
    monkeypatch.setattr(support, "obstacle", lambda: None)
    monkeypatch.setattr(checker, "gpu_plugin_runner", lambda: "there is no GPU")


@pytest.fixture
def files(tmp_path):
    """A model with a site "a_site" and a site "b_site", and inputs that suit only the first."""
    model, feed = model_with(*call(FP32, rotation="interleaved"))
    first, second = (onnx.compose.add_prefix(model.proto, prefix) for prefix in ("a_", "b_"))
    first.graph.MergeFrom(second.graph)
    inputs = {prefix + name: x.copy() for prefix in ("a_", "b_") for name, x in feed.items()}
    inputs["b_x0"] *= 300  # so sharp that rounding changes which key wins
    np.savez(tmp_path / "inputs.npz", **inputs)
    return saved(first, tmp_path), tmp_path / "inputs.npz"


def test_a_site_over_the_limit_stays_exact(files, tmp_path, capsys):
    (model, inputs), output, report = files, tmp_path / "out.onnx", tmp_path / "report.json"
    result = trt_fuse.fuse(model, output, fusions=FUSIONS, inputs=inputs, report=report)
    a, b = json.loads(report.read_text())["lossy"]
    assert [(site["node"], site["fused"]) for site in (a, b)] == [
        ("a_site", True),
        ("b_site", False),
    ]
    assert 0.02 < a["error"] < 0.05 < b["error"]
    plugins = [node.op_type for node in onnx.load(output).graph.node if node.domain]
    assert sorted(plugins) == [OP, "QKRoPE"]
    show_sites(result)
    summary = capsys.readouterr().out
    assert "Lossy: attention_8bit changes the results at 1 site" in summary
    assert f"up to {a['error']:.2%}, measured by emulation on the CPU, on the given" in summary
    assert f"at b_site: its error of {b['error']:.2%} is over --error-limit 0.05" in summary


@pytest.mark.parametrize(("limit", "fused"), [(0.001, 0), (None, 1), (0.9, 2)])
def test_the_option_sets_the_limit(files, limit, fused):
    result = trt_fuse.check(files[0], fusions=FUSIONS, inputs=files[1], error_limit=limit)
    assert [site.fusion for site in result.report.fused].count("attention_8bit") == fused
    assert len(result.report.lossy) == 2
    assert result.checks[0].status == "passed"
    assert (f"{fused} lossy site" in result.checks[1].detail) == bool(fused)


@pytest.mark.parametrize("has_inputs", [False, True])
def test_fuse_measures_a_site_beside_lora_branches(tmp_path, has_inputs):
    model = model_of(
        """(float[1,1,1024,64] x) => (float[1,1,1024,64] y) {
            q = MatMul(x, w) k = Transpose<perm=[0,1,3,2]>(x) s = MatMul(q, k) p = Softmax(s)
            y = MatMul(p, x) }""",
        w=np.eye(64, dtype=np.float32) / 64,
    )
    np.savez(inputs := tmp_path / "inputs.npz", **feed_for(model))
    options = {"fusions": FUSIONS, "lora_rank": 4, "inputs": inputs if has_inputs else None}
    result = trt_fuse.fuse(saved(model.proto, tmp_path), tmp_path / "out.onnx", **options)
    (site,) = result.report.lossy
    assert 0 < site.error < 0.2


def test_without_checks_the_sites_are_fused_and_said_to_be_unmeasured(files, tmp_path, capsys):
    show_sites(trt_fuse.fuse(files[0], tmp_path / "out.onnx", fusions=FUSIONS, check=False))
    assert "2 sites. Its error was not measured: turned off" in capsys.readouterr().out


def test_a_plugin_is_measured_in_place_of_the_emulation(files, monkeypatch):
    def run_plugin(op, attributes, inputs, input_format):
        return [1.03 * y for y in evaluate(op, attributes, inputs)]

    monkeypatch.setattr(checker, "gpu_plugin_runner", lambda: PluginRunner(None, run_plugin))
    sites = trt_fuse.check(files[0], fusions=FUSIONS).checks[1]
    assert sites.status == "passed"
    assert "error of 3.00%, measured with the plugin, on generated inputs" in sites.detail


def test_an_old_gpu_declines(files, monkeypatch):
    monkeypatch.setattr(support, "obstacle", REAL_OBSTACLE)
    monkeypatch.setattr(gpu, "current_gpu", lambda: gpu.Gpu("Tesla T4", (7, 5)))
    report = trt_fuse.check(files[0], fusions=FUSIONS).report
    assert {site.fusion for site in report.fused} == {"qk_rope"}
    reasons = [site.reason for site in report.skipped if site.code == "gpu"]
    assert reasons == ["it needs sm_80 or newer, and Tesla T4 is sm_75"] * 2


def test_auto_tries_no_kind_whose_sites_all_stay_exact_and_still_reports_them(files):
    prepared = prepare(load_model(files[0]), ["attention_8bit", "qk_rope"], error_limit=0.001)
    assert "attention_8bit" not in search_space(prepared).kinds
    report = prepared.with_fusions(()).report
    assert report.lossy == prepared.report.lossy != ()
    assert [site.code for site in report.skipped] == ["error"] * 2


@pytest.mark.parametrize(
    ("backend", "factor", "status"),
    [(TENSORRT, 1.08, "passed"), (TENSORRT, 1.3, "failed"), (RTX, 1.08, "failed")],
)
def test_the_engine_check_allows_for_plugins_only(files, backend, factor, status, monkeypatch):
    prepared = prepare(load_model(files[0]), ["attention_8bit"])
    checks = steps.checker_for(prepared, no_progress)
    outputs = {name: factor * y for name, y in checks.baseline.cases[0].expected.items()}
    monkeypatch.setattr(Backend, "why_no_run", lambda backend: None)
    monkeypatch.setattr(engine, "run_in_child", lambda job: [{0: outputs}])
    check = checks.engine(backend, files[0], lossy=prepared.report.lossy)
    assert check.status == status
    assert ("rtol raised by 0.1 for the lossy sites" in check.detail) == (status == "passed")


@pytest.mark.rtx
def test_an_engine_records_its_errors_and_fails_on_inputs_that_pass_its_limit(files):
    model, inputs = files
    options = {"backend": "rtx", "fusions": "auto,attention_8bit", "error_limit": 0.06}
    built = trt_fuse.build(model, **options)
    recorded = json.loads(model.with_suffix(".engine.json").read_text())["fusions"]["lossy"]
    assert [site["error"] for site in recorded] == [site.error for site in built.report.lossy]
    assert [site["fused"] for site in recorded] == [True, True]
    cached = trt_fuse.build(model, **options)
    assert (cached.cache, cached.report) == ("hit", built.report)
    with pytest.raises(trt_fuse.CheckError, match=r"'b_site' has a relative .*--error-limit 0.06"):
        trt_fuse.check(model, built.engine, inputs=inputs)


@pytest.mark.gpu
def test_the_real_plugin_is_measured(files, monkeypatch):
    if obstacle := REAL_OBSTACLE():
        pytest.skip(obstacle)
    monkeypatch.setattr(checker, "gpu_plugin_runner", REAL_RUNNER)
    a, b = trt_fuse.check(files[0], fusions=FUSIONS, inputs=files[1]).report.lossy
    assert a.method == "with the plugin, on the given inputs"
    assert 0.003 < a.error < 0.05 < b.error
