"""What `fuse`, `check` and `build` return. It imports no onnx, for builds from the cache."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from trt_fuse.builder.common.candidates import Candidate
from trt_fuse.builder.common.check_result import Check
from trt_fuse.graph_passes.report import Conversion, Repair, Report


@dataclass(frozen=True)
class FuseResult:
    """What was fused, what was not and why, and what was repaired and converted first."""

    report: Report
    warnings: tuple[str, ...]
    conversion: Conversion | None = field(default=None, kw_only=True)
    repairs: tuple[Repair, ...] = field(default=(), kw_only=True)
    # If little was fused, sentences on what was left and why.
    unfused: tuple[str, ...] = field(default=(), kw_only=True)


@dataclass(frozen=True)
class CheckResult(FuseResult):
    """`checks` holds graph, sites and engine, in that order. None of them failed."""

    checks: tuple[Check, ...]


@dataclass(frozen=True)
class BuildResult(CheckResult):
    """`candidates` holds the engines that were compared, and is empty if only one was built.

    `cache` is "hit" if the engine, with all else here, is a copy from an earlier build.
    """

    engine: Path
    backend: str
    plugin_layers: tuple[str, ...]
    candidates: tuple[Candidate, ...] = ()
    cache: Literal["hit", "miss"] = "miss"


def each_once(*warnings: Iterable[str]) -> tuple[str, ...]:
    """Joins lists of warnings, in order and without repeats."""
    return tuple(dict.fromkeys(itertools.chain(*warnings)))
