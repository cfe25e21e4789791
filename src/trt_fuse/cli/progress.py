"""Shows the phase and the elapsed time of a long command, or of each job, on standard error."""

import logging
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from typing import Any

from trt_fuse.builder.common.tensorrt_log import LOGGER
from trt_fuse.builder.parallel.progress import BatchProgress

_SECONDS_BETWEEN_LINES = 15.0


@contextmanager
def shown_progress(verbose: bool = False) -> Iterator[BatchProgress]:
    """Shows progress, and with `verbose` TensorRT's log, until the block ends.

    Both displays have a clock of their own: TensorRT can be silent for minutes.
    """
    display = _bars() if sys.stderr.isatty() else _lines()
    with display as progress, _tensorrt_log() if verbose else nullcontext():
        yield progress


@contextmanager
def _tensorrt_log() -> Iterator[None]:
    handler, level = logging.StreamHandler(), LOGGER.level
    LOGGER.addHandler(handler)
    LOGGER.setLevel(logging.DEBUG)
    try:
        yield
    finally:
        LOGGER.setLevel(level)
        LOGGER.removeHandler(handler)


class _Bars:
    """A bar for the command, and one for each running job. A job that ends leaves a line."""

    def __init__(self, display: Any) -> None:
        self._display, self._start = display, time.monotonic()
        self._tasks: dict[str | None, Any] = {}
        self("Starting", None)

    def __call__(self, phase: str, fraction: float | None) -> None:
        self._show(None, phase, fraction)

    def job(self, name: str, phase: str, fraction: float | None) -> None:
        self._show(name, f"{name}: {phase}", fraction)

    def ended(self, name: str, outcome: str) -> None:
        if name in self._tasks:
            self._display.remove_task(self._tasks.pop(name).id)
        self._display.console.out(_stamped(self._start, f"{name}: {outcome}"), highlight=False)

    def _show(self, name: str | None, text: str, fraction: float | None) -> None:
        if name not in self._tasks:
            self._display.add_task(text, total=None)
            self._tasks[name] = self._display.tasks[-1]
        task = self._tasks[name]
        task.total = None if fraction is None else 1  # without one, the bar pulses
        # Rich stops the clock of a task that is complete.
        self._display.update(task.id, description=text, completed=min(fraction or 0, 0.99))


@contextmanager
def _bars() -> Iterator[BatchProgress]:
    from rich import console, progress

    columns = (
        progress.TimeElapsedColumn(),
        progress.BarColumn(),
        progress.TextColumn("{task.description}", markup=False),
    )
    with progress.Progress(*columns, console=console.Console(stderr=True), transient=True) as bars:
        yield _Bars(bars)


class _Lines:
    """Prints a line when a job starts and when it ends, and each job's status now and then."""

    def __init__(self) -> None:
        self._start, self._status = time.monotonic(), "Starting"
        self._running: dict[str, str] = {}
        self._lock = threading.Lock()

    def __call__(self, phase: str, fraction: float | None) -> None:
        self._status = _in_words(phase, fraction)

    def job(self, name: str, phase: str, fraction: float | None) -> None:
        with self._lock:
            if name not in self._running:
                self._print(f"{name}: {phase}")
            self._running[name] = f"{name}: {_in_words(phase, fraction)}"

    def ended(self, name: str, outcome: str) -> None:
        with self._lock:
            self._running.pop(name, None)
            self._print(f"{name}: {outcome}")

    def repeat_until(self, finished: threading.Event) -> None:
        while not finished.wait(_SECONDS_BETWEEN_LINES):
            with self._lock:
                for status in self._running.values() or [self._status]:
                    self._print(status)

    def _print(self, text: str) -> None:
        print(_stamped(self._start, text), file=sys.stderr, flush=True)


@contextmanager
def _lines() -> Iterator[BatchProgress]:
    lines, finished = _Lines(), threading.Event()
    printer = threading.Thread(target=lines.repeat_until, args=[finished], daemon=True)
    printer.start()
    try:
        yield lines
    finally:
        finished.set()
        printer.join()


def _in_words(phase: str, fraction: float | None) -> str:
    return phase if fraction is None else f"{phase} ({fraction:.0%})"


def _stamped(start: float, text: str) -> str:
    return f"[{timedelta(seconds=round(time.monotonic() - start))}] {text}"
