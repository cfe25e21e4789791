"""From an ONNX file to a checked engine: load, convert, fuse, build, check, choose, write."""

import shutil
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from trt_fuse.builder.backends import select_backend
from trt_fuse.builder.check import CheckResult
from trt_fuse.builder.checks.checker import Checker
from trt_fuse.builder.checks.compare import Tolerance
from trt_fuse.builder.child import HeadedProgress, Progress, no_progress
from trt_fuse.builder.engine_maker import EngineMaker
from trt_fuse.builder.open_model import open_model, scratch_folder
from trt_fuse.builder.paths import StrPath, protect_inputs
from trt_fuse.builder.precision.formats import Format, select_format
from trt_fuse.builder.prepare import Precision, prepare
from trt_fuse.builder.record import record_path, record_text
from trt_fuse.builder.rewrite import select_fusions
from trt_fuse.builder.selection.search import DEFAULT_BUILDS, Candidate
from trt_fuse.builder.selection.trials import Outcome, fastest_engine
from trt_fuse.builder.shapes import ShapeSpec
from trt_fuse.builder.triton import NOT_FOR_RTX, TritonModel
from trt_fuse.builder.triton_config import config_text, refuse_scalars
from trt_fuse.errors import InputError
from trt_fuse.files import staged_files


@dataclass(frozen=True)
class BuildResult(CheckResult):
    """`candidates` holds the engines that were compared, and is empty if only one was built."""

    engine: Path
    backend: str
    plugin_layers: tuple[str, ...]
    candidates: tuple[Candidate, ...] = ()
    cache: Literal["hit", "miss"] = "miss"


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
    Raises CheckError if a check fails. After any error, every file is as it was.
    """
    names, target_format, tolerance = read_options(fusions, max_builds, precision, rtol, atol)
    progress("Fusing", None)
    source = Path(model)
    with open_model(source) as loaded, scratch_folder() as scratch, ExitStack() as writing:
        chosen = select_backend(backend)
        target = source.with_suffix(".engine") if engine is None else Path(engine)
        caches = [] if timing_cache is None else [Path(timing_cache)]
        outputs = [target, record_path(target), *caches]
        triton = None if triton_repo is None else TritonModel(Path(triton_repo), target.stem)
        others = [] if inputs is None else [Path(inputs)]
        protect_inputs([*outputs, *(triton.files if triton else ())], source, others)
        if triton:
            writing.enter_context(triton.folders())
        stage = writing.enter_context(staged_files())  # a bad path fails before the long work
        plan, record, *cache_drafts = map(stage, outputs)
        fill_triton = triton.staged(stage) if triton else None
        timings = b"".join(map(_read_timing_cache, caches))

        conversion = Precision(target_format, scratch, opt_shapes_only=not check)
        prepared = prepare(loaded, names, (min_shapes, opt_shapes, max_shapes), inputs, conversion)
        if triton:
            refuse_scalars(prepared.original.proto.graph)
        headed = HeadedProgress(progress)
        maker = EngineMaker(chosen, Checker(prepared, tolerance, headed, check), headed, timings)
        if fusions == "auto" and chosen.compares_engines and prepared.report.fused:
            outcome = fastest_engine(maker, prepared, max_builds, scratch())
            shutil.copyfile(outcome.made.plan, plan)
        else:
            outcome = Outcome(maker.make(prepared, plan))

        made, warnings = outcome.made, prepared.warnings
        record.write_text(record_text(chosen, outcome))
        for draft in cache_drafts:
            draft.write_bytes(maker.timing_cache)
        if triton and fill_triton:
            fill_triton(plan, config_text(triton.name, made.built.bindings, prepared.profile))
            warnings += () if chosen.loads_in_triton else (NOT_FOR_RTX,)
    return BuildResult(
        made.prepared.report,
        warnings,
        made.checks,
        target,
        chosen.name,
        tuple(made.built.plugin_layers),
        outcome.candidates,
        conversion=prepared.converted.conversion,
    )


def read_options(
    fusions: str | Iterable[str],
    max_builds: int,
    precision: str | None,
    rtol: float | None,
    atol: float | None,
) -> tuple[tuple[str, ...], Format | None, Tolerance]:
    """Refuses what is wrong whatever the model."""
    if max_builds < 2:
        raise InputError(
            f"--max-builds is {max_builds}, and a comparison takes 2 or more. "
            "For one build, pass --fusions all or none."
        )
    names = select_fusions("all" if fusions == "auto" else fusions)
    return names, select_format(precision), Tolerance(rtol, atol)


def _read_timing_cache(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return b""
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Choose another path.") from error
