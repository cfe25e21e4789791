"""Paths and scratch folders for jobs that may run on a machine with another disk."""

import dataclasses
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from trt_fuse.builder.common.paths import StrPath
from trt_fuse.builder.options import BuildOptions
from trt_fuse.errors import on_os_error, on_write_error
from trt_fuse.files import made_folder

ROOT = Path("/")


def absolute(path: StrPath) -> Path:
    """Resolves the folders of `path`, but not a link to a file: its data is beside the link."""
    given = Path(path)
    return Path(os.path.normpath(Path(os.path.realpath(given.parent), given.name)))


def under(root: Path, path: Path) -> Path:
    """Returns where a Ray node keeps its copy of the absolute `path`."""
    return root / path.relative_to(ROOT)


def map_paths(options: BuildOptions, convert: Callable[[Path], Path]) -> BuildOptions:
    """Converts every path in `options`."""
    paths = {name: convert(v) for name, v in vars(options).items() if isinstance(v, Path)}
    return dataclasses.replace(options, kernels=tuple(map(convert, options.kernels)), **paths)  # type: ignore[arg-type]


@contextmanager
def scratch_in(folder: Path) -> Iterator[Path]:
    """Yields a temporary folder inside `folder`, since TMPDIR is often too small for engines.

    Creates `folder` if it is missing, and then removes it again if it stays empty.
    """
    failure = f"Cannot write in {folder}"
    with made_folder(folder, failure):
        with on_os_error(failure, "Choose another folder."):
            scratch = tempfile.TemporaryDirectory(prefix=".trt-fuse-", dir=folder)
        with scratch as name:
            yield absolute(name)


def new_folder(scratch: Path) -> Path:
    with on_write_error(f"in {scratch}"):
        return absolute(tempfile.mkdtemp(dir=scratch))
