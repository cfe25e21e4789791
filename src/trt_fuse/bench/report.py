"""The kernel benchmark's results as tables, as JSON and as a chart."""

import json
import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from trt_fuse.bench.case import BF16, FP16, Baseline, Case
from trt_fuse.bench.kernels import Measurement
from trt_fuse.bench.markdown import markdown_table
from trt_fuse.bench.targets import shortfalls

FORMAT_VERSION = 1
_PEER_STYLES = {"eager": ("o", "C0"), "torch.compile": ("D", "C1"), "liger": ("^", "C2")}


def table(measurements: Sequence[Measurement]) -> str:
    """Formats a Markdown table for each baseline, with times in microseconds."""
    tables = []
    for group in _by_baseline(measurements).values():
        peers = _peer_names(group)
        rows = [_cells(measurement, peers) for measurement in group]
        titles = [*max(rows, key=len)]  # only some cases have a workspace
        cells = [[row.get(title, "") for title in titles] for row in rows]
        tables.append(markdown_table([titles, *cells]))
    return "\n\n".join(tables)


def summary(measurements: Sequence[Measurement]) -> str:
    lines = ["Geometric means:"]
    baselines = _by_baseline(measurements)
    for baseline, members in baselines.items():
        groups = defaultdict(list)
        for measurement in members:
            groups[measurement.case.fusion].append(measurement)
        if baseline == Baseline.FLOOR:
            groups["all" if len(baselines) == 1 else "all held to the floor"] = members
        lines += [f"  {name}: {_means(group, baseline)}" for name, group in groups.items()]
    if speeds := _bf16_speeds(measurements):
        lines.append(f"  BF16: {statistics.geometric_mean(speeds):.0%} of FP16's speed")
    missing = Counter(m.case.fusion for m in measurements if shortfalls(m))
    if missing:
        counts = ", ".join(f"{name} {count}" for name, count in missing.items())
        lines.append(f"Cases that miss a target: {counts}")
    return "\n".join(lines)


def identity_of(case: Case) -> dict[str, Any]:
    """Returns the fields that name a case in the JSON."""
    return {
        "op": case.fusion,
        "shape": list(case.shape),
        "dtype": np.dtype(case.dtype).name,
        "format": f"k{case.format.name}",
        "mode": case.mode,
    }


def as_json(measurements: Sequence[Measurement], device: str, commit: str | None) -> str:
    cases = [
        {
            **identity_of(m.case),
            "bytes": m.bytes,
            "us": m.us,
            "floor_us": m.floor_us,
            "peers": m.peers,
            "held_to": m.case.baseline,
            "workspace_share": m.workspace_share,
        }
        for m in measurements
    ]
    run = {"format_version": FORMAT_VERSION, "device": device, "commit": commit, "cases": cases}
    return json.dumps(run, indent=1) + "\n"


def draw_chart(measurements: Sequence[Measurement], device: str, path: Path) -> None:
    from matplotlib.figure import Figure

    groups = _by_baseline(measurements)
    height = 0.9 + 0.6 * len(groups) + 0.24 * len(measurements)
    figure = Figure(figsize=(10, height), layout="constrained")
    sizes = [len(group) for group in groups.values()]
    panels = figure.subplots(len(groups), squeeze=False, height_ratios=sizes)[:, 0]
    legend: dict[str, Any] = {}
    for axes, (baseline, group) in zip(panels, groups.items(), strict=True):
        _draw_panel(axes, group, baseline)
        handles, labels = axes.get_legend_handles_labels()
        legend.update(zip(labels, handles, strict=True))
    panels[0].set_title(device)
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(path, dpi=110)


def _draw_panel(axes: Any, group: Sequence[Measurement], baseline: Baseline) -> None:
    rows = range(len(group))
    full_speed = 100 * np.array([m.baseline_us or np.nan for m in group])
    axes.barh(rows, full_speed / [m.us for m in group], 0.7, color="#a6cee3", label="trt-fuse")
    for name, (marker, color) in _PEER_STYLES.items():
        if name in _peer_names(group):
            shares = full_speed / [m.peers.get(name, np.nan) for m in group]
            axes.scatter(shares, rows, s=22, marker=marker, color=color, label=name)
    axes.axvline(100, color="black", linewidth=0.8)
    axes.set_yticks(rows, [m.case.label for m in group], fontsize=8)
    owner = "the memory floor" if baseline == Baseline.FLOOR else baseline
    axes.set(ylim=(len(rows) - 0.5, -0.5), xlim=(0, None), xlabel=f"% of {owner}'s speed")


def _cells(m: Measurement, peers: Sequence[str]) -> dict[str, str]:
    """Returns a row's cells, by column heading."""
    plugin = {"Plugin": f"{m.us:.2f}"}
    others = {name: f"{m.peers[name]:.2f}" if name in m.peers else "" for name in peers}
    speed = {f"Of {m.case.baseline}": f"{m.relative_speed:.0%}" if m.relative_speed else ""}
    if m.case.baseline == Baseline.FLOOR:
        floor = {"Floor": f"{m.floor_us:.2f}"}
        cells = {"MB": f"{m.bytes / 1e6:.1f}"} | plugin | floor | speed | others
    else:
        cells = {"TFLOP/s": f"{m.case.flops / m.us / 1e6:.0f}"}
        cells |= plugin | others | speed
    if m.workspace_share is not None:
        cells["Workspace, of logits"] = f"{m.workspace_share:.2%}"
    return {"Case": m.case.label} | cells | {"Missed": ", ".join(shortfalls(m))}


def _means(group: Sequence[Measurement], baseline: Baseline) -> str:
    speeds = [m.relative_speed for m in group if m.relative_speed]
    if not speeds:
        return f"held to {baseline}, which wasn't timed"
    speed = statistics.geometric_mean(speeds)
    case = group[0].case
    if target := case.baseline_target if baseline == Baseline.COMPILE else case.mean_target:
        verdict = "meets" if speed >= target else "misses"
        return f"{speed:.2f} times {baseline}, which {verdict} the target of {target}"
    if baseline.is_library:
        return f"{speed:.0%} of {baseline}'s speed"
    text = f"{speed:.0%} of the floor's speed"
    if leads := [min(m.peers.values()) / m.us for m in group if m.peers]:
        text += f", {statistics.geometric_mean(leads):.2f} times the fastest peer"
    return text


def _bf16_speeds(measurements: Sequence[Measurement]) -> list[float]:
    """Returns the relative speed of each BF16 case that was also timed in FP16."""
    times = {m.case.label: m.us for m in measurements}
    in_bf16 = [m for m in measurements if m.case.is_ours and m.case.dtype == BF16]
    twins = [(replace(m.case, dtype=FP16).label, m) for m in in_bf16]
    return [times[label] / m.us for label, m in twins if label in times]


def _by_baseline(measurements: Sequence[Measurement]) -> dict[Baseline, list[Measurement]]:
    groups = {y: [m for m in measurements if m.case.baseline == y] for y in Baseline}
    return {baseline: group for baseline, group in groups.items() if group}


def _peer_names(measurements: Sequence[Measurement]) -> list[str]:
    return list(dict.fromkeys(name for m in measurements for name in m.peers))
