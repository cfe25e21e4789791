"""Jobs that name all their files, and so can run on a machine with another disk."""

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol, TypeVar

from trt_fuse.builder.common.child import Progress
from trt_fuse.errors import TrtFuseError

T_co = TypeVar("T_co", covariant=True)

ROOT = Path("/")


class PortableJob(Protocol[T_co]):
    """Its paths are `anchored`, and it looks for each one `under` the root that it is given."""

    @property
    def reads(self) -> Sequence[Path]:
        """Some may be missing, and are then missing wherever it runs."""

    @property
    def folder(self) -> Path:
        """Where it writes its results, as plain files."""

    def __call__(self, progress: Progress, root: Path = ROOT) -> T_co: ...


def anchored(path: str | os.PathLike[str]) -> Path:
    """Absolute and free of "..". A link to a file stays, since the file's neighbours go by it."""
    given = Path(path)
    return Path(os.path.normpath(Path(os.path.realpath(given.parent), given.name)))


def new_folder(scratch: Path) -> Path:
    try:
        return anchored(tempfile.mkdtemp(dir=scratch))
    except OSError as error:
        raise TrtFuseError(
            f"Cannot write in {scratch}: {error.strerror}. Free some space or write elsewhere."
        ) from error


def under(root: Path, path: Path) -> Path:
    return root / path.relative_to(ROOT)
