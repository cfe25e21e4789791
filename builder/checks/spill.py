"""Keeps a large model's results on disk. Those of all its sites can outweigh its weights."""

import tempfile
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trt_fuse.errors import TrtFuseError, on_os_error

_IN_MEMORY_BYTES = 1 << 16


class SpilledTensors(Mapping[str, NDArray[Any]]):
    """Reads a tensor from a temporary file each time that it is looked up."""

    def __init__(self) -> None:
        # The small tensors themselves, and the offset of each of the others.
        self._entries: dict[str, NDArray[Any] | int] = {}
        with _explained():
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.raw.close)

    def add(self, name: str, array: NDArray[Any]) -> None:
        if array.nbytes <= _IN_MEMORY_BYTES:
            self._entries[name] = array.copy()
            return
        with _explained():
            self._entries[name] = self._file.seek(0, 2)
            np.save(self._file, array)
            self._file.flush()

    def __getitem__(self, name: str) -> NDArray[Any]:
        entry = self._entries[name]
        if not isinstance(entry, int):
            return entry
        self._file.seek(entry)
        return np.asarray(np.load(self._file))

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)


def _explained() -> Any:
    failure = f"Cannot keep the checks' tensors in {tempfile.gettempdir()}"
    return on_os_error(failure, "Free some space, or set TMPDIR to another folder.", TrtFuseError)
