"""The `trt-fuse` command: a thin layer over the public API."""

import signal
import sys
from contextlib import redirect_stderr, redirect_stdout
from typing import NoReturn

from trt_fuse.cli.arguments import with_shapes_joined
from trt_fuse.cli.streams import GuardedStream
from trt_fuse.errors import InputError, TrtFuseError


def main() -> None:
    """Exits 0 on success, 1 when a build or a check fails, 2 for bad input."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:  # nohup has asked to ignore SIGHUP
            signal.signal(number, _unwind)
    out, err = GuardedStream(sys.stdout), GuardedStream(sys.stderr)
    with redirect_stdout(out), redirect_stderr(err):
        status = _run(sys.argv[1:])
        out.flush()
        if isinstance(out.error, BrokenPipeError):  # the reader has all that it wants
            status = status or 128 + signal.SIGPIPE
        elif out.error:
            _report(f"Cannot write to standard output: {out.error.strerror}. Send it elsewhere.")
            status = status or 1
    sys.exit(status)


def _run(words: list[str]) -> int | str | None:
    """Runs the command and returns its exit status."""
    from trt_fuse.cli.commands import app

    try:
        app(with_shapes_joined(words), prog_name="trt-fuse")
    except SystemExit as end:
        return end.code
    except TrtFuseError as error:
        _report(str(error))
        return 2 if isinstance(error, InputError) else 1
    except MemoryError:
        _report("Out of memory. Free some, or pass smaller shapes.")
        return 1
    return 0


def _unwind(number: int, frame: object) -> NoReturn:
    """Exits as Ctrl-C does, through the code that removes unfinished files."""
    sys.exit(128 + number)


def _report(message: str) -> None:
    print(f"error: {message}", file=sys.stderr)
