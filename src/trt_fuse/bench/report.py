"""The benchmark's results as a table, as JSON and as a chart."""

import json
import statistics
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from trt_fuse.bench.kernels import Measurement

_FORMAT_VERSION = 1
_LARGE_BYTES = 100e6


def floor_target(measurement: Measurement) -> float:
    """The least share of the floor's speed that the case should reach."""
    if not measurement.case.is_ours:
        return 0
    if measurement.case.fusion == "groupnorm":
        return 0.60  # a large group is read twice, and the floor reads it once
    return 0.90 if measurement.bytes >= _LARGE_BYTES else 0.75


def shortfalls(measurement: Measurement) -> list[str]:
    missed = [f"behind {name}" for name, us in measurement.peers.items() if us < measurement.us]
    if measurement.floor_us / measurement.us < floor_target(measurement):
        missed.insert(0, f"under {floor_target(measurement):.0%}")
    return missed


def table(measurements: Sequence[Measurement]) -> str:
    """In Markdown, with times in microseconds."""
    peers = _peer_names(measurements)
    rows = [["Case", "MB", "Plugin", "Floor", "Of floor", *peers, "Missed"]]
    for m in measurements:
        times = [f"{m.us:.2f}", f"{m.floor_us:.2f}", f"{m.floor_us / m.us:.0%}"]
        times += [f"{m.peers[name]:.2f}" if name in m.peers else "" for name in peers]
        rows.append([m.case.label, f"{m.bytes / 1e6:.1f}", *times, ", ".join(shortfalls(m))])
    first, *numbers, last = (max(map(len, column)) for column in zip(*rows, strict=True))
    rule = ["-" * first, *("-" * (width - 1) + ":" for width in numbers), "-" * last]
    lines = [
        [row[0].ljust(first), *map(str.rjust, row[1:-1], numbers), row[-1].ljust(last)]
        for row in [rows[0], rule, *rows[1:]]
    ]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def summary(measurements: Sequence[Measurement]) -> str:
    groups = defaultdict(list)
    for measurement in measurements:
        groups[measurement.case.fusion].append(measurement)
    lines = ["Geometric means:"]
    for name, group in [*groups.items(), ("all", list(measurements))]:
        share = statistics.geometric_mean(m.floor_us / m.us for m in group)
        lines.append(f"  {name}: {share:.0%} of the floor's speed")
        if leads := [min(m.peers.values()) / m.us for m in group if m.peers]:
            lines[-1] += f", {statistics.geometric_mean(leads):.2f} times the fastest peer"
    return "\n".join(lines)


def as_json(measurements: Sequence[Measurement], device: str, commit: str | None) -> str:
    cases = [
        {
            "op": m.case.fusion,
            "shape": m.case.shape,
            "dtype": np.dtype(m.case.dtype).name,
            "format": f"k{m.case.format.name}",
            "mode": m.case.mode,
            "bytes": m.bytes,
            "us": m.us,
            "floor_us": m.floor_us,
            "peers": m.peers,
        }
        for m in measurements
    ]
    run = {"format_version": _FORMAT_VERSION, "device": device, "commit": commit, "cases": cases}
    return json.dumps(run, indent=1) + "\n"


def draw_chart(measurements: Sequence[Measurement], device: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 1.5 + 0.24 * len(measurements)), layout="constrained")
    axes = figure.subplots()
    rows = range(len(measurements))
    shares = [100 * m.floor_us / m.us for m in measurements]
    axes.barh(rows, shares, height=0.7, color="#a6cee3", label="trt-fuse")
    for name, marker in zip(_peer_names(measurements), "oD^", strict=False):
        shares = [100 * m.floor_us / m.peers.get(name, np.nan) for m in measurements]
        axes.scatter(shares, rows, s=22, marker=marker, label=name)
    axes.axvline(100, color="black", linewidth=0.8)
    axes.set_yticks(rows, [m.case.label for m in measurements], fontsize=8)
    axes.set(ylim=(len(rows) - 0.5, -0.5), xlabel="% of the memory floor's speed", title=device)
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(path, dpi=110)


def _peer_names(measurements: Sequence[Measurement]) -> list[str]:
    return list(dict.fromkeys(name for m in measurements for name in m.peers))
