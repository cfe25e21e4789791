"""Finds the files that all the builds of a set read."""

import functools
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trt_fuse.builder.common.child import Progress, run_in_child
from trt_fuse.builder.common.paths import StrPath, input_files
from trt_fuse.builder.kernels.kernel import Kernel
from trt_fuse.builder.kernels.loading import load_kernels
from trt_fuse.builder.parallel.jobs import SharedFiles
from trt_fuse.builder.parallel.portable import anchored


def find_shared_files(
    inputs: StrPath | None,
    timing_cache: StrPath | None,
    kernel_files: Sequence[Path],
    kernels: Sequence[Kernel],
    travel: bool,
) -> SharedFiles:
    """`kernels` are those of the files, and those that are installed."""
    fingerprints = {kernel.name: kernel.fingerprint for kernel in kernels}
    feeds, timings = (None if path is None else anchored(path) for path in (inputs, timing_cache))
    files = [anchored(file) for file in kernel_files]
    reads = [*(input_files(feeds) if feeds else ()), *filter(None, [timings]), *files]
    if files and travel:
        reads += run_in_child(functools.partial(_opened_by, files))
    return SharedFiles(feeds, timings, files, fingerprints, reads)


def _opened_by(kernels: Sequence[Path], progress: Progress) -> list[Path]:
    """A kernel file is a program, so only running it shows which of its neighbours it reads.

    In a child, because an audit hook can't be removed.
    """
    opened: list[Path] = []

    def note(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and not isinstance(arguments[0], int):
            opened.append(Path(os.fsdecode(arguments[0])))

    sys.addaudithook(note)
    known = set(sys.modules)
    load_kernels(kernels)
    imported = (getattr(sys.modules[name], "__file__", None) for name in set(sys.modules) - known)
    opened += map(Path, filter(None, imported))  # an import may open only the .pyc
    return [
        Path(os.path.normpath(path))
        for path in tuple(opened)
        if any(path.is_relative_to(file.parent) for file in kernels)
        and not path.is_relative_to(sys.prefix)  # a project's folder may hold its environment
        and path.suffix != ".pyc"
    ]
