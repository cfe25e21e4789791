"""Runs a set of builds in parallel, each distinct one once, with a shared timing cache."""

import dataclasses
import functools
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

from trt_fuse.builder.cache.key import CacheKey, cache_key
from trt_fuse.builder.cache.store import open_cache
from trt_fuse.builder.common.child import ChildFailed, Progress, run_in_child
from trt_fuse.builder.common.paths import input_files
from trt_fuse.builder.common.results import BuildResult
from trt_fuse.builder.kernels.loading import load_kernels
from trt_fuse.builder.options import BuildOptions
from trt_fuse.builder.parallel.executor import RayExecutor, select_executor
from trt_fuse.builder.parallel.jobs import ENGINE, TIMINGS, BuildFunction, EngineJob
from trt_fuse.builder.parallel.kernel_files import files_read_by
from trt_fuse.builder.parallel.paths import absolute, map_paths, new_folder
from trt_fuse.builder.parallel.progress import BatchProgress, PrefixedProgress
from trt_fuse.builder.parallel.requests import BuildRequest, group_duplicates
from trt_fuse.builder.parallel.timing_cache import SharedTimingCache
from trt_fuse.builder.rewrite.fusions import starting_fusions
from trt_fuse.errors import TrtFuseError

BuildOutcome = BuildResult | TrtFuseError


class ParallelBuilder:
    """Calls `build` for many models, `jobs` at a time, here or on the Ray cluster at `ray`.

    Creating one refuses bad options and an unusable cluster. Derive each request's options from
    its `options`, which have absolute paths and the chosen backend.
    """

    def __init__(
        self,
        build: BuildFunction,
        options: BuildOptions,
        jobs: int | None,
        ray: str | None,
        progress: Progress,
    ) -> None:
        kernels = load_kernels(options.kernels)
        starting_fusions(options.fusions, kernels)
        self._build = build
        self._fingerprints = {kernel.name: kernel.fingerprint for kernel in kernels}
        self._executor = select_executor(options, jobs, ray, progress)
        self.progress = (
            progress if isinstance(progress, BatchProgress) else PrefixedProgress(progress)
        )
        self.options = options = dataclasses.replace(
            map_paths(options, absolute), backend=self._executor.backend.name, triton_repo=None
        )
        paths = filter(None, [*options.input_files, options.timing_cache])
        self._shared_files = [file for path in paths for file in input_files(path)]
        if ray and options.kernels:
            self._shared_files += run_in_child(functools.partial(files_read_by, options.kernels))

    def cache_key(self, request: BuildRequest) -> CacheKey | None:
        """Returns None if the cache is off, or on Ray, where the key depends on the node."""
        cache, backend = open_cache(self.options.cache), self._executor.backend
        if cache.root is None or isinstance(self._executor, RayExecutor):
            return None
        return cache_key(request.model, request.options, self._fingerprints, backend, cache)

    def run(
        self,
        requests: Sequence[BuildRequest],
        scratch: Path,
        deliver: Callable[[str, BuildOutcome], BuildOutcome],
    ) -> dict[str, BuildOutcome]:
        """Builds in `scratch`, and returns what `deliver` returns for each request, by name.

        `deliver` is called as each build ends. It must copy the engine, which is then deleted.
        """
        self.progress("Looking for duplicates", None)
        # Largest first, or the longest build might start last.
        groups = sorted(group_duplicates(requests), key=lambda group: -group[0].weight_bytes)
        jobs = [self._job(group[0], new_folder(scratch)) for group in groups]
        workers = self._executor.workers([group[0].weight_bytes for group in groups])
        timing_cache = SharedTimingCache(self.options.timing_cache, scratch)
        outcomes: dict[str, BuildOutcome] = {}

        def progress(index: int, phase: str, fraction: float | None) -> None:
            self.progress.job(groups[index][0].name, phase, fraction)

        def finished(index: int, built: BuildOutcome) -> None:
            folder, names = jobs[index].folder, [request.name for request in groups[index]]
            if isinstance(built, BuildResult):
                built = dataclasses.replace(built, engine=folder / ENGINE)
                timing_cache.add(folder / TIMINGS)
            elif isinstance(built, ChildFailed):
                built = TrtFuseError(
                    f"The build failed: {built}\nTry it alone, or with fewer --jobs."
                )
            for name in names:
                outcomes[name] = deliver(name, built)
                self.progress.ended(name, _describe(outcomes[name], name, names[0]))
            shutil.rmtree(folder)

        self.progress(f"Building {len(jobs)}, {min(workers, len(jobs))} at a time", None)
        self._executor.run(jobs, workers, progress, finished)
        warnings = timing_cache.finish(self._executor, merge=workers > 1)
        for name, outcome in outcomes.items():
            if isinstance(outcome, BuildResult):
                outcomes[name] = with_warnings(outcome, warnings)
        return {request.name: outcomes[request.name] for request in requests}

    def _job(self, request: BuildRequest, folder: Path) -> EngineJob:
        own_inputs = input_files(request.options.inputs) if request.options.inputs else []
        reads = list(dict.fromkeys([*request.files, *self._shared_files, *own_inputs]))
        return EngineJob(
            self._build, request.model, request.options, self._fingerprints, reads, folder
        )


def with_warnings(result: BuildResult, warnings: Sequence[str]) -> BuildResult:
    return dataclasses.replace(result, warnings=(*result.warnings, *warnings))


def _describe(outcome: BuildOutcome, name: str, built_as: str) -> str:
    if isinstance(outcome, TrtFuseError):
        return "failed"
    if name != built_as:
        return f"the same as {built_as}"
    return "from the cache" if outcome.cache == "hit" else "built"
