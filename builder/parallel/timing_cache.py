"""Shares one timing cache file between builds that each add to their own copy."""

import shutil
from pathlib import Path

from trt_fuse.builder.common.paths import file_digest
from trt_fuse.builder.parallel.executor import Executor
from trt_fuse.builder.parallel.jobs import TIMINGS, MergeTimings
from trt_fuse.builder.parallel.paths import new_folder
from trt_fuse.errors import TrtFuseError
from trt_fuse.files import staged_files


class SharedTimingCache:
    """Updates the user's file. A timing cache only saves time, so a failure is only a warning."""

    def __init__(self, file: Path | None, scratch: Path) -> None:
        self._file = file
        self._folder = new_folder(scratch)
        self._copies: list[Path] = []
        self._warnings: list[str] = []

    def add(self, copy: Path) -> None:
        """Publishes a finished build's copy, so that later builds start from it."""
        if self._file is not None and copy.stat().st_size:
            self._copies.append(copy.replace(self._folder / str(len(self._copies))))
            self._publish(self._copies[-1], self._file)

    def finish(self, executor: Executor, merge: bool) -> list[str]:
        """Merges the copies if `merge`, as builds that overlapped need, and returns warnings."""
        distinct = list({file_digest(copy): copy for copy in self._copies}.values())
        if self._file is not None and merge and distinct[1:]:
            (failure,) = executor.run([MergeTimings(executor.backend, distinct, self._folder)], 1)
            if failure is None:
                self._publish(self._folder / TIMINGS, self._file)
            else:
                self._warnings.append(
                    f"The builds' timings could not be merged, so {self._file} has only some."
                )
        return list(dict.fromkeys(self._warnings))

    def _publish(self, copy: Path, file: Path) -> None:
        try:
            with staged_files() as stage:
                shutil.copyfile(copy, stage(file))
        except TrtFuseError as error:
            self._warnings.append(str(error))
