import json

import pytest
from typer.testing import CliRunner

from trt_fuse.bench import report
from trt_fuse.bench.case import FP16
from trt_fuse.bench.cases import CASES
from trt_fuse.bench.cases.geglu import geglu
from trt_fuse.bench.cases.linear_cross_entropy import head
from trt_fuse.bench.kernels import Measurement
from trt_fuse.bench.saved_runs import load, merge
from trt_fuse.cli.commands import app
from trt_fuse.errors import InputError


def timed(case, us, **peers):
    peers = {name.replace("_", "."): time for name, time in peers.items()}
    return Measurement(case, 10**6, us, 1.0, peers)


def saved(path, *measurements, device="a card", commit="abc"):
    path.write_text(report.as_json(measurements, device, commit))
    return path


def test_every_case_survives_its_json(tmp_path):
    results = [
        Measurement(case, 10**6, 2.0, 1.0, {"eager": 3.0}, 999 if case.workspace_share(1) else 0)
        for case in CASES
    ]
    assert load(saved(tmp_path / "run.json", *results), pytest.fail).measurements == results


def test_the_last_run_counts_but_torch_compile_gets_its_best(tmp_path):
    a, b = CASES[:2]
    first = saved(tmp_path / "1.json", timed(b, 4), timed(a, 1, eager=5, torch_compile=2))
    second = saved(tmp_path / "2.json", timed(a, 3, eager=6, torch_compile=4), commit="def")
    words = ["bench", "merge", str(first), str(second), "--json", str(tmp_path / "all.json")]
    assert "behind torch.compile" in CliRunner().invoke(app, words, catch_exceptions=False).stdout
    run = load(tmp_path / "all.json", pytest.fail)
    assert run.measurements == [timed(a, 3, eager=6, torch_compile=2), timed(b, 4)]
    assert (run.device, run.commit) == ("a card", None)


def test_unknown_cases_are_left_out_with_a_warning(tmp_path):
    unknown = timed(geglu((3, 6)), 1), timed(head((2, 8, 5), FP16), 1)
    warnings = []
    run = merge([saved(tmp_path / "run.json", timed(CASES[0], 1), *unknown)], warnings.append)
    assert (len(run.measurements), len(warnings)) == (1, 2)
    with pytest.raises(InputError, match="none of this release's cases"):
        merge([saved(tmp_path / "run.json", *unknown)], warnings.append)


def test_runs_from_different_gpus_are_refused(tmp_path):
    paths = [saved(tmp_path / name, timed(CASES[0], 1), device=name) for name in ("H100", "H200")]
    with pytest.raises(InputError, match="H100 and H200"):
        merge(paths, pytest.fail)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "Cannot read"),
        ("{", "wasn't written by"),
        ("[]", "wasn't written by"),
        (json.dumps({"format_version": 2}), "has format 2"),
        (report.as_json([timed(CASES[0], 0)], "a card", None), "wasn't written by"),
    ],
    ids=["missing", "cut short", "other JSON", "later format", "no time"],
)
def test_a_bad_file_is_refused(tmp_path, text, message):
    if text:
        (tmp_path / "run.json").write_text(text)
    with pytest.raises(InputError, match=message):
        load(tmp_path / "run.json", pytest.fail)
