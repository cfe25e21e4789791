"""Looks up and stores cache entries. If several processes want one entry, only one makes it.

An error in the cache's folder never stops the caller, who gets a warning instead.
Compile workers import this module, so it imports nothing heavy.
"""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from trt_fuse.builder.cache import folder
from trt_fuse.builder.cache.manifest import FILES, JSON, Key, holds, write_manifest
from trt_fuse.builder.cache.settings import SIZE_VARIABLE, cache_folder, size_cap
from trt_fuse.builder.common.sizes import spell_size
from trt_fuse.errors import TrtFuseError
from trt_fuse.files import temporary_folder

__all__ = ["JSON", "Cache", "Claim", "Entry", "open_cache"]

Fill = Callable[[Path], object]


@dataclass(frozen=True)
class Entry:
    folder: Path  # to be read, never written
    hit: bool
    warnings: tuple[str, ...] = ()  # why it wasn't stored


@dataclass(frozen=True)
class Cache:
    root: Path | None  # None stores nothing
    cap: int = 0

    def has(self, kind: str, description: Mapping[str, JSON]) -> bool:
        """Whether the entry exists now. It may still be damaged, or be removed before its use."""
        name = folder.entry_name(Key(kind, description))
        return self.root is not None and os.path.isdir(self.root / name)  # noqa: PTH112

    @contextmanager
    def entry(
        self, kind: str, description: Mapping[str, JSON], make: Fill, label: str = ""
    ) -> Iterator[Entry]:
        """Yields the verified files, which stay until the block ends.

        On a miss, `make` fills an empty folder: a temporary one if the cache can't be written.
        """
        with self.claim(kind, description) as claim, ExitStack() as cleanup:
            files = claim.found or claim.store(make, label)
            if files is None:
                files = temporary_folder(cleanup, TrtFuseError)
                make(files)
            yield Entry(files, claim.found is not None, claim.warnings)

    @contextmanager
    def lookup(self, kind: str, description: Mapping[str, JSON]) -> Iterator[Path | None]:
        """Yields the verified files if there are any. It never makes them or waits for them."""
        key = Key(kind, description)
        with ExitStack() as held:
            yield self.root and _find(self.root / folder.entry_name(key), key, held)

    @contextmanager
    def claim(
        self, kind: str, description: Mapping[str, JSON], on_wait: Callable[[], None] = lambda: None
    ) -> Iterator["Claim"]:
        """Finds the entry, or locks it while the caller makes the files elsewhere to copy in."""
        with ExitStack() as held:
            yield Claim(self, Key(kind, description), held, on_wait)


def open_cache(enabled: bool = True) -> Cache:
    cap = size_cap() if enabled else 0
    return Cache(cache_folder() if cap else None, cap)


class Claim:
    """On a hit, `found` has the entry's files. On a miss, this holds the lock for making them."""

    def __init__(
        self, cache: Cache, key: Key, held: ExitStack, on_wait: Callable[[], None]
    ) -> None:
        self._key, self._cap, self._held = key, cache.cap, held
        self._lock = held.enter_context(ExitStack())
        self._destination: Path | None = None
        self.found: Path | None = None
        self.warnings: tuple[str, ...] = ()
        if cache.root is None:
            return
        entry = cache.root / folder.entry_name(key)
        self.found = _find(entry, key, held)
        if self.found is None and self._acquire_lock(entry, on_wait):
            self.found = _find(entry, key, held)
            if self.found is None:
                self._destination = entry
            else:
                self._lock.close()

    def store(self, fill: Fill, label: str = "") -> Path | None:
        """Returns the folder that `fill` has filled, or None if nothing could be stored."""
        entry, self._destination = self._destination, None
        if entry is None:
            return None
        with self._lock, ExitStack() as attempt:
            try:
                folder.sweep(entry.parent)
                draft = attempt.enter_context(folder.new_draft(entry.parent))
                (draft / FILES).mkdir()
                fill(draft / FILES)
                write_manifest(draft, self._key, label)
                files = self._publish(draft, entry) / FILES
            except OSError as error:
                self._warn_of(error, entry)
                return None
            self._held.push(attempt.pop_all())
            return files

    def _acquire_lock(self, entry: Path, on_wait: Callable[[], None]) -> bool:
        try:
            try:
                self._lock.enter_context(folder.creation_lock(entry, wait=False))
            except BlockingIOError:
                on_wait()
                self._lock.enter_context(folder.creation_lock(entry, wait=True))
        except OSError as error:
            self._warn_of(error, entry)
            return False
        return True

    def _publish(self, draft: Path, entry: Path) -> Path:
        """Renames the draft to the entry if it can, and returns where the files now are."""
        size = folder.size_of(draft)
        if size > self._cap:
            self.warnings += (
                f"The {self._key.kind} was not cached: it takes {spell_size(size)}, and the cache "
                f"is capped at {spell_size(self._cap)}. Raise {SIZE_VARIABLE}.",
            )
            return draft
        try:
            folder.remove(entry)  # a damaged one
        except BlockingIOError:  # another process verified it, and is still reading it
            return draft
        draft.rename(entry)
        folder.mark_used(entry)
        folder.trim(entry.parent, self._cap)
        return entry

    def _warn_of(self, error: OSError, entry: Path) -> None:
        self.warnings += (
            f"The {self._key.kind} was not cached in {entry.parent}: {error.strerror or error}. "
            "Set XDG_CACHE_HOME to a writable folder that has room, or pass --no-cache.",
        )


def _find(entry: Path, key: Key, held: ExitStack) -> Path | None:
    """Returns the entry's files if they are intact, and locks them until `held` closes."""
    with ExitStack() as pin:
        try:
            pin.enter_context(folder.pinned(entry))
            if not holds(entry, key):
                return None
        except OSError:
            return None
        held.push(pin.pop_all())
    folder.mark_used(entry)
    return entry / FILES
