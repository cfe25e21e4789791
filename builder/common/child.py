"""Runs a job in a process of its own.

Polygraphy picks its TensorRT once, on import; TensorRT can abort; and a build in native code
ignores Ctrl-C for minutes. A child process solves all three.
"""

import contextlib
import logging
import os
import pickle
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe
from typing import Any, NamedTuple, TypeVar

from trt_fuse.builder.common.tensorrt_log import LOGGER, plain_messages
from trt_fuse.errors import TrtFuseError

T = TypeVar("T")

# Takes the current phase, and the fraction that is done where that is known.
Progress = Callable[[str, float | None], None]

SECONDS_TO_UNWIND = 3.0  # for a child to end its own children and remove its drafts

_LOG_LINES = 5
_SECONDS_BETWEEN_LOG_READS = 0.1
_ERROR_PREFIX, _PLUGIN_PREFIX = "[E] ", "[trt-fuse] "
_SERVE = f"import sys, {__name__} as child; child.serve(*map(int, sys.argv[1:]))"


def no_progress(phase: str, fraction: float | None) -> None:
    pass


@dataclass
class HeadedProgress:
    """Reports progress with a heading, such as "Engine 2", before each phase."""

    report: Progress
    heading: str = ""

    def __call__(self, phase: str, fraction: float | None) -> None:
        self.report(f"{self.heading}: {phase}" if self.heading else phase, fraction)


def run_in_child(job: Callable[[Progress], T], progress: Progress = no_progress) -> T:
    """Returns `job`'s result or raises its error. Both, and the job, must be picklable."""
    with contextlib.closing(Child()) as child:
        child.start(job)
        while isinstance(message := child.receive(), Phase):
            progress(*message)
    if isinstance(message, TrtFuseError):
        raise message
    result: T = message.value
    return result


class Phase(NamedTuple):
    name: str
    fraction: float | None


class Returned(NamedTuple):
    value: Any


class Child:
    """A process that runs jobs, one after another."""

    def __init__(self, environment: Mapping[str, str] | None = None) -> None:
        self._is_verbose = LOGGER.isEnabledFor(logging.DEBUG)
        self._forwarded = 0  # bytes of the log
        with contextlib.ExitStack() as opened:
            ours, theirs = Pipe()
            self._connection = opened.enter_context(ours)
            with theirs:
                self._log = opened.enter_context(tempfile.TemporaryFile("a+b", buffering=0))
                arguments = [str(theirs.fileno()), str(int(self._is_verbose))]
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-u", "-c", _SERVE, *arguments],
                    env={
                        **os.environ,
                        "PYTHONPATH": os.pathsep.join(sys.path),
                        **(environment or {}),
                    },
                    pass_fds=[theirs.fileno()],
                    stdin=subprocess.DEVNULL,
                    stdout=self._log,
                    stderr=self._log,
                    process_group=0,  # Ctrl-C reaches only the parent, which then ends the child
                )
            self._opened = opened.pop_all()

    def fileno(self) -> int:
        """Returns a descriptor that is readable when `receive` won't block."""
        return self._connection.fileno()

    def has_message(self, within_seconds: float) -> bool:
        return self._connection.poll(within_seconds)

    def start(self, job: Callable[[Progress], object]) -> None:
        self._log.truncate(0)
        self._forwarded = 0
        with contextlib.suppress(ConnectionError):  # the next read finds that it has died
            self._connection.send(job)

    def receive(self) -> Phase | Returned | TrtFuseError:
        """Waits for the job's next phase, or for its end."""
        try:
            while self._is_verbose and not self.has_message(_SECONDS_BETWEEN_LOG_READS):
                self._forward_log()
            message = _unpickled(self._connection.recv_bytes())
        except (EOFError, OSError):
            message = _cause_of_death(self._process.wait())
        if self._is_verbose:
            self._forward_log()
        if not isinstance(message, str):
            return message
        self._log.seek(0)
        return ChildFailed(message, self._log.read().decode(errors="replace"))

    def interrupt(self) -> None:
        """Asks the process to unwind and exit, which it can't while in native code."""
        self._process.terminate()

    def wait(self, seconds: float) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)

    def close(self) -> None:
        with self._opened:
            self._process.kill()
            self._process.wait()

    def _forward_log(self) -> None:
        """Passes the lines that the process has finished since the last call to the logger."""
        descriptor = self._log.fileno()
        unread = os.pread(
            descriptor, os.fstat(descriptor).st_size - self._forwarded, self._forwarded
        )
        finished = unread[: unread.rfind(b"\n") + 1]
        self._forwarded += len(finished)
        for line in finished.decode(errors="replace").splitlines():
            LOGGER.debug("%s", line)


class JobFailed(Exception):
    """Raised by a job whose log explains its failure. The parent gets a ChildFailed."""


class ChildFailed(TrtFuseError):
    """The job raised an error that isn't a TrtFuseError, or its process died.

    `reasons` come from its log: what the plugins said, and then TensorRT's errors.
    """

    def __init__(self, cause: str, log: str) -> None:
        lines = [line.strip() for line in log.splitlines() if line.strip()]

        def after(prefix: str) -> list[str]:
            return [line.removeprefix(prefix) for line in lines if line.startswith(prefix)]

        plugins = [f"Plugin {reason}" for reason in dict.fromkeys(after(_PLUGIN_PREFIX))]
        errors = plain_messages(after(_ERROR_PREFIX))
        self.cause = cause
        self.reasons = [*plugins[:_LOG_LINES], *errors[:_LOG_LINES]] or plain_messages(
            line for line in lines if not line.startswith(("[W] ", "[I] ", "[V] "))
        )[-_LOG_LINES:]
        super().__init__("\n  ".join([cause, *self.reasons]))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), ""), vars(self)  # a child may have children of its own


def _unpickled(pickled: bytes) -> Phase | Returned | TrtFuseError | str:
    try:
        message: Phase | Returned | TrtFuseError | str = pickle.loads(pickled)
    except Exception as error:  # one job's fault must not end a pool
        return f"its answer can't be read ({type(error).__name__}: {error})"
    return message


def _cause_of_death(status: int) -> str:
    if status >= 0:
        return f"its process ended with status {status}"
    hint = ", perhaps for lack of memory" if -status == signal.SIGKILL else ""
    return f"its process died ({signal.strsignal(-status)}){hint}"


def serve(descriptor: int, is_verbose: int) -> None:
    """The child's main loop: runs each job that it receives, and sends back the result."""
    if is_verbose:  # its own children's logs go into its log
        LOGGER.setLevel(logging.DEBUG)
        LOGGER.addHandler(logging.StreamHandler())
    connection = Connection(descriptor)
    jobs: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    working_thread = threading.get_ident()
    lock = threading.Lock()  # TensorRT reports progress from several threads

    def send(message: Phase | Returned | TrtFuseError | str) -> None:
        with lock:
            connection.send(message)

    def listen() -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                jobs.put(connection.recv_bytes())
        signal.pthread_kill(working_thread, signal.SIGTERM)  # the parent is gone
        time.sleep(SECONDS_TO_UNWIND)
        os._exit(1)

    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    threading.Thread(target=listen, daemon=True).start()
    while True:
        try:
            send(Returned(pickle.loads(jobs.get())(lambda *phase: send(Phase(*phase)))))
        except TrtFuseError as error:
            send(error)
        except JobFailed as error:
            send(str(error))
        except Exception as error:
            send(f"{type(error).__name__}: {error}")
