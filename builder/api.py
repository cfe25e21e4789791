"""The builder's entry points. Their keywords are declared in options.py.

Copying an engine from the cache takes less time than importing onnx, so `steps` is imported late.
"""

import functools
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Unpack

from trt_fuse.builder.artifacts.record import read_record
from trt_fuse.builder.artifacts.triton import TritonModel
from trt_fuse.builder.artifacts.writer import Destination
from trt_fuse.builder.cache import engines
from trt_fuse.builder.cache.key import cache_key
from trt_fuse.builder.cache.store import open_cache
from trt_fuse.builder.common.backends import select_backend
from trt_fuse.builder.common.child import Progress, no_progress
from trt_fuse.builder.common.paths import StrPath, as_paths, beside, protect_inputs
from trt_fuse.builder.common.results import BuildResult, CheckResult, FuseResult
from trt_fuse.builder.kernels.loading import load_kernels
from trt_fuse.builder.options import (
    BuildKeywords,
    BuildOptions,
    CheckKeywords,
    FuseKeywords,
    takes_options,
)
from trt_fuse.builder.trt.config import require_supported
from trt_fuse.errors import TrtFuseError


@takes_options()
def build(
    model: StrPath,
    engine: StrPath | None = None,
    *,
    progress: Progress = no_progress,
    **keywords: Unpack[BuildKeywords],
) -> BuildResult:
    """Writes `engine` (by default MODEL.engine) and its record, ENGINE.json.

    With `fusions="auto"`, the tensorrt backend keeps only the fusions that make the engine faster.
    Names beside "auto", as in "auto,softmax", are added to the fusions that it starts from.
    `outputs` names those of the model's outputs that the engine keeps, by default all.
    `kernels` are files of your own kernels. With `cache=False`, the cache is not read or written.
    Raises CheckError if a check fails. After any error, every file is as it was.
    """
    source = Path(model)
    target = source.parent / f"{source.stem}.engine" if engine is None else Path(engine)
    return build_with_options(source, target, BuildOptions.of(keywords), progress)


def build_with_options(
    model: Path, engine: Path, options: BuildOptions, progress: Progress
) -> BuildResult:
    """Copies the engine from the cache or, if it isn't there, builds it."""
    kernels, backend = load_kernels(options.kernels), select_backend(options.backend)
    require_supported(backend, options)
    triton = TritonModel(options.triton_repo, engine.stem) if options.triton_repo else None
    destination = Destination(engine, triton, options.timing_cache)

    def build_anew(store: engines.Store | None) -> BuildResult:
        from trt_fuse.builder import steps

        return steps.build_engine(model, destination, options, kernels, backend, progress, store)

    cache = open_cache(options.cache)
    progress("Reading the model", None)
    fingerprints = {kernel.name: kernel.fingerprint for kernel in kernels}
    key = cache_key(model, options, fingerprints, backend, cache) if cache.root else None
    if key is None:
        return build_anew(None)
    waiting = functools.partial(progress, "Waiting for another build of this engine", None)
    with cache.claim(engines.KIND, key.description, waiting) as claim:
        result = claim.found and engines.restore(claim.found, key, destination, progress)
        result = result or build_anew(functools.partial(engines.store, claim, key))
        key.store_model_digest(cache)
        return result


@takes_options()
def build_all(
    models: Iterable[StrPath],
    output: StrPath | Sequence[StrPath] | None = None,
    *,
    jobs: int | None = None,
    ray: str | None = None,
    progress: Progress = no_progress,
    **keywords: Unpack[BuildKeywords],
) -> list[BuildResult | TrtFuseError]:
    """Runs `build` for each model, `jobs` at a time, here or on the Ray cluster at `ray`.

    `output` is a folder, or a list with each model's engine; by default each is MODEL.engine.
    Returns each model's result or error, and raises only for a problem that affects all of them.
    """
    from trt_fuse.builder.parallel.batch import build_models
    from trt_fuse.builder.parallel.builds import ParallelBuilder

    options = BuildOptions.of(keywords)
    builder = ParallelBuilder(build_with_options, options, jobs, ray, progress)
    return build_models(builder, as_paths(models), output, options)


@takes_options(fusions="all")
def fuse(
    model: StrPath,
    output: StrPath,
    *,
    report: StrPath | None = None,
    progress: Progress = no_progress,
    **keywords: Unpack[FuseKeywords],
) -> FuseResult:
    """Writes `model` to `output` repaired and with plugin nodes, and the sites to `report`.

    `outputs` names those of the model's outputs to keep, by default all.
    Repairs may rely on the shapes, or those of `inputs`. On them, too, a conversion to `precision`
    is measured and, unless `check` is off, compared with FP32. If it fails, there is a warning.
    `kernels` are files of your own, and `cache` is for the code that is compiled.
    """
    from trt_fuse.builder import steps

    sites = None if report is None else Path(report)
    return steps.fuse_model(Path(model), Path(output), sites, BuildOptions.of(keywords), progress)


@takes_options(fusions=None)
def check(
    model: StrPath,
    engine: StrPath | None = None,
    *,
    allow_host_code: bool = False,
    progress: Progress = no_progress,
    **keywords: Unpack[CheckKeywords],
) -> CheckResult:
    """Runs every check that can run here. Raises CheckError if one fails.

    The shapes, fusions, precision and outputs default to those that `engine` was built with.
    A version-compatible engine holds code for the CPU, so it runs only with `allow_host_code`.
    `kernels` are files of your own, and `cache` is for the code that is compiled.
    """
    from trt_fuse.builder import steps
    from trt_fuse.builder.artifacts.as_built import options_as_built

    plan = None if engine is None else Path(engine)
    built = read_record(plan) if plan else None
    if keywords["fusions"] is None:
        keywords["fusions"] = built.fusions.enabled if built else "all"
    options = BuildOptions.of(keywords)
    if built:
        options = options_as_built(options, built)
    return steps.check_model(Path(model), plan, built, options, allow_host_code, progress)


def expand(model: StrPath, output: StrPath) -> None:
    """Writes `model` to `output` with each plugin node replaced by standard ONNX."""
    from trt_fuse import graph_passes
    from trt_fuse.graph_passes.io.model_io import load_model, save_model

    source, target = Path(model), Path(output)
    loaded = load_model(source)
    protect_inputs([target, beside(target, ".data")], source)
    save_model(graph_passes.expand(loaded), target)
