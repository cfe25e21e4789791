"""Runs and reads a user's code so that errors name the user's file and line."""

import inspect
import os
import tokenize
import traceback
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import FrameType

from trt_fuse.errors import InputError, on_os_error

_OUR_MODULES = ("trt_fuse", "importlib", "contextlib")


@dataclass(frozen=True)
class Location:
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


@dataclass(frozen=True)
class Text:
    """CUDA or ONNX text, and where its first line is."""

    content: str
    start: Location

    def place(self, line: int) -> Location:
        """Returns the location of a line of the text, counted from 1."""
        return Location(self.start.file, self.start.line + line - 1)


class LocatedError(InputError):
    """An error whose message already starts with a file and line."""

    def __init__(self, message: str, place: Location | None = None) -> None:
        super().__init__(f"{place}: {message}" if place else message)


def caller() -> Location:
    """Returns the innermost line of the user's code on the stack."""
    frames = traceback.walk_stack(inspect.currentframe())
    places = (Location(f.f_code.co_filename, line) for f, line in frames if not _is_ours(f))
    return next(places, Location("<unknown>", 1))


@contextmanager
def running_user_code(
    subject: str, remedy: str = "", otherwise: Location | None = None
) -> Iterator[None]:
    """Turns whatever the block raises into an InputError that names the user's line."""
    try:
        yield
    except LocatedError as error:
        raise LocatedError(f"{error} {remedy}".rstrip()) from error
    except (Exception, SystemExit) as error:
        *_, (innermost, _) = traceback.walk_tb(error.__traceback__)
        if isinstance(error, SystemExit) and _is_ours(innermost):
            raise  # a signal, which the command line turns into an exit
        words = error.msg if isinstance(error, SyntaxError) else str(error)
        cause = f"{type(error).__name__}: {words}".rstrip(":. ")
        place = _location_of(error) or otherwise
        raise LocatedError(f"{subject}: {cause}. {remedy}".rstrip(), place) from error


def read_file(path: Path) -> bytes:
    with on_os_error(f"Cannot read {path}", "Check the path."):
        content = path.read_bytes()
    if b"\0" in content:
        raise InputError(f"{path} isn't UTF-8 text. Check the path, or save it as UTF-8.")
    return content


def read_text(given: str | os.PathLike[str], declared_at: Location, role: str) -> Text:
    """Reads `given`, which is the text itself or a path relative to the declaring file."""
    if isinstance(given, str) and ("{" in given or "\n" in given):
        return Text(given, _find(given, declared_at) or Location(f"<{role} at {declared_at}>", 1))
    path = Path(declared_at.file).parent / given
    content = read_file(path).decode("utf-8-sig", errors="replace")
    return Text(content.replace("\r\n", "\n").replace("\r", "\n"), Location(str(path), 1))


def _find(text: str, near: Location) -> Location | None:
    """Finds a string literal in its file by where most lines match, even if it was dedented."""
    try:
        with tokenize.open(near.file) as file:
            written = list(enumerate(file, 1))
    except (OSError, SyntaxError, UnicodeError):
        return None
    lines = [(index, line.strip()) for index, line in enumerate(text.split("\n")) if line.strip()]
    votes = Counter(
        number - index for index, line in lines for number, other in written if line in other
    )
    first = max(votes, key=lambda first: (votes[first], -abs(first - near.line)), default=0)
    return Location(near.file, first) if first > 0 and 2 * votes[first] >= len(lines) else None


def _location_of(error: BaseException) -> Location | None:
    """Returns the last line in the user's outermost file. Deeper files are libraries."""
    frames = [(f, line) for f, line in traceback.walk_tb(error.__traceback__) if not _is_ours(f)]
    if isinstance(error, SyntaxError) and error.filename and error.filename[0] != "<":
        return Location(error.filename, error.lineno or 1)
    places = [Location(frame.f_code.co_filename, line) for frame, line in frames]
    return next((place for place in reversed(places) if place.file == places[0].file), None)


def _is_ours(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] in _OUR_MODULES
