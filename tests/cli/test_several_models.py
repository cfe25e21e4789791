"""`trt-fuse build` with several models, or with --jobs."""

import contextlib
import os
import pty
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from support import engine_jobs
from support.builder_models import contents
from support.engine_jobs import scaled
from support.pool_jobs import PATIENCE_SECONDS, is_running, wait_until
from trt_fuse.builder.artifacts.record import read_record
from trt_fuse.builder.parallel import builds
from trt_fuse.cli.build import _folder_or_engines

pytestmark = pytest.mark.rtx

QUICK = ("--backend=rtx", "--no-check")
MISBEHAVING_CLI = """
import signal
from support.engine_jobs import Misbehaving
from trt_fuse.builder.parallel import builds
from trt_fuse.cli import main, progress
builds.EngineJob = Misbehaving
progress._SECONDS_BETWEEN_LINES = 0.2
signal.signal(signal.SIGTERM, signal.SIG_DFL)  # whatever started the tests may ignore these
signal.signal(signal.SIGINT, signal.default_int_handler)
main()
"""


def test_a_crash_and_a_bad_file_lose_no_other_engine(cli, monkeypatch):
    monkeypatch.setattr(builds, "EngineJob", engine_jobs.Misbehaving)
    models = [scaled("crash.onnx"), "missing.onnx", scaled("good.onnx", seed=1)]
    Path("out").mkdir()
    Path("out/crash.engine").write_text("from before")
    run = cli("build", *models, "-o", "out", "-j", 1, *QUICK)
    assert run.status == 1
    assert sorted(contents(Path("out"))) == ["crash.engine", "good.engine", "good.engine.json"]
    assert Path("out/crash.engine").read_text() == "from before"
    assert read_record(Path("out/good.engine")).profile.opt == {"x": (2, 512)}
    assert "Wrote out/good.engine" in run.out and "Built 1 of 3" in run.out
    stamped = re.findall(r"^\[\d:\d\d:\d\d\] (\w+: \w+)", run.err, re.MULTILINE)
    assert stamped[:3] == ["missing: refused", "crash: failed", "good: Starting"]
    assert stamped[-1] == "good: built" and "\x1b" not in run.err
    assert "error: crash.onnx: The build failed: its process died (Killed)" in run.err
    assert run.err.endswith("error: No engine was written for crash.onnx, missing.onnx.\n")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["a.onnx", "b.onnx", "-o", "out"], "No engine was written for a.onnx, b.onnx"),
        (["a.onnx", "b.onnx", "-o", "a.engine"], "2 models can't share the engine"),
        (["a.onnx", "-j", "-1"], "--jobs is -1"),
    ],
)
def test_bad_input_alone_exits_2(cli, tmp_path, words, message):
    run = cli("build", *words, *QUICK)
    assert run.status == 2 and message in run.err
    assert list(tmp_path.iterdir()) == []


def test_with_jobs_one_model_may_go_to_a_folder_or_a_file(tmp_path):
    (tmp_path / "v1.5").mkdir()
    for folder in (tmp_path / "new", tmp_path / "v1.5"):
        assert _folder_or_engines(folder, 1) == folder
    assert _folder_or_engines(tmp_path / "a.plan", 1) == [tmp_path / "a.plan"]


@pytest.mark.parametrize(
    ("number", "terminal"),
    [
        (signal.SIGINT, True),
        pytest.param(signal.SIGTERM, False, marks=pytest.mark.slow),
        pytest.param(signal.SIGKILL, False, marks=pytest.mark.slow),
    ],
)
def test_an_interruption_keeps_what_is_finished_and_leaves_nothing_else(tmp_path, number, terminal):
    models = [scaled(tmp_path / "good.onnx"), scaled(tmp_path / "stall.onnx", seed=1)]
    (tmp_path / "tmp").mkdir()
    screen, stderr = pty.openpty() if terminal else os.pipe()
    os.set_blocking(screen, False)
    own = {"PYTHONPATH": str(Path(__file__).parents[1]), "TMPDIR": str(tmp_path / "tmp")}
    process = subprocess.Popen(
        [sys.executable, "-c", MISBEHAVING_CLI, "build", *models, "-o", "out", "-j2", *QUICK],
        cwd=tmp_path,
        env=os.environ | own | {"TERM": "xterm", "COLUMNS": "120"},
        stderr=stderr,
    )
    shown = bytearray()

    def builder_once_good_is_built():
        with contextlib.suppress(BlockingIOError):
            shown.extend(os.read(screen, 65536))
        assert process.poll() is None, shown
        later = shown.partition(b"] good: built")[2]
        return re.search(rb"stall: Timing tactics in process (\d+)\D", later)

    try:
        wait_until(builder_once_good_is_built)
        builder = int(builder_once_good_is_built()[1])
        process.send_signal(number)
        status = process.wait(PATIENCE_SECONDS)
    finally:
        process.kill()
        os.close(screen)
        os.close(stderr)
    assert read_record(tmp_path / "out/good.engine").profile is not None
    if number == signal.SIGKILL:
        wait_until(lambda: not is_running(builder))
        return
    assert status == 128 + number and not is_running(builder)
    assert {p.name for p in (tmp_path / "out").iterdir()} == {"good.engine", "good.engine.json"}
    assert list((tmp_path / "tmp").glob("trt-fuse-*")) == []
