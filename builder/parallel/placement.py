"""Chooses the backend and the GPU model for builds on a Ray cluster."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from trt_fuse.builder.common.backends import Backend
from trt_fuse.errors import InputError, TrtFuseError

_ONE_MODEL = "Start Ray on that node with CUDA_VISIBLE_DEVICES naming GPUs of one model"


@dataclass(frozen=True)
class Node:
    id: str
    address: str
    resources: Mapping[str, float]
    installation: str | None  # None if trt-fuse is missing, or too old to say
    obstacles: Mapping[str, str | None]  # by backend, why it is unavailable
    # As CUDA names them. Ray's accelerator_type won't do: it gives several models one name.
    gpu_models: Sequence[str] = ()

    @property
    def gpus(self) -> int:
        return int(self.resources.get("GPU", 0))

    @property
    def gpu_model(self) -> str | None:
        """The model of the node's GPUs, or None if they differ: Ray may assign any of them."""
        models = set(self.gpu_models[: self.gpus])
        return models.pop() if len(models) == 1 else None


@dataclass(frozen=True)
class Placement:
    """The resources that each build reserves besides a core, and how many builds fit at once."""

    backend: Backend
    capacity: int
    gpus: int = 0
    gpu_model: str | None = None
    node_ids: tuple[str, ...] = ()  # the nodes that have that model; empty if any node will do

    def fits(self, node_id: str, resources: Mapping[str, float]) -> bool:
        is_chosen = not self.node_ids or node_id in self.node_ids
        return is_chosen and resources.get("CPU", 0) >= 1 and resources.get("GPU", 0) >= self.gpus

    def require_gpu(self, given: Sequence[str]) -> None:
        """Raises unless the GPUs that Ray has given a build are of the chosen model."""
        if self.gpu_model is not None and set(given) != {self.gpu_model}:
            raise TrtFuseError(
                f"The engines are for {self.gpu_model}, but Ray gave this build "
                f"{', '.join(given) or 'no usable GPU'}. {_ONE_MODEL}."
            )


def place(nodes: Sequence[Node], backends: Sequence[Backend], installation: str) -> Placement:
    """Chooses the first of `backends` that is installed on every node that could run it."""
    if not nodes:
        raise InputError("The Ray cluster has no node with a CPU to give. Start a worker node.")
    obstacles = []
    for backend in backends:
        placement, used = _eligible_nodes(nodes, backend)
        for node in used:
            require_same_code(node.installation, installation, f"Ray node {node.address}")
        lacking = [f"on {n.address}, {why}" for n in used if (why := n.obstacles[backend.name])]
        if used and not lacking:
            return placement
        obstacles += lacking[:1] or [_why_no_gpu(nodes, backend, installation)]
    raise InputError(
        f"Cannot build an engine on the Ray cluster: {'; '.join(obstacles)}. "
        "Add that to the cluster, or pass another --backend."
    )


def require_same_code(theirs: str | None, ours: str, where: str) -> None:
    if theirs != ours:
        raise InputError(
            f"{where} has {theirs or 'no trt-fuse that builds on Ray'}, and this machine has "
            f"{ours}. Install the same on both."
        )


def _eligible_nodes(nodes: Sequence[Node], backend: Backend) -> tuple[Placement, Sequence[Node]]:
    if backend.builds_without_gpu:
        return Placement(backend, sum(int(node.resources["CPU"]) for node in nodes)), nodes
    gpus: Counter[str] = Counter()
    for node in nodes:
        if node.gpu_model is not None:
            gpus[node.gpu_model] += node.gpus
    if not gpus:
        return Placement(backend, 0), []
    # An engine suits one model of GPU, so a set of engines must not come from several.
    model = max(sorted(gpus), key=gpus.__getitem__)
    used = [node for node in nodes if node.gpu_model == model]
    return Placement(backend, gpus[model], 1, model, tuple(node.id for node in used)), used


def _why_no_gpu(nodes: Sequence[Node], backend: Backend, installation: str) -> str:
    """Explains why no GPU is usable. Raises for a misconfigured node, or `auto` would hide it."""
    node = next((node for node in nodes if node.gpus), None)
    if node is None:
        return f"{backend.title} builds only on a GPU, and no node has one"
    require_same_code(node.installation, installation, f"Ray node {node.address}")
    if obstacle := node.obstacles[backend.name]:
        return f"on {node.address}, {obstacle}"
    if not node.gpu_models:
        return f"on {node.address}, no GPU with a CUDA 13 driver was found"
    raise InputError(
        f"Ray node {node.address} has several models of GPU "
        f"({', '.join(dict.fromkeys(node.gpu_models))}), and an engine suits only one. "
        f"{_ONE_MODEL}."
    )
