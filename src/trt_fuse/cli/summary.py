"""Prints results, as plain lines that survive a pipe."""

from __future__ import annotations

import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import trt_fuse
from trt_fuse.builder.common.candidates import Candidate, choose, latency_of, reference
from trt_fuse.graph_passes.report import Conversion, Repair, Report


def show_warnings(warnings: Iterable[str]) -> None:
    for warning in warnings:
        print(f"warning: {warning}", file=sys.stderr)


def show_repairs(repairs: Iterable[Repair]) -> None:
    nodes = defaultdict(list)
    for repair in repairs:
        nodes[repair.kind].append(repair.node)
    for kind, (first, *others) in nodes.items():
        print(f"Repaired: {1 + len(others)} {kind}, {'first ' * bool(others)}at {first}")


def show_conversion(conversion: Conversion) -> None:
    base = (conversion.base or conversion.precision).upper()
    if conversion.converted:
        line = f"{conversion.converted} nodes, with {conversion.kept} kept in FP32"
        if measured := conversion.out_of_range:
            more = f" and {len(measured) - 1} more" if measured[1:] else ""
            line += f"; measured out of range: {measured[0]}{more}"
        print(f"Converted to {base}: {line}")
    if layers := conversion.layers:
        kept = [layer for layer in layers if layer.scale is None]
        print(f"Quantized to FP8: {len(layers) - len(kept)} of {len(layers)} large products")
        for layer in kept:
            why = "was not measurable" if layer.error is None else f"is {layer.error:.1%}"
            if layer.next_error is not None:
                why += f", and {layer.next_error:.1%} at the next layer"
            print(f"Kept in {base}: {layer.node}, whose error in FP8 {why}")


def show_sites(result: trt_fuse.FuseResult) -> None:
    show_warnings(result.warnings)
    show_repairs(result.repairs)
    if result.conversion:
        show_conversion(result.conversion)
    fused = Counter(site.fusion for site in result.report.fused)
    print("Fused:", ", ".join(f"{count} {name}" for name, count in fused.items()) or "nothing")
    show_lossy(result.report)
    skipped = defaultdict(list)
    for site in result.report.skipped:
        skipped[site.fusion, site.code].append(site)
    for first, *alike in skipped.values():
        more = f" (and {len(alike)} alike)" if alike else ""
        print(f"Not fused: {first.fusion} at {first.node}{more}: {first.reason}")
    for line in result.unfused:
        print(line)


def show_lossy(report: Report) -> None:
    groups = defaultdict(list)
    for site in report.lossy_in_use:
        groups[site.fusion, site.method].append(site)
    for (fusion, method), sites in groups.items():
        finding = f"Its error was not measured: {method}"
        if errors := [site.error for site in sites if site.error is not None]:
            finding = f"Its relative L2 error is up to {max(errors):.2%}, measured {method}"
        places = f"{len(sites)} site{'s' * (len(sites) > 1)}"
        print(f"Lossy: {fusion} changes the results at {places}. {finding}")


def show_checks(checks: Iterable[trt_fuse.Check]) -> None:
    show_table((f"{c.name.title()} check", f"{c.status}: {c.detail}") for c in checks)


def show_candidates(candidates: Sequence[Candidate], mark_chosen: bool = True) -> None:
    if not candidates:
        return
    rows, rival = [], reference(candidates)
    for candidate in candidates:
        latency = latency_of(candidate, candidates)
        verdict = "not timed" if latency is None else f"{latency:.4g} ms"
        if candidate.failure:
            verdict = f"dropped: {candidate.failure}"
        elif rival and candidate != rival:
            verdict += f", {candidate.speedup:.3f}x the speed of {_name_of(rival)}"
            verdict += " (within noise)" * (
                candidate.speedup > 1 and not candidate.is_clearly_faster
            )
        verdict += ": kept" * (mark_chosen and candidate == choose(candidates))
        rows.append((f"  {_name_of(candidate)}", verdict))
    print("Engines, at the opt shapes:")
    show_table(rows)


def _name_of(candidate: Candidate) -> str:
    return ",".join(candidate.fusions) or "stock"


def show_serve_command(keywords: Mapping[str, Any], model: str | None = None) -> None:
    """Prints how to serve the repository, if the build's keywords name one."""
    from trt_fuse.builder.artifacts.triton import serve_command

    if repository := keywords.get("triton_repo"):
        command = serve_command(repository, keywords.get("version_compatible", False))
        if model is None:
            print(f"To serve them: {command}")
        else:
            print(f"Wrote the Triton model {repository / model}. To serve it:\n  {command}")


def show_build(result: trt_fuse.BuildResult) -> None:
    show_sites(result)
    show_checks(result.checks)
    show_candidates(result.candidates)
    size = result.engine.stat().st_size / 1e6
    layers = f"plugin layers: {len(result.plugin_layers)}"
    if result.plugin_layers:
        layers += ". To load the engine, first load the library that `trt-fuse plugin-path` names"
    elif result.report.fused:
        layers = "it takes no plugins, so the fused ops are standard layers"
    origin = ", from the cache" * (result.cache == "hit")
    print(f"Wrote {result.engine} ({size:,.1f} MB) and {result.engine}.json{origin}")
    print(f"Backend: {result.backend}; {layers}")


def show_table(rows: Iterable[tuple[str, str]]) -> None:
    table = list(rows)
    width = max(len(name) for name, _ in table)
    for name, value in table:
        print(f"{name:<{width}}  {value}")


@contextmanager
def checks_shown_on_failure() -> Iterator[None]:
    try:
        yield
    except trt_fuse.CheckError as error:
        show_checks(error.checks)
        raise
