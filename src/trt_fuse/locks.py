"""Locks that hold between threads as between processes, and end with their holder.

`flock` does both. A lock's file may be moved or deleted by whoever holds it exclusively, so a lock
counts only if its path still names the file that was locked.
"""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def locked(path: Path, *, shared: bool = False, wait: bool = True) -> Iterator[None]:
    """Creates the file if need be. Without `wait`, raises BlockingIOError if another holds it."""
    operation = (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB)
    while True:
        descriptor = _open(path, shared)
        try:
            fcntl.flock(descriptor, operation)
            if _still_names(path, descriptor):
                yield
                return
        finally:
            with suppress(OSError):  # closing isn't enough where a fork has copied the descriptor
                fcntl.flock(descriptor, fcntl.LOCK_UN)
            os.close(descriptor)


@contextmanager
def turn(path: Path, *, wait: bool = True) -> Iterator[None]:
    """An exclusive lock that leaves no file behind."""
    with locked(path, wait=wait):
        try:
            yield
        finally:
            with suppress(OSError):
                path.unlink()


def _open(path: Path, shared: bool) -> int:
    # NFS gives an exclusive lock only to a writer. A reader can use a cache that is read-only.
    access = os.O_RDONLY if shared else os.O_RDWR
    return os.open(path, access | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK, 0o666)


def _still_names(path: Path, descriptor: int) -> bool:
    try:
        return os.path.samestat(path.stat(), os.fstat(descriptor))
    except FileNotFoundError:
        return False
