"""Records a file's content, to detect a change during a build."""

import errno
import stat
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from trt_fuse.builder.common.paths import file_digest


@dataclass(frozen=True)
class Snapshot:
    """A file's digest, for the cache key, and a stamp that shows a change even if undone."""

    path: Path
    stamp: tuple[int, ...]
    digest: str

    @classmethod
    def of(cls, path: Path) -> "Snapshot":
        target, link = path.stat(), path.lstat()
        if not stat.S_ISREG(target.st_mode):  # reading a pipe would leave nothing for the build
            raise OSError(errno.EINVAL, "Not a regular file", str(path))
        stamp = (target.st_ino, target.st_ctime_ns, link.st_ino, link.st_ctime_ns)
        return cls(path, stamp, file_digest(path))

    def is_current(self) -> bool:
        try:
            return self == Snapshot.of(self.path)
        except OSError:
            return False


def first_changed(files: Iterable[Snapshot]) -> Path | None:
    return next((file.path for file in files if not file.is_current()), None)
