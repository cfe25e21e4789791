"""Decides where builds run, with which backend, and how many at once."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import TypeVar

from trt_fuse.builder.common.backends import BACKENDS, Backend, select_backend
from trt_fuse.builder.common.child import Progress
from trt_fuse.builder.common.pool import JobProgress, ignore, run_all, usable_cores
from trt_fuse.builder.options import BuildOptions
from trt_fuse.builder.parallel import gpus, ray_client
from trt_fuse.builder.parallel.jobs import Job
from trt_fuse.builder.parallel.placement import Placement, place
from trt_fuse.builder.parallel.ray_node import installation
from trt_fuse.builder.trt.config import require_supported
from trt_fuse.errors import InputError, TrtFuseError

T = TypeVar("T")

_MAX_RAY_BUILDS = 32  # each needs a local process to transfer its files
# A rough estimate of a build's peak memory.
_BYTES_FOR_ANY_BUILD, _COPIES_OF_THE_WEIGHTS = 1 << 30, 4


@dataclass(frozen=True)
class LocalExecutor:
    backend: Backend
    jobs: int | None
    gpus: Sequence[Mapping[str, str]]  # empty unless each build needs one to itself

    def workers(self, model_bytes: Sequence[int]) -> int:
        wanted = self.jobs or min(usable_cores(), builds_that_fit(model_bytes, _free_memory()))
        return min(wanted, len(self.gpus) or wanted)

    def run(
        self,
        jobs: Sequence[Job[T]],
        workers: int,
        progress: JobProgress = ignore,
        finished: Callable[[int, T | TrtFuseError], None] = ignore,
    ) -> list[T | TrtFuseError]:
        return run_all(jobs, workers, progress=progress, finished=finished, environments=self.gpus)


@dataclass(frozen=True)
class RayExecutor:
    address: str
    jobs: int | None
    placement: Placement

    @property
    def backend(self) -> Backend:
        return self.placement.backend

    def workers(self, model_bytes: Sequence[int]) -> int:
        return self.jobs or min(self.placement.capacity, _MAX_RAY_BUILDS)

    def run(
        self,
        jobs: Sequence[Job[T]],
        workers: int,
        progress: JobProgress = ignore,
        finished: Callable[[int, T | TrtFuseError], None] = ignore,
    ) -> list[T | TrtFuseError]:
        sent = [
            ray_client.OnCluster(job, self.address, self.placement, ray_client.CHUNK_BYTES)
            for job in jobs
        ]
        return run_all(sent, workers, progress=progress, finished=finished)


Executor = LocalExecutor | RayExecutor


def select_executor(
    options: BuildOptions, jobs: int | None, ray: str | None, progress: Progress
) -> Executor:
    backend = options.backend
    if jobs is not None and jobs < 1:
        raise InputError(f"--jobs is {jobs}. Pass 1 or more.")
    if ray is None:
        chosen = select_backend(backend)
        require_supported(chosen, options)  # on Ray, the node does this for its own GPU
        if chosen.builds_without_gpu:
            return LocalExecutor(chosen, jobs, ())
        visible = os.environ.get(gpus.VISIBLE_DEVICES)
        return LocalExecutor(
            chosen, jobs, gpus.gpu_environments(gpus.visible_gpu_models(), visible)
        )
    # Only the nodes need the backend, so `select_backend` serves just to refuse an unknown name.
    wanted = [b for b in BACKENDS.values() if backend in ("auto", b.name)]
    backends = wanted or [select_backend(backend)]
    return RayExecutor(ray, jobs, place(ray_client.survey(ray, progress), backends, installation()))


def builds_that_fit(model_bytes: Sequence[int], memory: int) -> int:
    """Returns how many of the largest builds fit in `memory` together, and at least 1."""
    peaks = (_BYTES_FOR_ANY_BUILD + _COPIES_OF_THE_WEIGHTS * size for size in model_bytes)
    return max(sum(total <= memory for total in accumulate(sorted(peaks, reverse=True))), 1)


def _free_memory() -> int:
    """Returns the available bytes, within a container's limit, or 0 if that is unknown."""
    free = _number_in(Path("/proc/meminfo"), r"MemAvailable: *(\d+) kB") << 10
    return min(free, _number_in(Path("/sys/fs/cgroup/memory.max"), r"(\d+)") or free)


def _number_in(file: Path, pattern: str) -> int:
    try:
        found = re.search(pattern, file.read_text())
    except OSError:
        return 0
    return int(found[1]) if found else 0
