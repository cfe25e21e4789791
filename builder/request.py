"""What a build was asked for, as its caller spelled it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from trt_fuse.builder.selection.search import DEFAULT_BUILDS
from trt_fuse.errors import InputError

if TYPE_CHECKING:
    from trt_fuse.builder.checks.compare import Tolerance
    from trt_fuse.builder.kernels.kernel import Kernel
    from trt_fuse.builder.prepare import ShapeSpecs
    from trt_fuse.graph_passes.precision.formats import Format


@dataclass(frozen=True)
class Request:
    """All that shapes the engine and its checks, so each field has its part in the cache's key."""

    model: Path
    shapes: ShapeSpecs = (None, None, None)
    backend: str = "auto"
    fusions: str | Sequence[str] = "auto"
    max_builds: int = DEFAULT_BUILDS
    precision: str | None = None
    check: bool = True
    inputs: Path | None = None
    rtol: float | None = None
    atol: float | None = None
    kernels: Sequence[Kernel] = ()
    outputs: Sequence[str] | None = None  # of the model, if not all


def select_outputs(outputs: str | Iterable[str] | None) -> tuple[str, ...] | None:
    """Reads "a,b" or a list of names. Their order means nothing, so they come back sorted."""
    if outputs is None:
        return None
    if isinstance(outputs, str):
        outputs = filter(None, map(str.strip, outputs.split(",")))
    if not (names := set(outputs)):
        raise InputError("--outputs names no output. Name some, or leave it out to keep all.")
    return tuple(sorted(names))


def fusion_names(fusions: str | Iterable[str]) -> list[str]:
    """Reads "a,b" or a list of names, and drops repeats."""
    names = fusions.split(",") if isinstance(fusions, str) else fusions
    return list(dict.fromkeys(name.strip() for name in names))


def is_auto(fusions: str | Iterable[str]) -> bool:
    """Whether timings choose the fusions. Names beside "auto" join those that are tried first."""
    return "auto" in fusion_names(fusions)


def read_options(
    fusions: str | Iterable[str],
    max_builds: int,
    precision: str | None,
    rtol: float | None,
    atol: float | None,
    kernels: Sequence[Kernel] = (),
) -> tuple[tuple[str, ...], Format | None, Tolerance]:
    """Refuses what is wrong whatever the model."""
    from trt_fuse.builder.checks.compare import Tolerance
    from trt_fuse.builder.rewrite import select_fusions
    from trt_fuse.graph_passes.precision.formats import select_format

    if max_builds < 2:
        raise InputError(
            f"--max-builds is {max_builds}, and a comparison takes 2 or more. "
            "For one build, pass --fusions all or none."
        )
    start = ["all" if name == "auto" else name for name in fusion_names(fusions)]
    names = select_fusions(start, kernels)
    return names, select_format(precision), Tolerance(rtol, atol)
