"""Builds an engine, or copies it from the cache.

A copy takes less time than importing onnx does, so what only a fresh build needs is imported late.
"""

import functools
from collections.abc import Iterable
from pathlib import Path

from trt_fuse.builder.artifacts.outputs import Keep, Outputs
from trt_fuse.builder.cache import engines
from trt_fuse.builder.cache.key import describe
from trt_fuse.builder.cache.store import open_cache
from trt_fuse.builder.common.child import Progress, no_progress
from trt_fuse.builder.common.paths import StrPath, as_paths
from trt_fuse.builder.common.results import BuildResult
from trt_fuse.builder.common.shapes import ShapeSpec
from trt_fuse.builder.kernels.loading import load_kernels
from trt_fuse.builder.request import Request, read_options, select_outputs
from trt_fuse.builder.selection.search import DEFAULT_BUILDS

__all__ = ["BuildResult", "build", "read_options"]


def build(
    model: StrPath,
    engine: StrPath | None = None,
    *,
    min_shapes: ShapeSpec | None = None,
    opt_shapes: ShapeSpec | None = None,
    max_shapes: ShapeSpec | None = None,
    backend: str = "auto",
    fusions: str | Iterable[str] = "auto",
    max_builds: int = DEFAULT_BUILDS,
    precision: str | None = None,
    outputs: str | Iterable[str] | None = None,
    timing_cache: StrPath | None = None,
    triton_repo: StrPath | None = None,
    check: bool = True,
    inputs: StrPath | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    cache: bool = True,
    kernels: Iterable[StrPath] = (),
    progress: Progress = no_progress,
) -> BuildResult:
    """Writes `engine` (by default MODEL.engine) and its record, ENGINE.json.

    With `fusions="auto"`, the tensorrt backend keeps only the fusions that make the engine faster.
    Names beside "auto", as in "auto,softmax", are added to the fusions that it starts from.
    `outputs` names those of the model's outputs that the engine keeps, by default all.
    `kernels` are files of your own kernels. With `cache=False`, the cache is not read or written.
    Raises CheckError if a check fails. After any error, every file is as it was.
    """
    kernel_files = as_paths(kernels)
    request = Request(
        model=Path(model),
        shapes=(min_shapes, opt_shapes, max_shapes),
        backend=backend,
        fusions=fusions if isinstance(fusions, str) else tuple(fusions),
        max_builds=max_builds,
        precision=precision,
        check=check,
        inputs=_path(inputs),
        rtol=rtol,
        atol=atol,
        kernels=load_kernels(kernel_files),
        outputs=select_outputs(outputs),
    )
    target = _path(engine) or request.model.parent / f"{request.model.stem}.engine"
    files = Outputs(target, _path(timing_cache), _path(triton_repo), kernel_files)

    store = open_cache(cache)
    progress("Reading the model", None)
    described = describe(request, store) if store.root else None
    if described is None:
        return _build_afresh(request, files, cache, progress, None)
    waiting = functools.partial(progress, "Waiting for another build of this engine", None)
    with store.claim(engines.KIND, described.description, waiting) as claim:
        keep = functools.partial(engines.keep, claim, described)
        result = claim.found and engines.restore(claim.found, described, files, progress)
        result = result or _build_afresh(request, files, cache, progress, keep)
        described.remember(store)
        return result


def _build_afresh(
    request: Request, outputs: Outputs, cache: bool, progress: Progress, keep: Keep | None
) -> BuildResult:
    from trt_fuse.builder.fresh_build import build_afresh

    return build_afresh(request, outputs, cache, progress, keep)


def _path(path: StrPath | None) -> Path | None:
    return None if path is None else Path(path)
