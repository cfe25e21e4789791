"""Times PyTorch and Liger on the very buffers that the plugin reads."""

import importlib.util
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from cuda.core import Device

from trt_fuse.bench.case import Case, Peer
from trt_fuse.bench.timing import Replay, graph_of, medians_in_turns
from trt_fuse.bench.workload import Workload
from trt_fuse.errors import TrtFuseError
from trt_fuse.plugins.harness.device_memory import DeviceMemory
from trt_fuse.plugins.host import Format, TensorSpec


def peers_of(case: Case) -> dict[str, Peer]:
    eager = case.eager()
    if case.baseline.is_library:  # which is all that eager and torch.compile would call
        return {case.baseline: Peer(eager)}
    torch.compiler.reset()  # or it would stop compiling after a few shapes
    peers = {"eager": Peer(eager), "torch.compile": Peer(torch.compile(eager, dynamic=False))}
    liger = case.liger() if importlib.util.find_spec("liger_kernel") else None
    return peers | ({"liger": liger} if liger else {})


def time_peers(workload: Workload) -> dict[str, float]:
    """Times the peers one after the other."""
    times = {}
    for name, peer in peers_of(workload.case).items():
        stream = Device().create_stream()
        with torch.cuda.stream(torch.cuda.ExternalStream(int(stream.handle))), torch.no_grad():
            calls = len(workload.rotation)
            (times[name],) = medians_in_turns([_replay(name, peer, workload)], calls, stream)
    torch.cuda.empty_cache()
    return times


def time_in_turns(workload: Workload) -> tuple[float, dict[str, float]]:
    """Times the plugin and its peers in turns. Returns the plugin's time, and each peer's."""
    peers, plugin = peers_of(workload.case), graph_of(workload.launches)
    with torch.cuda.stream(torch.cuda.ExternalStream(int(plugin.stream.handle))), torch.no_grad():
        replays = [plugin.launch, *(_replay(name, peer, workload) for name, peer in peers.items())]
        ours, *theirs = medians_in_turns(replays, len(workload.rotation), plugin.stream)
    del replays
    torch.cuda.empty_cache()
    return ours, dict(zip(peers, theirs, strict=True))


def _replay(name: str, peer: Peer, workload: Workload) -> Replay:
    """Checks the peer, and returns what runs its calls on PyTorch's current stream."""
    sets = [list(map(_tensor, buffers.inputs, workload.specs)) for buffers in workload.sets]

    def call_all() -> dict[int, list[Any]]:
        # Outputs are held, or the allocator would hand back memory that is still in the cache.
        return {index: peer.function(*sets[index]) for index in workload.rotation}

    _check(name, peer.function(*sets[0]), workload)
    if not peer.capturable:
        return call_all
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        call_all()
    replay: Replay = graph.replay
    return replay


def _check(name: str, outputs: list[Any], workload: Workload) -> None:
    """Raises if a peer computes something else. The tolerance is loose on purpose."""
    for output, expected in zip(outputs, workload.expected, strict=True):
        tail = output[tuple(slice(-extent, None) for extent in expected.shape[: output.ndim])]
        actual = tail.float().cpu().numpy()
        if not np.linalg.norm(actual - expected) <= 0.05 * np.linalg.norm(expected):
            raise TrtFuseError(f"{name} gives another result for {workload.case.label}.")


def _tensor(memory: DeviceMemory, spec: TensorSpec) -> Any:
    interface = {"shape": (spec.nbytes,), "typestr": "|u1", "data": (memory.address, False)}
    raw = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface | {"version": 2}))
    return tensor_in(raw, spec)


def tensor_in(raw: torch.Tensor, spec: TensorSpec) -> torch.Tensor:
    """Views bytes as the tensor that `spec` describes."""
    tensor = raw.view(getattr(torch, spec.dtype.name)).view(spec.stored_shape)
    if spec.format == Format.LINEAR:
        return tensor
    return tensor[..., : spec.shape[-3]].movedim(-1, -3)
