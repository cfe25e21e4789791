"""Runs jobs in a pool of child processes."""

import os
import selectors
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import TypeVar

from trt_fuse.builder.common.child import (
    SECONDS_TO_UNWIND,
    Child,
    ChildFailed,
    Phase,
    Progress,
    Returned,
)
from trt_fuse.errors import TrtFuseError, on_os_error

T = TypeVar("T")

# Takes a job's index, and then what a Progress takes.
JobProgress = Callable[[int, str, float | None], None]

_THREAD_COUNTS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


def ignore(*arguments: object) -> None:
    pass


def usable_cores() -> int:
    return len(os.sched_getaffinity(0))


def run_all(
    jobs: Sequence[Callable[[Progress], T]],
    workers: int,
    *,
    progress: JobProgress = ignore,
    finished: Callable[[int, T | TrtFuseError], None] = ignore,
    environments: Sequence[Mapping[str, str]] = (),
) -> list[T | TrtFuseError]:
    """Runs the jobs, and returns the result or error of each. A crash gives ChildFailed.

    Jobs and results must be picklable. Jobs start in order, and a process runs one after another,
    so that it pays for its imports once. Both callbacks run on the caller's thread. Worker i
    also gets the variables in `environments[i]`, if there is one.
    """
    if workers < 1:
        raise ValueError(f"A pool needs a worker, and {workers} were asked for.")
    count = min(workers, len(jobs))
    own = [*environments, *[{}] * count]
    pool = [_Worker({**_thread_limits(count), **variables}) for variables in own[:count]]
    waiting, idle = deque(range(len(jobs))), deque(pool)
    running: dict[_Worker, int] = {}
    results: dict[int, T | TrtFuseError] = {}
    try:
        for worker in pool:  # all at once: sending a large job waits for its reader
            worker.child()
        while waiting or running:
            while waiting and idle:
                worker, index = idle.popleft(), waiting.popleft()
                worker.child().start(jobs[index])
                running[worker] = index
            for worker in _with_messages(running):
                message = worker.child().receive()
                if isinstance(message, Phase):
                    progress(running[worker], *message)
                    continue
                index = running.pop(worker)
                results[index] = message.value if isinstance(message, Returned) else message
                if isinstance(message, ChildFailed) or not waiting:
                    worker.close()  # its state is unknown, or the others can use its memory
                idle.append(worker)
                finished(index, results[index])
    finally:
        _stop(pool, list(running))
    return [results[index] for index in range(len(jobs))]


class _Worker:
    """One process of the pool, restarted on demand. It has its own TMPDIR, removed on close."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self._environment = environment
        self._child: Child | None = None
        self._opened = ExitStack()

    def child(self) -> Child:
        if self._child is None:
            with on_os_error("Cannot start a worker", "Check TMPDIR, or run fewer at once."):
                scratch = self._opened.enter_context(
                    tempfile.TemporaryDirectory(prefix="trt-fuse-", ignore_cleanup_errors=True)
                )
                self._child = Child({"TMPDIR": scratch, **self._environment})
            self._opened.callback(self._child.close)
        return self._child

    def close(self) -> None:
        self._child = None
        self._opened.close()


def _with_messages(workers: Iterable[_Worker]) -> list[_Worker]:
    with selectors.DefaultSelector() as selector:
        for worker in workers:
            selector.register(worker.child(), selectors.EVENT_READ, worker)
        return [key.data for key, _ in selector.select()]


def _thread_limits(workers: int) -> dict[str, str]:
    """Divides the cores between the workers, or each would start a thread for every core."""
    share = max(usable_cores() // max(workers, 1), 1)
    return {name: str(share) for name in _THREAD_COUNTS if name not in os.environ}


def _stop(pool: Sequence[_Worker], busy: Sequence[_Worker]) -> None:
    """Closes the workers, after giving the busy ones a moment to clean up."""
    with ExitStack() as closing:  # closes every worker, even on a second Ctrl-C
        for worker in pool:
            closing.callback(worker.close)
        children = [worker.child() for worker in busy]
        for child in children:
            child.interrupt()
        deadline = time.monotonic() + SECONDS_TO_UNWIND
        for child in children:
            child.wait(max(deadline - time.monotonic(), 0))
