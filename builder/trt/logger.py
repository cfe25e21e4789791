"""The logger that a job gives TensorRT."""

import functools
import logging
import sys
from typing import Any

from trt_fuse.builder.common.tensorrt_log import LOGGER

_PREFIXES = {"INTERNAL_ERROR": "E", "ERROR": "E", "WARNING": "W", "INFO": "I", "VERBOSE": "V"}


@functools.cache
def logger_of(trt: Any) -> Any:
    """Returns the process's ILogger. It prints to the job's log, and keeps what it printed."""
    is_verbose = LOGGER.isEnabledFor(logging.DEBUG)
    least = int(trt.ILogger.VERBOSE if is_verbose else trt.ILogger.WARNING)

    class Logger(trt.ILogger):  # type: ignore[misc]
        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self.warnings: list[str] = []
            self.errors: list[str] = []

        def log(self, severity: Any, message: str) -> None:
            if int(severity) > least:
                return
            if severity == trt.ILogger.WARNING:
                self.warnings.append(message)
            prefix = _PREFIXES[severity.name]
            if prefix == "E":
                self.errors.append(message)
            # One write, since TensorRT logs from several threads.
            sys.stderr.write("".join(f"[{prefix}] {line}\n" for line in message.splitlines()))

    return Logger()
