"""The layout of the cache's folder, and how entries are added and removed.

    KIND-DIGEST/        an entry: entry.json, files/ and `pin`
    KIND-DIGEST.lock    held by whoever is making that entry
    RANDOM.tmp/         an entry that is being written or deleted

An entry appears and disappears by one rename. Readers hold a shared lock on its `pin` file, and
removing it takes the exclusive lock. Files with other names aren't ours, and are never touched.
"""

import os
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from trt_fuse.builder.cache.manifest import Key
from trt_fuse.locks import locked, turn

_PIN = "pin"
_ENTRY = re.compile(r"[a-z][a-z0-9_-]*-[0-9a-f]{32}")
_LOCK = re.compile(rf"{_ENTRY.pattern}\.lock")
_TEMPORARY = re.compile(r"[0-9a-f]{32}\.tmp")


@dataclass(frozen=True)
class Stored:
    path: Path
    size: int
    last_used: float


def entry_name(key: Key) -> str:
    name = f"{key.kind}-{key.digest}"
    if not _ENTRY.fullmatch(name):
        raise ValueError(f"a kind is a lower-case word, which {key.kind!r} is not")
    return name


def creation_lock(entry: Path, wait: bool) -> AbstractContextManager[None]:
    """Lets only one process at a time make the entry."""
    entry.parent.parent.mkdir(0o700, parents=True, exist_ok=True)
    entry.parent.mkdir(0o700, exist_ok=True)
    return turn(entry.with_suffix(".lock"), wait=wait)


def pinned(entry: Path) -> AbstractContextManager[None]:
    """Keeps the entry from being removed. Raises FileNotFoundError if there is none."""
    return locked(entry / _PIN, shared=True)


def mark_used(entry: Path) -> None:
    with suppress(OSError):  # the cache may be read-only
        os.utime(entry)


@contextmanager
def new_draft(root: Path) -> Iterator[Path]:
    """Yields a locked temporary folder, and removes it afterwards unless it was renamed."""
    with ExitStack() as stack:
        while True:
            draft = _temporary_name(root)
            draft.mkdir()
            stack.callback(shutil.rmtree, draft, ignore_errors=True)
            with suppress(FileNotFoundError):  # swept before it could be pinned
                stack.enter_context(pinned(draft))
                break
        yield draft


def remove(entry: Path) -> None:
    """Removes an entry. Raises BlockingIOError if it is in use."""
    renamed = _temporary_name(entry.parent)
    with suppress(FileNotFoundError):
        if entry.is_symlink() or entry.is_file():
            entry.unlink()
            return
        with locked(entry / _PIN, wait=False):
            entry.rename(renamed)
        shutil.rmtree(renamed, ignore_errors=True)


def sweep(root: Path) -> None:
    """Removes the temporary folders and lock files that killed processes have left."""
    for path in _named(root, _TEMPORARY):
        with suppress(OSError):
            remove(path)
    for path in _named(root, _LOCK):
        with suppress(OSError), turn(path, wait=False):
            pass


def entries(root: Path) -> list[Stored]:
    """Lists the entries of every format version, the least recently used first."""
    found = []
    for path in _named(root, _ENTRY):
        with suppress(FileNotFoundError):
            found.append(Stored(path, size_of(path), path.lstat().st_mtime))
    return sorted(found, key=lambda stored: stored.last_used)


def trim(root: Path, cap: int) -> None:
    """Removes the least recently used entries that aren't in use, until the rest fit."""
    stored = entries(root)
    total = sum(entry.size for entry in stored)
    for entry in stored:
        if total <= cap:
            return
        with suppress(OSError):
            remove(entry.path)
            total -= entry.size


def size_of(folder: str | Path) -> int:
    try:
        with os.scandir(folder) as items:
            return sum(
                size_of(item.path)
                if item.is_dir(follow_symlinks=False)
                else item.stat(follow_symlinks=False).st_size
                for item in items
            )
    except (NotADirectoryError, PermissionError):
        return 0


def _named(root: Path, pattern: re.Pattern[str]) -> list[Path]:
    try:
        return [path for path in root.iterdir() if pattern.fullmatch(path.name)]
    except FileNotFoundError:
        return []


def _temporary_name(root: Path) -> Path:
    return root / f"{secrets.token_hex(16)}.tmp"
