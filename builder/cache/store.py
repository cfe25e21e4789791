"""Finds an entry by its description, or has it made once, whoever else is asking for it.

Trouble with the cache's folder never stops the caller, who gets a warning in place of an entry.
Compile workers import this module, so it imports nothing heavy.
"""

import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from trt_fuse.builder.cache import folder
from trt_fuse.builder.cache.manifest import FILES, JSON, Key, holds, write_manifest
from trt_fuse.builder.cache.settings import SIZE_VARIABLE, cache_folder, size_cap
from trt_fuse.builder.common.sizes import spell_size
from trt_fuse.errors import TrtFuseError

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
        """A hint: the entry may turn out to be damaged, or be gone when it is asked for."""
        name = folder.entry_name(Key(kind, description))
        return self.root is not None and os.path.isdir(self.root / name)  # noqa: PTH112

    @contextmanager
    def entry(
        self, kind: str, description: Mapping[str, JSON], make: Fill, label: str = ""
    ) -> Iterator[Entry]:
        """Yields the verified files, which stay until the block ends.

        `make` fills an empty folder. If the cache's disk fails it, it gets a second one elsewhere.
        """
        with self.claim(kind, description) as claim, ExitStack() as cleanup:
            files = claim.found or claim.store(make, label)
            if files is None:
                files = _temporary_folder(cleanup)
                make(files)
            yield Entry(files, claim.found is not None, claim.warnings)

    @contextmanager
    def lookup(self, kind: str, description: Mapping[str, JSON]) -> Iterator[Path | None]:
        """Yields the verified files if there are any. It makes nothing and waits for no maker."""
        key = Key(kind, description)
        with ExitStack() as held:
            yield self.root and _find(self.root / folder.entry_name(key), key, held)

    @contextmanager
    def claim(
        self, kind: str, description: Mapping[str, JSON], on_wait: Callable[[], None] = lambda: None
    ) -> Iterator["Claim"]:
        """For a caller whose work has a home of its own, so that the cache only takes a copy."""
        with ExitStack() as held:
            yield Claim(self, Key(kind, description), held, on_wait)


def open_cache(enabled: bool = True) -> Cache:
    cap = size_cap() if enabled else 0
    return Cache(cache_folder() if cap else None, cap)


class Claim:
    """Either `found` has the entry's files, or it is the holder's turn to make and store them."""

    def __init__(
        self, cache: Cache, key: Key, held: ExitStack, on_wait: Callable[[], None]
    ) -> None:
        self._key, self._cap, self._held = key, cache.cap, held
        self._turn = held.enter_context(ExitStack())
        self._destination: Path | None = None
        self.found: Path | None = None
        self.warnings: tuple[str, ...] = ()
        if cache.root is None:
            return
        entry = cache.root / folder.entry_name(key)
        self.found = _find(entry, key, held)
        if self.found is None and self._await_turn(entry, on_wait):
            self.found = _find(entry, key, held)
            if self.found is None:
                self._destination = entry
            else:
                self._turn.close()

    def store(self, fill: Fill, label: str = "") -> Path | None:
        """Returns the folder that `fill` has filled, or None if the cache had none to give."""
        entry, self._destination = self._destination, None
        if entry is None:
            return None
        with self._turn, ExitStack() as attempt:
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

    def _await_turn(self, entry: Path, on_wait: Callable[[], None]) -> bool:
        try:
            try:
                self._turn.enter_context(folder.making(entry, wait=False))
            except BlockingIOError:
                on_wait()
                self._turn.enter_context(folder.making(entry, wait=True))
        except OSError as error:
            self._warn_of(error, entry)
            return False
        return True

    def _publish(self, draft: Path, entry: Path) -> Path:
        """Returns where the draft now lies. Its pin moves with it."""
        size = folder.size_of(draft)
        if size > self._cap:
            self.warnings += (
                f"The {self._key.kind} was not cached: it takes {spell_size(size)}, and the cache "
                f"is capped at {spell_size(self._cap)}. Raise {SIZE_VARIABLE}.",
            )
            return draft
        try:
            folder.remove(entry)  # a damaged one
        except BlockingIOError:  # whose user found it sound, and is still reading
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
    """A sound entry stays pinned until `held` closes."""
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


def _temporary_folder(cleanup: ExitStack) -> Path:
    try:
        return Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="trt-fuse-")))
    except OSError as error:
        raise TrtFuseError(
            f"Cannot make a temporary folder: {error.strerror}. Set TMPDIR to another."
        ) from error
