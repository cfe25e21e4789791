"""What `build` returns."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from trt_fuse.builder.check import CheckResult
from trt_fuse.builder.selection.search import Candidate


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
