"""Keeps a full disk, a closed pipe or an odd file name from interrupting a command's output."""

import codecs
import io
import os
from typing import Any, TextIO


class GuardedStream:
    """Wraps a standard stream, and after a failed write drops the rest and keeps the error.

    The command goes on, so that a build of many minutes isn't lost for a line of text.
    """

    def __init__(self, stream: TextIO | None) -> None:
        self._stream = stream or io.StringIO()  # None if the process was started without it
        self.error: OSError | None = None
        if isinstance(stream, io.TextIOWrapper):
            # A file name that isn't UTF-8 is printed as its own bytes, which a script can use.
            is_utf8 = codecs.lookup(stream.encoding).name == "utf-8"
            if stream.errors == "strict":
                stream.reconfigure(errors="surrogateescape" if is_utf8 else "backslashreplace")

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
        except OSError as error:
            self._give_up(error)
        return len(text)

    def flush(self) -> None:
        try:
            self._stream.flush()
        except OSError as error:
            self._give_up(error)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def _give_up(self, error: OSError) -> None:
        self.error = error
        # Python flushes the stream again as it exits.
        with open(os.devnull, "wb") as null:  # noqa: PTH123
            os.dup2(null.fileno(), self._stream.fileno())
