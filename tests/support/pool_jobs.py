"""Jobs for `run_all`. Workers must be able to import them, so they can't live in a test."""

import os
import signal
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from support import builder_jobs
from trt_fuse.builder.common.child import run_in_child
from trt_fuse.builder.parallel.paths import under
from trt_fuse.errors import InputError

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


def gpus_seen(progress):
    from trt_fuse.builder.parallel.gpus import visible_gpu_models

    return visible_gpu_models()


@dataclass(frozen=True)
class Reverse:
    """A portable job: writes the bytes of each file that it reads backwards, and says where."""

    reads: list[Path]
    folder: Path

    def __call__(self, progress, root):
        for path in self.reads:
            (under(root, self.folder) / path.name).write_bytes(under(root, path).read_bytes()[::-1])
        return root


@dataclass(frozen=True)
class Anywhere:
    """Makes a job portable without bringing any of its files."""

    job: object
    folder: Path
    reads = ()

    def __call__(self, progress, root):
        return self.job(progress)


def read(path, progress):
    return path.read_bytes()


def kill_parent(progress):
    """On a Ray node, that is the worker which started this job."""
    os.kill(os.getppid(), signal.SIGKILL)
    time.sleep(PATIENCE_SECONDS)


class Unreadable(InputError):
    def __init__(self, first, second):
        super().__init__(f"{first} {second}")


def raise_unreadable(progress):
    raise Unreadable("can't", "unpickle")


def meet_and_show_gpus(folder, count, progress):
    meet(folder, count, progress)
    return os.environ["CUDA_VISIBLE_DEVICES"]


def as_old_ray(job, progress):
    import ray

    ray.__version__ = "2.0.0"
    return job(progress)
