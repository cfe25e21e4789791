"""Decides, from what a Ray cluster's nodes have, which backend builds and on what."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from trt_fuse.builder.backends import Backend
from trt_fuse.errors import InputError

_GPU_MODEL = "accelerator_type:"  # Ray gives a node a resource of this prefix and the model's name


@dataclass(frozen=True)
class Node:
    address: str
    resources: Mapping[str, float]
    installation: str | None  # None if trt-fuse is missing, or too old to say
    obstacles: Mapping[str, str | None]  # by backend

    @property
    def gpus(self) -> int:
        return int(self.resources.get("GPU", 0))

    @property
    def gpu_model(self) -> str | None:
        names = (name for name in self.resources if name.startswith(_GPU_MODEL))
        return next((name.removeprefix(_GPU_MODEL) for name in names), None)


@dataclass(frozen=True)
class Placement:
    """What each build asks Ray for, besides a core, and how many fit at once."""

    backend: Backend
    capacity: int
    gpus: int = 0
    gpu_model: str | None = None

    def fits(self, resources: Mapping[str, float]) -> bool:
        has_model = self.gpu_model is None or f"{_GPU_MODEL}{self.gpu_model}" in resources
        return resources.get("CPU", 0) >= 1 and resources.get("GPU", 0) >= self.gpus and has_model


def place(nodes: Sequence[Node], backends: Sequence[Backend], installation: str) -> Placement:
    """Takes the first of `backends` that every node which could be given a build has."""
    if not nodes:
        raise InputError("The Ray cluster has no node with a CPU to give. Start a worker node.")
    obstacles = []
    for backend in backends:
        placement, used = _candidates(nodes, backend)
        for node in used:
            require_same(node.installation, installation, f"Ray node {node.address}")
        lacking = [f"on {n.address}, {why}" for n in used if (why := n.obstacles[backend.name])]
        if used and not lacking:
            return placement
        obstacles += lacking[:1] or [f"{backend.title} builds only on a GPU, and no node has one"]
    raise InputError(
        f"Cannot build an engine on the Ray cluster: {'; '.join(obstacles)}. "
        "Add that to the cluster, or pass another --backend."
    )


def require_same(theirs: str | None, ours: str, where: str) -> None:
    if theirs != ours:
        raise InputError(
            f"{where} has {theirs or 'no trt-fuse that builds on Ray'}, and this machine has "
            f"{ours}. Install the same on both."
        )


def _candidates(nodes: Sequence[Node], backend: Backend) -> tuple[Placement, Sequence[Node]]:
    if backend.builds_without_gpu:
        return Placement(backend, sum(int(node.resources["CPU"]) for node in nodes)), nodes
    gpus: Counter[str | None] = Counter()
    for node in nodes:
        gpus[node.gpu_model] += node.gpus
    # An engine suits one model of GPU, so a set of engines must not come from several.
    model = max(sorted(gpus, key=str), key=gpus.__getitem__)
    used = [node for node in nodes if node.gpus and node.gpu_model == model]
    return Placement(backend, gpus[model], 1, model), used
