"""The errors that trt-fuse raises on purpose. Each message names a cause and a remedy."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager


class TrtFuseError(Exception):
    """A build or a check failed. The command line exits 1."""


class InputError(TrtFuseError):
    """The model, the options or the installation can't be used. The command line exits 2."""


@contextmanager
def on_os_error(failure: str, remedy: str, kind: type[TrtFuseError] = InputError) -> Iterator[None]:
    """Turns an OSError into a `kind` that reads "FAILURE: the system's reason. REMEDY"."""
    try:
        yield
    except OSError as error:
        raise kind(f"{failure}: {error.strerror}. {remedy}") from error


def on_write_error(what: object) -> AbstractContextManager[None]:
    """For writes to a place that is known to be writable, where a failure means a full disk."""
    return on_os_error(f"Cannot write {what}", "Free some space or write elsewhere.", TrtFuseError)
