"""What runs on a node of a Ray cluster. It imports no Ray: `cluster` makes the actors."""

import functools
import hashlib
import importlib.metadata
import importlib.util
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trt_fuse.builder.common.child import SECONDS_TO_UNWIND, Child, Phase, Returned
from trt_fuse.builder.parallel.gpus import VISIBLE_DEVICES, visible_gpu_models
from trt_fuse.builder.parallel.portable import PortableJob, under
from trt_fuse.errors import TrtFuseError
from trt_fuse.plugins.gpu import require_driver

_SECONDS_BETWEEN_NEWS = 0.5


def installation() -> str:
    """Jobs are pickled, so both ends need the same code, and a version number doesn't prove it."""
    digest = hashlib.sha256()
    for package in ("builder", "graph_passes", "plugins"):
        spec = importlib.util.find_spec(f"trt_fuse.{package}")
        folder = Path(str(spec and spec.origin)).parent
        for file in sorted(folder.rglob("*.py")):  # a wheel lacks some of a checkout's other files
            digest.update(file.read_bytes())
    return f"trt-fuse {importlib.metadata.version('trt-fuse')} (code {digest.hexdigest()[:12]})"


def backend_obstacles() -> Mapping[str, str | None]:
    """By backend, why it is missing here, if it is."""
    from trt_fuse.builder.common.backends import BACKENDS

    return {
        name: None if b.is_installed() else f"{b.title} is not installed ({b.install_command})"
        for name, b in BACKENDS.items()
    }


def gpu_models() -> list[str]:
    """The names of the GPUs that this process can use. It creates no context on them."""
    try:
        require_driver()
        return visible_gpu_models()
    except Exception:  # no driver, an old one, or no device
        return []


class Workspace:
    """Holds copies of one job's files, each under the path that it has on the client."""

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

    def start(self, job: PortableJob[Any], has_gpu: bool) -> None:
        under(self._root, job.folder).mkdir(parents=True, exist_ok=True)
        # Ray may leave GPUs in view that it has given to others, who are timing on them.
        hidden = {} if has_gpu else {VISIBLE_DEVICES: ""}
        self._child = Child({"TMPDIR": self._scratch.name, **hidden})
        self._child.start(functools.partial(job, root=self._root))

    def news(self) -> Phase | Returned | TrtFuseError | None:
        """The job's end, or else the last phase that it reports in the next moment."""
        assert self._child is not None
        news, deadline = None, time.monotonic() + _SECONDS_BETWEEN_NEWS
        while (left := deadline - time.monotonic()) > 0 and self._child.has_news(left):
            news = self._child.receive()
            if isinstance(news, TrtFuseError):
                news.args = tuple(map(self._with_client_paths, news.args))
            if not isinstance(news, Phase):
                break
        return news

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

    def _with_client_paths(self, message: object) -> object:
        return message.replace(str(self._root), "") if isinstance(message, str) else message
