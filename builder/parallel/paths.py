"""Paths and scratch folders for jobs that may run on a machine with another disk."""

import dataclasses
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from trt_fuse.builder.common.paths import StrPath
from trt_fuse.builder.options import BuildOptions
from trt_fuse.errors import InputError, TrtFuseError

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
            yield absolute(name)
    finally:
        for path in missing:
            with suppress(OSError):
                path.rmdir()


def new_folder(scratch: Path) -> Path:
    try:
        return absolute(tempfile.mkdtemp(dir=scratch))
    except OSError as error:
        raise TrtFuseError(
            f"Cannot write in {scratch}: {error.strerror}. Free some space or write elsewhere."
        ) from error
