"""From a Stable Diffusion pipeline to a folder of engines."""

import dataclasses
import functools
import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from trt_fuse.builder.backends import select_backend
from trt_fuse.builder.build import BuildResult, build, read_options
from trt_fuse.builder.child import ChildFailed, Progress, no_progress, run_in_child
from trt_fuse.builder.paths import StrPath
from trt_fuse.builder.profile import Profile
from trt_fuse.builder.record import record_path
from trt_fuse.builder.selection.search import DEFAULT_BUILDS
from trt_fuse.builder.signature import model_inputs
from trt_fuse.builder.triton import NOT_FOR_RTX, TritonModel, recorded_config
from trt_fuse.builder.triton_config import refuse_scalars
from trt_fuse.errors import InputError, TrtFuseError
from trt_fuse.files import staged_files
from trt_fuse.graph_passes.model_io import load_model
from trt_fuse.models.diffusion import manifest
from trt_fuse.models.diffusion.fingerprint import Fingerprint
from trt_fuse.models.diffusion.sizes import RangeSpec, Sizes, profile_of, resolve_sizes
from trt_fuse.models.diffusion.source import VAE_DECODER, Source, find_source

_VAE_NOT_IN_FP16 = (
    "SDXL's VAE overflows in FP16, so it was not converted. --precision bf16 converts it, and so "
    "does fp16 if the VAE's config turns force_upcast off."
)


def build_pipeline(
    pipeline: StrPath,
    output: StrPath,
    *,
    batch: RangeSpec = 1,
    height: RangeSpec | None = None,
    width: RangeSpec | None = None,
    variant: str | None = None,
    precision: str | None = None,
    backend: str = "auto",
    fusions: str | Iterable[str] = "auto",
    max_builds: int = DEFAULT_BUILDS,
    timing_cache: StrPath | None = None,
    triton_repo: StrPath | None = None,
    check: bool = True,
    rtol: float | None = None,
    atol: float | None = None,
    progress: Progress = no_progress,
) -> dict[str, BuildResult]:
    """Writes each PART.engine and its record, pipeline.json and Triton's files, all or none.

    `pipeline` is a folder of diffusers weights or of ONNX models, or a name on the hub. A range is
    a size or (min, opt, max). Options that `build` has too mean the same.
    """
    chosen = select_backend(backend)
    options: dict[str, Any] = {
        "backend": chosen.name,
        "fusions": fusions if isinstance(fusions, str) else list(fusions),
        "max_builds": max_builds,
        "precision": precision,
        "timing_cache": timing_cache,
        "check": check,
        "rtol": rtol,
        "atol": atol,
    }
    # Before the download and the export, which take minutes.
    read_options(options["fusions"], max_builds, precision, rtol, atol)
    source = find_source(os.fspath(pipeline), variant, progress)
    sizes = resolve_sizes(source, batch, height, width)
    if source.is_onnx:  # so that no refusal waits for the builds before it
        for part in source.parts:
            _profile(source.onnx_file(part), part, source, sizes)
            if triton_repo is not None:
                refuse_scalars(load_model(source.onnx_file(part)).proto.graph)
    folder = Path(output)
    served = (
        [] if triton_repo is None else [TritonModel(Path(triton_repo), p) for p in source.parts]
    )
    results, fingerprints = {}, {}
    with ExitStack() as writing:
        for triton in served:
            writing.enter_context(triton.folders())
        scratch = writing.enter_context(_scratch_in(folder))
        stage = writing.enter_context(staged_files())
        engines = {part: manifest.engine_path(folder, part) for part in source.parts}
        drafts = {part: (stage(e), stage(record_path(e))) for part, e in engines.items()}
        manifest_draft = stage(folder / manifest.FILE_NAME)
        stage_once = functools.cache(stage)  # the models share one plugin library
        fill_triton = {triton.name: triton.staged(stage_once) for triton in served}
        for part, (plan, record) in drafts.items():
            report = functools.partial(_report, progress, part)
            with _onnx_of(part, source, variant, scratch, report) as (model, fingerprint):
                settings = options | {"progress": report}
                built = _build_part(model, part, source, sizes, scratch, settings)
            if served:
                fill_triton[part](built.engine, recorded_config(part, built.engine))
            if served and not chosen.loads_in_triton:
                built = dataclasses.replace(built, warnings=(*built.warnings, NOT_FOR_RTX))
            built.engine.replace(plan)
            record_path(built.engine).replace(record)
            results[part] = dataclasses.replace(built, engine=engines[part])
            fingerprints[part] = fingerprint
        manifest_draft.write_text(manifest.manifest_text(os.fspath(pipeline), sizes, fingerprints))
    return results


def _build_part(
    model: Path, part: str, source: Source, sizes: Sizes, scratch: Path, options: dict[str, Any]
) -> BuildResult:
    # Generated latents don't reach the values that overflow, so no check would notice.
    keeps_type = (
        part == VAE_DECODER and options["precision"] == "fp16" and source.vae_overflows_fp16
    )
    if keeps_type:
        options = options | {"precision": None}
    profile = _profile(model, part, source, sizes)
    try:
        built = build(
            model,
            manifest.engine_path(scratch, part),
            min_shapes=profile.min,
            opt_shapes=profile.opt,
            max_shapes=profile.max,
            **options,
        )
    except TrtFuseError as error:
        error.add_note(f"The build of {part} failed, so no engine has been written.")
        raise
    if keeps_type:
        return dataclasses.replace(built, warnings=(*built.warnings, _VAE_NOT_IN_FP16))
    return built


def _profile(model: Path, part: str, source: Source, sizes: Sizes) -> Profile:
    return profile_of(part, model_inputs(load_model(model).proto.graph), source, sizes)


@contextmanager
def _onnx_of(
    part: str, source: Source, variant: str | None, scratch: Path, progress: Progress
) -> Iterator[tuple[Path, Fingerprint]]:
    if source.is_onnx:
        yield source.onnx_file(part), {}
        return
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        progress("Exporting to ONNX", None)
        model = Path(folder, "model.onnx")
        try:
            # In a process of its own, whose memory is free again before the build needs it.
            fingerprint = run_in_child(functools.partial(_export, source, part, variant, model))
        except ChildFailed as error:
            raise TrtFuseError(
                f"Cannot export {part} of {source.folder}: {error}\n"
                "Free some memory and disk space, or pass a folder that is already ONNX."
            ) from error
        yield model, fingerprint


def _export(
    source: Source, part: str, variant: str | None, model: Path, progress: Progress
) -> Fingerprint:
    from trt_fuse.models.diffusion.export import export_part

    return export_part(source, part, variant, model)


def _report(progress: Progress, part: str, phase: str, fraction: float | None) -> None:
    progress(f"{part}: {phase}", fraction)


@contextmanager
def _scratch_in(folder: Path) -> Iterator[Path]:
    """Makes `folder` if need be. Exports wait there, since TMPDIR is often too small for them."""
    missing = [path for path in (folder, *folder.parents) if not os.path.lexists(path)]
    try:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            scratch = tempfile.TemporaryDirectory(prefix=".trt-fuse-", dir=folder)
        except OSError as error:
            raise InputError(
                f"Cannot write in {folder}: {error.strerror}. Choose another folder."
            ) from error
        with scratch as name:
            yield Path(name)
    except BaseException:
        for path in missing:
            with suppress(OSError):
                path.rmdir()
        raise
