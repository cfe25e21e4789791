"""The code that runs on a Ray node. It doesn't import Ray: `ray_client` makes the actors."""

import functools
import importlib.metadata
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trt_fuse.builder.cache.machine import code_on_disk
from trt_fuse.builder.common.backends import BACKENDS
from trt_fuse.builder.common.child import SECONDS_TO_UNWIND, Child, Phase, Returned
from trt_fuse.builder.parallel.gpus import VISIBLE_DEVICES, visible_gpu_models
from trt_fuse.builder.parallel.jobs import Job
from trt_fuse.builder.parallel.paths import under
from trt_fuse.errors import TrtFuseError
from trt_fuse.plugins.gpu import require_driver

_POLL_SECONDS = 0.5


def installation() -> str:
    """Returns the version and a hash of the code. Jobs are pickled, so both ends must match."""
    digest = code_on_disk([".py"])  # a wheel lacks some of a checkout's other files
    return f"trt-fuse {importlib.metadata.version('trt-fuse')} (code {digest[:12]})"


def backend_obstacles() -> Mapping[str, str | None]:
    """Returns, for each backend, why it is unavailable here, or None."""
    return {
        name: None if b.is_installed() else f"{b.title} is not installed ({b.install_command})"
        for name, b in BACKENDS.items()
    }


def gpu_models() -> list[str]:
    """Returns the names of the GPUs that this process can use, without creating a context."""
    try:
        require_driver()
        return visible_gpu_models()
    except Exception:  # no driver, an old one, or no device
        return []


class Workspace:
    """A Ray actor that runs one job on copies of its files, in the client's folder layout."""

    def __init__(self) -> None:
        self._scratch = tempfile.TemporaryDirectory(prefix="trt-fuse-", ignore_cleanup_errors=True)
        self._root = Path(self._scratch.name, "client")
        self._child: Child | None = None

    def installation(self) -> str:
        return installation()

    def gpu_models(self) -> list[str]:
        return gpu_models()

    def append(self, path: Path, chunk: bytes) -> None:
        copy = under(self._root, path)
        copy.parent.mkdir(parents=True, exist_ok=True)
        with copy.open("ab") as file:
            file.write(chunk)

    def start(self, job: Job[Any], has_gpu: bool) -> None:
        under(self._root, job.folder).mkdir(parents=True, exist_ok=True)
        # Ray may leave other builds' GPUs visible, and using one would distort their timings.
        hidden = {} if has_gpu else {VISIBLE_DEVICES: ""}
        self._child = Child({"TMPDIR": self._scratch.name, **hidden})
        self._child.start(functools.partial(job, root=self._root))

    def poll(self) -> Phase | Returned | TrtFuseError | None:
        """Waits briefly, and returns the job's result or error, or else its latest phase."""
        assert self._child is not None
        message, deadline = None, time.monotonic() + _POLL_SECONDS
        while (left := deadline - time.monotonic()) > 0 and self._child.has_message(left):
            message = self._child.receive()
            if isinstance(message, TrtFuseError):
                message.args = tuple(map(self._with_client_paths, message.args))
            if not isinstance(message, Phase):
                break
        return message

    def sizes(self, folder: Path) -> dict[str, int]:
        return {file.name: file.stat().st_size for file in under(self._root, folder).iterdir()}

    def read(self, path: Path, offset: int, length: int) -> bytes:
        with under(self._root, path).open("rb") as file:
            file.seek(offset)
            return file.read(length)

    def close(self) -> None:
        if self._child is not None:
            self._child.interrupt()
            self._child.wait(SECONDS_TO_UNWIND / 3)  # the client's own time is running out
            self._child.close()
        self._scratch.cleanup()

    def _with_client_paths(self, text: object) -> object:
        return text.replace(str(self._root), "") if isinstance(text, str) else text
