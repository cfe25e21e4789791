"""A build that goes silent for minutes (NVIDIA/TensorRT issue 2576), watched and then cancelled."""

import os
import pty
import re
import select
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from support.builder_models import contents, layer_norm, saved

pytestmark = pytest.mark.rtx

STALLED_CLI = """
import importlib, signal
from support.builder_jobs import StalledBuild
from trt_fuse.cli import main, progress
importlib.import_module("trt_fuse.builder.obstacles.build").BuildJob = StalledBuild
progress._SECONDS_BETWEEN_LINES = 0.2
for number in (signal.SIGHUP, signal.SIGTERM):  # whatever started the tests may ignore these
    signal.signal(number, signal.SIG_DFL)
signal.signal(signal.SIGINT, signal.default_int_handler)
main()
"""
STALLED = r"Timing tactics in process (\d+)"
PATIENCE_SECONDS = 60


class Stalled:
    def __init__(self, folder, terminal):
        saved(layer_norm(), folder)
        for name in ("model.engine", "model.engine.json", "timings"):
            (folder / name).write_text(f"{name} from before")
        self.before = contents(folder)
        self.screen, stderr = pty.openpty() if terminal else os.pipe()
        words = ["build", "model.onnx", "--backend=rtx", "--timing-cache=timings", "--no-check"]
        environment = {"PYTHONPATH": str(Path(__file__).parents[1]), "TERM": "xterm"}
        self.process = subprocess.Popen(
            [sys.executable, "-c", STALLED_CLI, *words],
            cwd=folder,
            env=os.environ | environment | {"COLUMNS": "120"},
            stderr=stderr,
        )
        os.close(stderr)
        self.shown = ""

    def wait_for(self, pattern):
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not (match := re.search(pattern, self.shown)):
            assert time.monotonic() < deadline and self.process.poll() is None, self.shown
            if select.select([self.screen], [], [], 1)[0]:
                self.shown += os.read(self.screen, 65536).decode(errors="replace")
        return match


@pytest.fixture
def stalled(tmp_path, request):
    build = Stalled(tmp_path, terminal=getattr(request, "param", False))
    yield build
    build.process.kill()
    build.process.wait()
    os.close(build.screen)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


@pytest.mark.parametrize("stalled", [False, True], ids=["pipe", "terminal"], indirect=True)
def test_the_clock_runs_on_and_ctrl_c_changes_no_file(stalled, tmp_path):
    first = stalled.wait_for(rf"(\d:\d\d:\d\d)[^\r\n]*{STALLED}")
    stalled.shown = stalled.shown[first.end() :]
    stalled.wait_for(rf"(?!{first[1]})\d:\d\d:\d\d[^\r\n]*{STALLED}")
    assert b"half a plan" in contents(tmp_path).values()

    stalled.process.send_signal(signal.SIGINT)
    assert stalled.process.wait(PATIENCE_SECONDS) == 130
    assert contents(tmp_path) == stalled.before
    assert not is_running(first[2])


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_other_signals_clean_up_too(stalled, tmp_path, number):
    builder = stalled.wait_for(rf"{STALLED} \(25%\)")[1]
    stalled.process.send_signal(number)
    assert stalled.process.wait(PATIENCE_SECONDS) == 128 + number
    assert contents(tmp_path) == stalled.before
    assert not is_running(builder)


def test_after_kill_9_the_builder_ends_and_the_old_files_are_whole(stalled, tmp_path):
    builder = stalled.wait_for(rf"{STALLED} \(25%\)")[1]
    stalled.process.kill()
    deadline = time.monotonic() + PATIENCE_SECONDS
    while is_running(builder):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    assert stalled.before.items() <= contents(tmp_path).items()
