"""Jobs for `run_all`. Workers must be able to import them, so they can't live in a test."""

import os
import signal
import tempfile
import time
from pathlib import Path

from support import builder_jobs
from trt_fuse.builder.child import run_in_child

PATIENCE_SECONDS = 60


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def meet(folder, count, progress):
    """Ends only if `count` jobs run at once."""
    (folder / str(os.getpid())).touch()
    wait_until(lambda: len(list(folder.iterdir())) >= count)
    return os.getpid()


def variable(name, progress):
    return os.getpid(), os.environ.get(name)


def litter_and_die(progress):
    progress(tempfile.mkdtemp(), None)
    os.kill(os.getpid(), signal.SIGKILL)


def say(words, progress):
    print(words)


def nested(job, progress):
    return run_in_child(job, progress)


def stall_with_a_draft(draft, progress):
    draft.touch()
    try:
        run_in_child(builder_jobs.stall, progress)
    finally:
        draft.unlink()


def stall_deafly(progress):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    builder_jobs.stall(progress)
