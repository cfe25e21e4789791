"""Reads the JSON files of kernel benchmark runs, and merges them into one."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from trt_fuse.bench.case import Baseline, Case
from trt_fuse.bench.cases import CASES
from trt_fuse.bench.kernels import Measurement
from trt_fuse.bench.report import FORMAT_VERSION, identity_of
from trt_fuse.errors import InputError


@dataclass(frozen=True)
class Run:
    measurements: list[Measurement]
    device: str
    commit: str | None


def merge(paths: Sequence[Path], warn: Callable[[str], None]) -> Run:
    """Takes each case from the last file that has it, with torch.compile's best time in any."""
    runs = [load(path, warn) for path in paths]
    if len(devices := {run.device for run in runs}) > 1:
        raise InputError(f"The runs are from different GPUs: {' and '.join(sorted(devices))}.")
    latest: dict[str, Measurement] = {}
    for new in (measurement for run in runs for measurement in run.measurements):
        both = latest.get(new.case.label, new), new
        times = [m.peers[Baseline.COMPILE] for m in both if Baseline.COMPILE in m.peers]
        best = {Baseline.COMPILE.value: min(times)} if times else {}
        latest[new.case.label] = replace(new, peers=new.peers | best)
    if not latest:
        raise InputError("The runs hold none of this release's cases.")
    commits = {run.commit for run in runs}
    measurements = [latest[case.label] for case in CASES if case.label in latest]
    return Run(measurements, runs[0].device, commits.pop() if len(commits) == 1 else None)


def load(path: Path, warn: Callable[[str], None]) -> Run:
    """Reads one run. Cases that this release lacks, such as users' kernels, are left out."""
    try:
        run = json.loads(path.read_bytes())
        if run["format_version"] != FORMAT_VERSION:
            raise InputError(f"{path} has format {run['format_version']}, not {FORMAT_VERSION}.")
        measurements = []
        for row in run["cases"]:
            if case := next((c for c in CASES if identity_of(c).items() <= row.items()), None):
                measurements.append(_measurement(case, row))
            else:
                warn(f"{path}: {row['op']} {row['shape']} is no case of this release.")
        return Run(measurements, str(run["device"]), run["commit"])
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except (AttributeError, KeyError, TypeError, ValueError):
        raise InputError(f"{path} wasn't written by `trt-fuse bench kernels --json`.") from None


def _measurement(case: Case, row: dict[str, Any]) -> Measurement:
    us, floor_us = float(row["us"]), float(row["floor_us"])
    peers = {name: float(time) for name, time in row["peers"].items()}
    if not all(time > 0 for time in (us, floor_us, *peers.values())):
        raise ValueError("a time isn't positive")
    workspace_bytes = round((row.get("workspace_share") or 0) / (case.workspace_share(1) or 1))
    return Measurement(case, int(row["bytes"]), us, floor_us, peers, workspace_bytes)
