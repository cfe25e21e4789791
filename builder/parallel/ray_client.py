"""Runs jobs on a Ray cluster that shares no disk with this machine.

Only child processes import Ray. It takes over signals and logging, and ends its process when it
loses the cluster, none of which should happen to the caller.
"""

import contextlib
import functools
import importlib.util
import logging
import re
import socket
import tempfile
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from trt_fuse.builder.common.child import (
    SECONDS_TO_UNWIND,
    ChildFailed,
    Phase,
    Progress,
    run_in_child,
)
from trt_fuse.builder.parallel import ray_node
from trt_fuse.builder.parallel.jobs import Job
from trt_fuse.builder.parallel.placement import Node, Placement, require_same_code
from trt_fuse.errors import InputError, TrtFuseError, on_os_error
from trt_fuse.install import install_command

T = TypeVar("T")

CHUNK_BYTES = 32 << 20  # a file may be larger than memory, or than any one message of Ray's
TIMEOUT_SECONDS = 60.0

_ADDRESS = re.compile(r"auto|(?P<client>ray://)?(?P<host>[\w.-]+|\[[\w:]+\]):(?P<port>\d{1,5})")
_POLL_SECONDS = 5.0
_NODES_LOST = "The Ray cluster has lost the nodes that can build this. Restart them."
# Ray otherwise hides the GPUs from a task that reserves none.
_SHOW_ALL_GPUS = {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}


def survey(address: str, progress: Progress) -> list[Node]:
    """Connects to the cluster, and describes the nodes that could run a job."""
    parts = _ADDRESS.fullmatch(address)
    if parts is None or int(parts["port"] or 0) >= 1 << 16:
        raise InputError(f"--ray is {address!r}. Pass HOST:PORT, ray://HOST:PORT or auto.")
    if not all(map(importlib.util.find_spec, ["ray", *["grpc"] * bool(parts["client"])])):
        raise InputError(f"--ray needs Ray and its client: {install_command('ray')}")
    progress(f"Connecting to Ray at {address}", None)
    if parts["host"]:  # Ray would try for minutes
        try:
            host = parts["host"].strip("[]")
            socket.create_connection((host, int(parts["port"])), TIMEOUT_SECONDS / 6).close()
        except (OSError, UnicodeError) as error:
            raise _unreachable(address, getattr(error, "strerror", None) or error) from error
    try:
        return run_in_child(functools.partial(_describe_nodes, address, TIMEOUT_SECONDS))
    except ChildFailed as error:
        raise _unreachable(address, error) from error


def _describe_nodes(address: str, timeout: float, progress: Progress) -> list[Node]:
    # Nested, so that it is pickled by value and runs on a node that has no trt-fuse.
    def describe(has_gpus: bool) -> tuple[str | None, Mapping[str, str | None], list[str]]:
        try:
            from trt_fuse.builder.parallel.ray_node import (
                backend_obstacles,
                gpu_models,
                installation,
            )
        except ImportError:
            return None, {}, []
        return installation(), backend_obstacles(), gpu_models() if has_gpus else []

    def ask(node: Mapping[str, Any]) -> Any:
        has_gpus = node["Resources"].get("GPU", 0) >= 1
        return task.options(
            scheduling_strategy=OnNode(node["NodeID"], soft=False),
            runtime_env={"env_vars": _SHOW_ALL_GPUS} if has_gpus else None,
        ).remote(has_gpus)

    ray = _connect(address, timeout)
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy as OnNode

    nodes = [n for n in ray.nodes() if n["Alive"] and n["Resources"].get("CPU", 0) >= 1]
    task = ray.remote(num_cpus=0)(describe)
    answers = ray.get(list(map(ask, nodes)), timeout=timeout)
    return [
        Node(n["NodeID"], n["NodeManagerAddress"], n["Resources"], *answer)
        for n, answer in zip(nodes, answers, strict=True)
    ]


@dataclass(frozen=True)
class OnCluster(Generic[T]):
    """A job for the local pool: sends `job` and its files to a node, and fetches what it wrote."""

    job: Job[T]
    address: str
    placement: Placement
    chunk_bytes: int

    def __call__(self, progress: Progress) -> T:
        progress("Waiting for a node", None)
        ray = _connect(self.address, TIMEOUT_SECONDS)
        with self._workspace(ray) as workspace:
            self._send(ray, workspace, progress)
            ray.get(workspace.start.remote(self.job, self.placement.gpus > 0))
            while (message := ray.get(workspace.poll.remote())) is None or isinstance(
                message, Phase
            ):
                if message is not None:
                    progress(*message)
            if isinstance(message, TrtFuseError):
                raise message
            self._fetch(ray, workspace, progress)
        result: T = message.value
        return result

    @contextlib.contextmanager
    def _workspace(self, ray: Any) -> Iterator[Any]:
        placement = self.placement
        chosen = {"ray.io/node-id": f"in({','.join(placement.node_ids)})"}
        actor = ray.remote(ray_node.Workspace).options(
            num_cpus=1, num_gpus=placement.gpus, label_selector=chosen if placement.node_ids else {}
        )
        workspace = actor.remote()
        try:
            answer = workspace.installation.remote()
            while not ray.wait([answer], timeout=_POLL_SECONDS)[0]:
                alive = ((n["NodeID"], n["Resources"]) for n in ray.nodes() if n["Alive"])
                if not any(placement.fits(*n) for n in alive):  # else it is only busy
                    raise TrtFuseError(_NODES_LOST)
            # A node may have joined since the survey.
            require_same_code(ray.get(answer), ray_node.installation(), "A Ray node")
            if placement.gpus:
                placement.require_gpu(ray.get(workspace.gpu_models.remote()))
            yield workspace
        except ray.exceptions.ActorUnschedulableError:
            raise TrtFuseError(_NODES_LOST) from None
        except ray.exceptions.RayError as error:
            cause = getattr(error, "cause", None) or error
            raise TrtFuseError(
                f"The Ray node failed: {_one_line(cause)}. Check its memory and its disk."
            ) from None
        finally:
            ray.wait([workspace.close.remote()], timeout=SECONDS_TO_UNWIND)
            ray.kill(workspace)

    def _send(self, ray: Any, workspace: Any, progress: Progress) -> None:
        files = [path for path in dict.fromkeys(self.job.reads) if path.is_file()]
        sent, total = 0, sum(path.stat().st_size for path in files)
        for path in files:
            for chunk in _chunks(path, self.chunk_bytes):
                progress("Sending files", sent / max(total, 1))
                ray.get(workspace.append.remote(path, chunk))
                sent += len(chunk)

    def _fetch(self, ray: Any, workspace: Any, progress: Progress) -> None:
        for name, size in ray.get(workspace.sizes.remote(self.job.folder)).items():
            path = self.job.folder / Path(name).name
            try:
                with path.open("wb") as file:
                    for offset in range(0, size, self.chunk_bytes):
                        progress("Fetching the results", offset / size)
                        file.write(ray.get(workspace.read.remote(path, offset, self.chunk_bytes)))
            except ray.exceptions.RayError:  # which is an OSError too, if the node's was
                raise
            except OSError as error:
                raise TrtFuseError(
                    f"Cannot write {path}: {error.strerror}. Free some space or write elsewhere."
                ) from error


def _chunks(path: Path, size: int) -> Iterator[bytes]:
    """Yields a file's content in chunks. An empty file gives one empty chunk."""
    with on_os_error(f"Cannot read {path}", "Check the path."), path.open("rb") as file:
        yield file.read(size)
        while chunk := file.read(size):
            yield chunk


def _connect(address: str, timeout: float) -> Any:
    """Connects once per process, and returns the `ray` module."""
    import ray

    failures: list[object] = []

    def connect() -> None:
        try:
            ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
        except Exception as error:  # another version of Ray or Python, a missing token, and more
            failures.append(error)

    if not ray.is_initialized():
        # On a thread, since it has no timeout. Ray puts our folder on the nodes' import path.
        with tempfile.TemporaryDirectory() as empty, contextlib.chdir(empty):
            thread = threading.Thread(target=connect, daemon=True)
            thread.start()
            thread.join(timeout)
        if thread.is_alive() or failures:
            raise _unreachable(address, failures[0] if failures else f"no answer in {timeout:g} s")
    return ray


def _unreachable(address: str, cause: object) -> InputError:
    return InputError(
        f"Cannot use the Ray cluster at {address}: {_one_line(cause)}. Check the address, and that "
        "Ray and Python have the same versions there. HOST:PORT works only on one of its nodes; "
        "from elsewhere, pass ray://HOST:10001."
    )


def _one_line(cause: object) -> str:
    return " ".join(str(cause).split()).rstrip(".")
