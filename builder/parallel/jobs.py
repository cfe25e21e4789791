"""The jobs that a worker process or a Ray node runs."""

import contextlib
import dataclasses
import functools
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, TypeVar

from trt_fuse.builder.cache.timings import merged_timings
from trt_fuse.builder.common.backends import Backend
from trt_fuse.builder.common.child import Progress
from trt_fuse.builder.common.results import BuildResult
from trt_fuse.builder.kernels.loading import load_kernels
from trt_fuse.builder.options import BuildOptions
from trt_fuse.builder.parallel.paths import ROOT, map_paths, under
from trt_fuse.errors import InputError

T_co = TypeVar("T_co", covariant=True)

# Builds a model into an engine. It must be a module-level function, so that it can be pickled.
BuildFunction = Callable[[Path, Path, BuildOptions, Progress], BuildResult]

ENGINE, TIMINGS = "model.engine", "timings"  # in a job's folder


class Job(Protocol[T_co]):
    """A job that lists its files by absolute path, and looks for them under the given root."""

    @property
    def reads(self) -> Sequence[Path]:
        """The files to send to a Ray node. Missing ones are skipped."""

    @property
    def folder(self) -> Path:
        """The folder whose files are fetched afterwards."""

    def __call__(self, progress: Progress, root: Path = ROOT) -> T_co: ...


@dataclass(frozen=True)
class EngineJob:
    """Builds one engine into `folder`."""

    build: BuildFunction
    model: Path
    options: BuildOptions
    kernel_fingerprints: Mapping[str, str]  # by name, including installed kernels
    reads: Sequence[Path]
    folder: Path

    def __call__(self, progress: Progress, root: Path = ROOT) -> BuildResult:
        progress("Starting", None)
        here = functools.partial(under, root)
        options, folder = map_paths(self.options, here), here(self.folder)
        if root != ROOT:
            self._require_same_kernels(options.kernels)
        if options.timing_cache:  # use a copy, so that builds don't replace each other's timings
            with contextlib.suppress(FileNotFoundError):
                shutil.copyfile(options.timing_cache, folder / TIMINGS)
            options = dataclasses.replace(options, timing_cache=folder / TIMINGS)
        return self.build(here(self.model), folder / ENGINE, options, progress)

    def _require_same_kernels(self, files: Sequence[Path]) -> None:
        """Installed kernels are not sent, so a node's may differ from the client's."""
        found = {kernel.name: kernel.fingerprint for kernel in load_kernels(files)}
        if differing := found.items() ^ self.kernel_fingerprints.items():
            raise InputError(
                f"This machine and the Ray node don't have the same kernel {min(differing)[0]!r}. "
                "Install the same kernel packages on both."
            )


@dataclass(frozen=True)
class MergeTimings:
    """Merges timing caches. Only TensorRT can read them, so this runs where the builds did."""

    backend: Backend
    reads: Sequence[Path]
    folder: Path

    def __call__(self, progress: Progress, root: Path = ROOT) -> None:
        merged, *others = (under(root, file).read_bytes() for file in self.reads)
        for other in others:
            merged = merged_timings(self.backend, merged, other, progress)
        (under(root, self.folder) / TIMINGS).write_bytes(merged)
