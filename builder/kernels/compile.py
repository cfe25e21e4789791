"""Compiles kernels with NVRTC, in parallel and through the cache."""

import functools
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from trt_fuse.builder.cache.store import JSON, open_cache
from trt_fuse.builder.common.child import ChildFailed, Progress, no_progress
from trt_fuse.builder.common.pool import run_all, usable_cores
from trt_fuse.errors import TrtFuseError
from trt_fuse.plugins.gpu import OLDEST_COMPUTE_CAPABILITY, GpuUnavailable, current_gpu
from trt_fuse.plugins.jit import nvrtc
from trt_fuse.plugins.jit.nvrtc import Source

if TYPE_CHECKING:  # every worker imports this module, and needs no NumPy
    from trt_fuse.plugins.jit.program import Program

Fields = dict[str, str]
_Compiled = tuple[Fields, tuple[str, ...]]  # the code, and the cache's warnings

_KIND = "kernel"
_FILE = "code.json"
_FORMAT_VERSION = 1
_PHASE = "Compiling kernels"
_AMPERE = (8, 0)


def compile_programs(
    programs: Sequence["Program"],
    cache: bool = True,
    progress: Progress = no_progress,
    workers: int | None = None,
    warn: Callable[[str], None] = lambda _: None,
    portable: bool = False,
) -> list[Fields]:
    """Compiles the programs for this machine's GPU, and returns the plugin fields of each.

    With no GPU, the code is for the oldest supported one. `portable` code runs on any GPU that a
    hardware-compatible engine does.
    """
    sources = list(dict.fromkeys(program.source for program in programs))
    if not sources:
        return []
    target, store = _target(portable), open_cache(cache)
    jobs = {source: functools.partial(_compile, source, target, cache) for source in sources}
    missing = [source for source in sources if not store.has(_KIND, _cache_key(source, target))]
    workers = min(workers or usable_cores(), len(missing))
    code: dict[Source, Fields] = {}

    def keep(source: Source, result: _Compiled | TrtFuseError) -> None:
        if isinstance(result, ChildFailed):
            raise TrtFuseError(f"NVRTC failed on a kernel: {result}") from result
        if isinstance(result, TrtFuseError):
            raise result
        code[source], warnings = result
        for warning in warnings:
            warn(warning)
        progress(_PHASE, len(code) / len(sources))

    if missing:
        progress(_PHASE, 0)
    if workers > 1:
        pending = [jobs[source] for source in missing]
        run_all(pending, workers, finished=lambda index, result: keep(missing[index], result))
    for source in sources:
        if source not in code:
            keep(source, jobs[source](no_progress))
    return [dict(program.fields) | code[program.source] for program in programs]


def _target(portable: bool) -> int:
    nvrtc.version()  # says what to install, if need be
    if portable:
        return nvrtc.target_for(_AMPERE)
    try:
        return nvrtc.target_for(current_gpu().compute_capability)
    except GpuUnavailable:
        return nvrtc.target_for(OLDEST_COMPUTE_CAPABILITY)


def _cache_key(source: Source, target: int) -> dict[str, JSON]:
    return {
        "format_version": _FORMAT_VERSION,
        "source": source.text,
        "entry": source.entry,
        "headers": dict(nvrtc.headers()),
        "options": list(nvrtc.OPTIONS),
        "nvrtc": nvrtc.version(),
        "target": target,
    }


def _compile(source: Source, target: int, cache: bool, progress: Progress) -> _Compiled:
    def make(folder: Path) -> None:
        (folder / _FILE).write_text(json.dumps(nvrtc.compile_source(source, target)))

    description = _cache_key(source, target)
    with open_cache(cache).entry(_KIND, description, make, f"{source.entry}, sm_{target}") as entry:
        fields: Fields = json.loads((entry.folder / _FILE).read_text())
    return fields, entry.warnings
