"""Writes a build's files, all or none, whether the engine is new or a copy."""

import dataclasses
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

from trt_fuse import files
from trt_fuse.builder.artifacts.record import Record, read_record
from trt_fuse.builder.artifacts.triton import NOT_FOR_RTX, TritonModel
from trt_fuse.builder.artifacts.triton_config import config_text
from trt_fuse.builder.common.backends import BACKENDS
from trt_fuse.builder.common.paths import record_path
from trt_fuse.builder.common.results import BuildResult
from trt_fuse.errors import on_os_error
from trt_fuse.plugins.library import library_path


@dataclass(frozen=True)
class BuildArtifacts:
    """All that a build yields besides the plan. Nothing in it depends on where it is written."""

    result: BuildResult
    record: Record
    timing_cache: bytes = b""


@dataclass(frozen=True)
class Destination:
    """Where an engine goes, with its record and, if wanted, its Triton model and timing cache."""

    engine: Path
    triton: TritonModel | None = None
    timing_cache: Path | None = None

    @property
    def files(self) -> list[Path]:
        own = filter(None, [self.engine, record_path(self.engine), self.timing_cache])
        return [*own, *(self.triton.files if self.triton else ())]

    @contextmanager
    def writing(self) -> Iterator["Drafts"]:
        """Claims every file. The drafts replace them if the block ends without an error."""
        with self.triton.folders() if self.triton else nullcontext(), files.staged_files() as stage:
            yield self.staged(stage)

    def staged(self, stage: Callable[[Path], Path]) -> "Drafts":
        """Claims every file within the caller's own `staged_files` block."""
        return Drafts(self, {file: stage(file) for file in self.files})

    def write(self, built: BuildResult) -> BuildResult:
        """Copies a finished build here."""
        with self.writing() as drafts:
            return drafts.copy(built)

    def require_writable(self) -> None:
        with self.triton.folders() if self.triton else nullcontext():
            files.require_writable(*self.files)

    def read_timing_cache(self) -> bytes:
        failure = f"Cannot read {self.timing_cache}"
        with on_os_error(failure, "Choose another path."), suppress(FileNotFoundError):
            return b"" if self.timing_cache is None else self.timing_cache.read_bytes()
        return b""


@dataclass(frozen=True)
class Drafts:
    """A temporary file for each of a destination's. Fill `plan` and call `finish`, or `copy`."""

    destination: Destination
    of: dict[Path, Path]

    @property
    def plan(self) -> Path:
        return self.of[self.destination.engine]

    def finish(self, artifacts: BuildArtifacts) -> BuildResult:
        """Fills the other files. Returns the result as the user should get it."""
        to, result, warnings = self.destination, artifacts.result, artifacts.result.warnings
        record = dataclasses.replace(artifacts.record, cache=result.cache)
        self.of[record_path(to.engine)].write_text(record.to_text())
        if to.timing_cache:
            self.of[to.timing_cache].write_bytes(artifacts.timing_cache)
        if to.triton:
            config, plan, library = (self.of[file] for file in to.triton.files)
            text = config_text(to.triton.name, record.bindings, record.profiles)
            config.write_text(text, encoding="utf-8")
            shutil.copyfile(self.plan, plan)
            shutil.copyfile(library_path(), library)
            warnings += () if BACKENDS[record.backend].loads_in_triton else (NOT_FOR_RTX,)
        return dataclasses.replace(result, engine=to.engine, warnings=warnings)

    def copy(self, built: BuildResult) -> BuildResult:
        """Fills every file from a build that was written elsewhere."""
        record = read_record(built.engine)
        assert record, "a build always writes its record"
        shutil.copyfile(built.engine, self.plan)
        return self.finish(BuildArtifacts(built, record))


def require_writable(file: Path, others: list[Path]) -> None:
    """Refuses `file` now if it couldn't be written later, or is one of `others`."""
    files.require_writable(file, *(other for other in others if other.resolve() == file.resolve()))
