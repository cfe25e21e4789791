"""Writes a set of files so that either all of them appear or none does."""

import errno
import hashlib
import os
import secrets
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from trt_fuse.errors import InputError, TrtFuseError, on_os_error
from trt_fuse.locks import turn

_OUT_OF_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_NOTHING_THERE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)  # or only a broken link


@dataclass(frozen=True)
class _StagedFile:
    final: Path
    draft: Path
    backup: Path


@contextmanager
def staged_files() -> Iterator[Callable[[Path], Path]]:
    """Yields `stage`, which maps a final path to an empty temporary file to write instead.

    When the block ends normally, every staged file replaces its final path. After any exception,
    Ctrl-C included, none does. A symbolic link is itself replaced; its target is left alone.

    Old and new files are never in place together, even if the process is killed or another one
    writes the same paths. A kill may leave some missing, so stage first the file that readers
    open first: it is there only while all the others are.
    """
    staged: list[_StagedFile] = []

    def stage(path: Path) -> Path:
        with on_os_error(f"Cannot write {path}", "Choose another path."):
            final = Path(os.path.realpath(path.parent)) / path.name
            if obstacle := _obstacle(final, staged):
                raise InputError(f"Cannot write {path}: {obstacle}.")
            # Hidden, on the same file system, and with the suffix that some writers go by.
            draft = final.with_name(f".trt-fuse-{secrets.token_hex(6)}{final.suffix[:16]}")
            staged.append(_StagedFile(final, draft, draft.with_name(f"{draft.name}.old")))
            draft.touch(exist_ok=False)
        return draft

    committed, locks = False, ExitStack()
    try:
        yield stage
        _lock(staged, locks)
        _commit(staged)
        committed = True
    except OSError as error:
        if error.errno not in _OUT_OF_SPACE or not staged:
            raise
        names = " and ".join(str(file.final) for file in staged)
        raise TrtFuseError(
            f"Cannot write {names}: {error.strerror}. Free some space or write elsewhere."
        ) from error
    finally:
        with locks:
            try:
                _tidy(staged, committed)
            except KeyboardInterrupt:  # removing gigabytes takes long enough to be interrupted
                _tidy(staged, committed)
                raise


def require_writable(*paths: Path) -> None:
    """Raises now what `staged_files` would raise for these paths later. It writes nothing."""
    with suppress(_DryRun), staged_files() as stage:
        for path in paths:
            stage(path)
        raise _DryRun


class _DryRun(Exception):
    pass


@contextmanager
def made_folder(folder: Path, failure: str) -> Iterator[None]:
    """Makes the missing folders down to `folder`, and afterwards removes those left empty."""
    missing = [path for path in (folder, *folder.parents) if not os.path.lexists(path)]
    try:
        with on_os_error(failure, "Choose another folder."):
            folder.mkdir(parents=True, exist_ok=True)
        yield
    finally:
        for path in missing:
            with suppress(OSError):
                path.rmdir()


def temporary_folder(cleanup: ExitStack, kind: type[TrtFuseError] = InputError) -> Path:
    """Makes a folder in TMPDIR that lasts until `cleanup` closes. A failure raises `kind`."""
    with on_os_error("Cannot make a temporary folder", "Set TMPDIR to another.", kind):
        return Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="trt-fuse-")))


def _tidy(staged: list[_StagedFile], committed: bool) -> None:
    for file in staged:
        _discard(file.draft)
        if committed:  # otherwise a backup that is still here is the only copy
            _discard(file.backup)


def _obstacle(final: Path, staged: list[_StagedFile]) -> str | None:
    if any(file.final == final for file in staged):
        return "two outputs share that path. Give each its own"
    if not final.parent.is_dir():
        return f"there is no folder {final.parent}. Create it, or choose another path"
    try:
        status = final.stat()
        if stat.S_ISDIR(status.st_mode):
            return "it is a folder. Give the name of a file"
        # /dev/stdout passes for a plain file when it is redirected to one.
        if not stat.S_ISREG(status.st_mode) or final.parent == Path("/dev"):
            return "it is a device or a pipe. Give the name of a file"
        # Access is also denied in the moment when another writer has moved the file aside.
        if not os.access(final, os.W_OK) and os.path.samestat(status, final.stat()):
            return "the file is read-only. Remove it, or choose another path"
    except OSError as error:
        if error.errno not in _NOTHING_THERE:
            raise
    return None


def _lock(staged: list[_StagedFile], locks: ExitStack) -> None:
    """Waits until no other process is replacing any of the files."""
    for final in sorted(file.final for file in staged):  # in one order, so that none deadlocks
        name = hashlib.sha256(os.fsencode(final.name)).hexdigest()[:12]
        with suppress(OSError):  # some network file systems have no locks
            locks.enter_context(turn(final.with_name(f".trt-fuse-{name}.lock")))


def _commit(staged: list[_StagedFile]) -> None:
    """Moves the old files aside, and only then moves the new ones in, in the opposite order."""
    placed: list[_StagedFile] = []
    try:
        for file in staged:
            if file.final.is_file() and not file.final.is_symlink():
                shutil.copymode(file.final, file.draft)
            if os.path.lexists(file.final):
                _back_up(file, stays=file is staged[-1])
        for file in reversed(staged):
            placed.append(file)
            file.draft.replace(file.final)
    except BaseException as error:
        _roll_back(staged, placed)
        if isinstance(error, OSError):
            raise TrtFuseError(
                f"Cannot replace {file.final}: {error.strerror}. Choose another path."
            ) from error
        raise


def _back_up(file: _StagedFile, stays: bool) -> None:
    """The last old file can stay until it is replaced, so that a lone file is never missing."""
    if stays:
        with suppress(OSError):  # some file systems have no hard links
            os.link(file.final, file.backup, follow_symlinks=False)
            return
    file.final.rename(file.backup)


def _roll_back(staged: list[_StagedFile], placed: list[_StagedFile]) -> None:
    """Undoes a commit in reverse, so that old and new files don't meet here either."""
    for file in reversed(placed):
        if not file.draft.exists():
            _discard(file.final)
    for file in reversed(staged):
        if os.path.lexists(file.backup):
            file.backup.replace(file.final)
            _discard(file.backup)  # renaming one link of a file over another keeps both


def _discard(path: Path) -> None:
    if os.path.lexists(path):
        path.unlink()
