"""Runs the kernel benchmark."""

import importlib.util
import subprocess
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from trt_fuse.bench.case import Baseline, Case
from trt_fuse.bench.floor import time_floor
from trt_fuse.bench.workload import Workload


@dataclass(frozen=True)
class Measurement:
    case: Case
    bytes: int
    us: float
    floor_us: float
    peers: dict[str, float]
    workspace_bytes: int = 0

    @property
    def baseline_us(self) -> float | None:
        """The baseline's time, or None if that is a peer that wasn't timed."""
        baseline = self.case.baseline
        return self.floor_us if baseline == Baseline.FLOOR else self.peers.get(baseline)

    @property
    def relative_speed(self) -> float | None:
        return self.baseline_us / self.us if self.baseline_us else None

    @property
    def workspace_share(self) -> float | None:
        return self.case.workspace_share(self.workspace_bytes)


def measure(
    cases: Sequence[Case],
    with_peers: bool,
    on_start: Callable[[Case], None],
    on_error: Callable[[Case, Exception], None] | None = None,
) -> list[Measurement]:
    """Times the cases. With `on_error`, one that fails is left out, and the rest still run."""
    with_peers = with_peers and any(case.is_ours for case in cases) and _torch_has_a_gpu()
    if with_peers:
        from trt_fuse.bench.precompile import precompile

        precompile(cases)
    measurements = []
    for case in cases:
        on_start(case)
        try:
            measurements.append(_measure(case, with_peers and case.is_ours))
        except Exception as error:  # a peer may raise anything
            if on_error is None:
                raise
            on_error(case, error)
    return measurements


def _measure(case: Case, with_peers: bool) -> Measurement:
    workload = Workload(case)
    workload.check()
    moved = workload.read_bytes + workload.written_bytes
    floor_us = time_floor(workload)
    us, peers = _time(workload, with_peers)
    return Measurement(case, moved, us, floor_us, peers, workload.layer.workspace_bytes)


def source_commit() -> str | None:
    """The commit of the checkout that this runs from, if it does."""
    command = ["git", "describe", "--always", "--dirty", "--exclude=*"]
    checkout = Path(__file__).resolve().parents[3]
    if not (checkout / "plugins/device").exists():
        return None
    try:
        return subprocess.check_output(
            command, cwd=checkout, text=True, stderr=subprocess.DEVNULL
        ).strip()
    except (OSError, subprocess.CalledProcessError):
        return None


def _time(workload: Workload, with_peers: bool) -> tuple[float, dict[str, float]]:
    """The plugin's microseconds, and each peer's."""
    if not with_peers:
        return workload.time(), {}
    from trt_fuse.bench import peers

    if workload.case.baseline == Baseline.FLOOR:
        return workload.time(), peers.time_peers(workload)
    return peers.time_in_turns(workload)


def _torch_has_a_gpu() -> bool:
    if not importlib.util.find_spec("torch"):
        return False
    import torch

    return bool(torch.cuda.is_available())
