"""The jobs of a parallel build. They import the builder late, since a carrier doesn't need it."""

from __future__ import annotations

import contextlib
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trt_fuse.builder.common.backends import Backend
from trt_fuse.builder.common.child import Progress
from trt_fuse.builder.parallel.portable import ROOT, under
from trt_fuse.errors import InputError

if TYPE_CHECKING:
    from trt_fuse.builder.common.results import BuildResult

ENGINE, TIMINGS = "model.engine", "timings"  # in a job's folder


@dataclass(frozen=True)
class SharedFiles:
    """What every build of a set reads, besides its model."""

    inputs: Path | None
    timing_cache: Path | None
    kernels: Sequence[Path]
    kernel_fingerprints: Mapping[str, str]  # by name, those of installed packages too
    reads: Sequence[Path]  # these files, and those that they lead to


@dataclass(frozen=True)
class EngineJob:
    model: Path
    model_files: Sequence[Path]
    shared: SharedFiles
    options: Mapping[str, Any]  # the keywords of `build` that name no file
    folder: Path

    @property
    def reads(self) -> Sequence[Path]:
        return [*self.model_files, *self.shared.reads]

    def __call__(self, progress: Progress, root: Path = ROOT) -> BuildResult:
        progress("Starting", None)
        from trt_fuse.builder.api import build

        shared, folder = self.shared, under(root, self.folder)
        kernels = [under(root, file) for file in shared.kernels]
        if root != ROOT:
            _require_kernels(kernels, shared.kernel_fingerprints)
        if shared.timing_cache:  # a copy, so that builds don't replace each other's timings
            with contextlib.suppress(FileNotFoundError):
                shutil.copyfile(under(root, shared.timing_cache), folder / TIMINGS)
        return build(
            under(root, self.model),
            folder / ENGINE,
            inputs=shared.inputs and under(root, shared.inputs),
            timing_cache=shared.timing_cache and folder / TIMINGS,
            kernels=kernels,
            progress=progress,
            **self.options,
        )


def _require_kernels(files: Sequence[Path], expected: Mapping[str, str]) -> None:
    """Entry points don't travel, so a node may have others than the client."""
    from trt_fuse.builder.kernels.loading import load_kernels

    found = {kernel.name: kernel.fingerprint for kernel in load_kernels(files)}
    if differing := found.items() ^ expected.items():
        raise InputError(
            f"This machine and the Ray node don't have the same kernel {min(differing)[0]!r}. "
            "Install the same kernel packages on both."
        )


@dataclass(frozen=True)
class MergeTimings:
    """Only TensorRT can read a timing cache, so this too runs where the builds did."""

    backend: Backend
    reads: Sequence[Path]
    folder: Path

    def __call__(self, progress: Progress, root: Path = ROOT) -> None:
        from trt_fuse.builder.cache.timings import merged_timings

        merged, *others = (under(root, file).read_bytes() for file in self.reads)
        for other in others:
            merged = merged_timings(self.backend, merged, other, progress)
        (under(root, self.folder) / TIMINGS).write_bytes(merged)
