"""Runs the kernel benchmark."""

import importlib.util
import subprocess
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from trt_fuse.bench.cases import Case
from trt_fuse.bench.floor import time_floor
from trt_fuse.bench.workload import Workload


@dataclass(frozen=True)
class Measurement:
    case: Case
    bytes: int
    us: float
    floor_us: float
    peers: dict[str, float]


def measure(
    cases: Sequence[Case], with_peers: bool, on_start: Callable[[Case], None]
) -> list[Measurement]:
    time_peers = _peer_timer() if with_peers and any(case.is_ours for case in cases) else None
    measurements = []
    for case in cases:
        on_start(case)
        workload = Workload(case)
        workload.check()
        moved = workload.read_bytes + workload.written_bytes
        us, floor_us = workload.time(), time_floor(workload)
        peers = time_peers(workload) if time_peers and case.is_ours else {}
        measurements.append(Measurement(case, moved, us, floor_us, peers))
        del workload  # before the next one takes its memory
    return measurements


def source_commit() -> str | None:
    """The commit of the checkout that this runs from, if it does."""
    command = ["git", "describe", "--always", "--dirty", "--exclude=*"]
    checkout = Path(__file__).resolve().parents[3]
    if not (checkout / "plugins/launch_rules").exists():
        return None
    try:
        return subprocess.check_output(
            command, cwd=checkout, text=True, stderr=subprocess.DEVNULL
        ).strip()
    except (OSError, subprocess.CalledProcessError):
        return None


def _peer_timer() -> Callable[[Workload], dict[str, float]] | None:
    if not importlib.util.find_spec("torch"):
        return None
    import torch

    from trt_fuse.bench.peers import time_peers

    return time_peers if torch.cuda.is_available() else None
