"""Runs a set of builds: each distinct one once, with one timing cache between them."""

import dataclasses
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from trt_fuse.builder.common.child import ChildFailed
from trt_fuse.builder.common.results import BuildResult
from trt_fuse.builder.parallel.board import Board
from trt_fuse.builder.parallel.executor import Executor
from trt_fuse.builder.parallel.jobs import ENGINE, TIMINGS, EngineJob, SharedFiles
from trt_fuse.builder.parallel.orders import Order, grouped_by_content
from trt_fuse.builder.parallel.portable import anchored, new_folder
from trt_fuse.builder.parallel.timings import SharedTimings
from trt_fuse.errors import InputError, TrtFuseError

BuildOutcome = BuildResult | TrtFuseError


def run_builds(
    orders: Sequence[Order],
    shared: SharedFiles,
    venue: Executor,
    scratch: Path,
    board: Board,
    deliver: Callable[[Order, BuildOutcome], BuildOutcome],
) -> dict[str, BuildOutcome]:
    """Returns what `deliver` makes of each outcome, by name.

    It is called as each build ends, and must copy the engine and its record, which don't stay.
    """
    board("Looking for duplicates", None)
    groups = grouped_by_content(orders, shared.inputs)
    groups.sort(key=lambda group: -group[0].model.weight_bytes)  # or the longest may start last
    jobs = [_job(group[0], shared, scratch) for group in groups]
    workers = venue.workers([group[0].model.weight_bytes for group in groups])
    timings = SharedTimings(shared.timing_cache, scratch)
    outcomes: dict[str, BuildOutcome] = {}

    def progress(index: int, phase: str, fraction: float | None) -> None:
        board.job(groups[index][0].name, phase, fraction)

    def finished(index: int, built: BuildOutcome) -> None:
        folder, (first, *_) = jobs[index].folder, groups[index]
        if isinstance(built, BuildResult):
            built = dataclasses.replace(built, engine=folder / ENGINE)
            timings.add(folder / TIMINGS)
        elif isinstance(built, ChildFailed):
            built = TrtFuseError(f"The build failed: {built}\nTry it alone, or with fewer --jobs.")
        for order in groups[index]:
            outcomes[order.name] = outcome = deliver(order, built)
            board.ended(order.name, _in_words(outcome, None if order is first else first.name))
        shutil.rmtree(folder)

    board(f"Building {len(jobs)}, {min(workers, len(jobs))} at a time", None)
    venue.run(jobs, workers, progress, finished)
    warnings = timings.finish(venue, merge=workers > 1)
    for name, outcome in outcomes.items():
        if isinstance(outcome, BuildResult):
            outcomes[name] = with_warnings(outcome, warnings)
    return {order.name: outcomes[order.name] for order in orders}


def with_warnings(result: BuildResult, warnings: Sequence[str]) -> BuildResult:
    return dataclasses.replace(result, warnings=(*result.warnings, *warnings))


@contextmanager
def scratch_in(folder: Path) -> Iterator[Path]:
    """Makes `folder` if need be, and removes it again if it stays empty.

    Exports and engines wait there, since TMPDIR is often too small for them.
    """
    missing = [path for path in (folder, *folder.parents) if not os.path.lexists(path)]
    try:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            scratch = tempfile.TemporaryDirectory(prefix=".trt-fuse-", dir=folder)
        except OSError as error:
            raise InputError(
                f"Cannot write in {folder}: {error.strerror}. Choose another folder."
            ) from error
        with scratch as name:
            yield anchored(name)
    finally:
        for path in missing:
            with suppress(OSError):
                path.rmdir()


def _job(order: Order, shared: SharedFiles, scratch: Path) -> EngineJob:
    model, folder = order.model, new_folder(scratch)
    return EngineJob(model.path, [model.path, *model.data], shared, order.options, folder)


def _in_words(outcome: BuildOutcome, twin: str | None) -> str:
    if isinstance(outcome, TrtFuseError):
        return "failed"
    if twin is not None:
        return f"the same as {twin}"
    return "from the cache" if outcome.cache == "hit" else "built"
