"""Puts a finished engine, its record and its Triton model in place, together."""

import dataclasses
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

from trt_fuse.builder.artifacts.triton import NOT_FOR_RTX, TritonModel, recorded_config
from trt_fuse.builder.build import BuildResult
from trt_fuse.builder.common.backends import BACKENDS
from trt_fuse.builder.common.paths import record_path
from trt_fuse.builder.parallel.portable import anchored
from trt_fuse.files import staged_files

Stage = Callable[[Path], Path]


@dataclass(frozen=True)
class Destination:
    engine: Path
    triton: TritonModel | None

    @property
    def files(self) -> list[Path]:
        return [self.engine, record_path(self.engine), *(self.triton.files if self.triton else ())]

    def staged(self, stage: Stage) -> Callable[[BuildResult], BuildResult]:
        """Claims the files. What it returns fills them, and gives the result as it will be."""
        plan, record = stage(self.engine), stage(record_path(self.engine))
        fill_triton = self.triton.staged(stage) if self.triton else None

        def fill(built: BuildResult) -> BuildResult:
            shutil.copyfile(built.engine, plan)
            shutil.copyfile(record_path(built.engine), record)
            warnings = built.warnings
            if self.triton and fill_triton:
                fill_triton(built.engine, recorded_config(self.triton.name, built.engine))
                warnings += () if BACKENDS[built.backend].loads_in_triton else (NOT_FOR_RTX,)
            return dataclasses.replace(built, engine=self.engine, warnings=warnings)

        return fill

    def write(self, built: BuildResult) -> BuildResult:
        with self._writing() as stage:
            return self.staged(stage)(built)

    def require_writable(self) -> None:
        with suppress(_Rehearsed), self._writing() as stage:
            self.staged(stage)
            raise _Rehearsed

    @contextmanager
    def _writing(self) -> Iterator[Stage]:
        with self.triton.folders() if self.triton else nullcontext(), staged_files() as stage:
            yield stage


def require_writable(file: Path, others: list[Path]) -> None:
    """Refuses `file` now if it couldn't be written later, or is one of `others`."""
    with suppress(_Rehearsed), staged_files() as stage:
        for path in (file, *(other for other in others if anchored(other) == anchored(file))):
            stage(path)
        raise _Rehearsed


class _Rehearsed(Exception):
    """Leaves a block of staged files without writing any."""
