"""Points at the user's own file and line, in Python and in the text that it holds."""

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

from trt_fuse.errors import InputError

_OUR_MODULES = ("trt_fuse", "importlib", "contextlib")


@dataclass(frozen=True)
class Place:
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


@dataclass(frozen=True)
class Text:
    """CUDA or ONNX text, and where its first line is."""

    content: str
    start: Place

    def place(self, line: int) -> Place:
        """Of one of its own lines, counted from 1."""
        return Place(self.start.file, self.start.line + line - 1)


class PlacedError(InputError):
    """An error whose message names its place already."""

    def __init__(self, message: str, place: Place | None = None) -> None:
        super().__init__(f"{place}: {message}" if place else message)


def caller() -> Place:
    """The line of the user's that is running now."""
    frames = traceback.walk_stack(inspect.currentframe())
    places = (Place(f.f_code.co_filename, line) for f, line in frames if not _is_ours(f))
    return next(places, Place("<unknown>", 1))


@contextmanager
def running_user_code(
    subject: str, remedy: str = "", otherwise: Place | None = None
) -> Iterator[None]:
    """Turns whatever the block raises into an InputError that names the user's line."""
    try:
        yield
    except PlacedError as error:
        raise PlacedError(f"{error} {remedy}".rstrip()) from error
    except (Exception, SystemExit) as error:
        *_, (innermost, _) = traceback.walk_tb(error.__traceback__)
        if isinstance(error, SystemExit) and _is_ours(innermost):
            raise  # a signal, which the command line turns into an exit
        words = error.msg if isinstance(error, SyntaxError) else str(error)
        cause = f"{type(error).__name__}: {words}".rstrip(":. ")
        place = _place_of(error) or otherwise
        raise PlacedError(f"{subject}: {cause}. {remedy}".rstrip(), place) from error


def read_file(path: Path) -> bytes:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    if b"\0" in content:
        raise InputError(f"{path} isn't UTF-8 text. Check the path, or save it as UTF-8.")
    return content


def read_text(given: str | os.PathLike[str], declared_at: Place, role: str) -> Text:
    """`given` is the text itself, or a path from the folder of the file that declares it."""
    if isinstance(given, str) and ("{" in given or "\n" in given):
        return Text(given, _find(given, declared_at) or Place(f"<{role} at {declared_at}>", 1))
    path = Path(declared_at.file).parent / given
    content = read_file(path).decode("utf-8-sig", errors="replace")
    return Text(content.replace("\r\n", "\n").replace("\r", "\n"), Place(str(path), 1))


def _find(text: str, near: Place) -> Place | None:
    """Lays the text over the file where most lines agree, so that a dedent does no harm."""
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
    return Place(near.file, first) if first > 0 and 2 * votes[first] >= len(lines) else None


def _place_of(error: BaseException) -> Place | None:
    """The last line in the first file of the user's: deeper files are libraries that it called."""
    frames = [(f, line) for f, line in traceback.walk_tb(error.__traceback__) if not _is_ours(f)]
    if isinstance(error, SyntaxError) and error.filename and error.filename[0] != "<":
        return Place(error.filename, error.lineno or 1)
    places = [Place(frame.f_code.co_filename, line) for frame, line in frames]
    return next((place for place in reversed(places) if place.file == places[0].file), None)


def _is_ours(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] in _OUR_MODULES
