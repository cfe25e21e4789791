"""From a Stable Diffusion pipeline to a folder of engines."""

import functools
import os
import shutil
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Unpack

from trt_fuse.builder.artifacts.triton import TritonModel
from trt_fuse.builder.artifacts.triton_config import refuse_scalars
from trt_fuse.builder.artifacts.writer import Destination, require_writable
from trt_fuse.builder.common.child import ChildFailed, Progress, no_progress, run_in_child
from trt_fuse.builder.common.paths import StrPath, protect_inputs
from trt_fuse.builder.common.results import BuildResult
from trt_fuse.builder.common.signature import model_inputs
from trt_fuse.builder.kernels.loading import load_kernels
from trt_fuse.builder.options import BuildOptions, PipelineKeywords, takes_options
from trt_fuse.builder.parallel.board import Board, board_for
from trt_fuse.builder.parallel.builds import BuildOutcome, run_builds, scratch_in, with_warnings
from trt_fuse.builder.parallel.executor import find_venue
from trt_fuse.builder.parallel.orders import Order, model_files
from trt_fuse.builder.parallel.shared_files import find_shared_files
from trt_fuse.builder.rewrite.fusions import starting_fusions
from trt_fuse.errors import TrtFuseError
from trt_fuse.files import staged_files
from trt_fuse.graph_passes.io.model_io import load_model
from trt_fuse.models.diffusion import manifest
from trt_fuse.models.diffusion.fingerprint import Fingerprint
from trt_fuse.models.diffusion.other_parts import unbuilt_parts, unbuilt_warning
from trt_fuse.models.diffusion.sizes import RangeSpec, Sizes, profile_of, resolve_sizes
from trt_fuse.models.diffusion.source import UNET, VAE_DECODER, Source, find_source, require_utf8

_VAE_NOT_IN_FP16 = (
    "SDXL's VAE overflows in FP16, so it was not converted. --precision bf16 converts it, and so "
    "does fp16 if the VAE's config turns force_upcast off."
)


@takes_options()
def build_pipeline(
    pipeline: StrPath,
    output: StrPath,
    *,
    batch: RangeSpec = 1,
    height: RangeSpec | None = None,
    width: RangeSpec | None = None,
    variant: str | None = None,
    jobs: int | None = None,
    ray: str | None = None,
    progress: Progress = no_progress,
    **keywords: Unpack[PipelineKeywords],
) -> dict[str, BuildResult]:
    """Writes each PART.engine and its record, pipeline.json and Triton's files, all or none.

    `pipeline` is a folder of diffusers weights or of ONNX models, or a name on the hub. A range is
    a size or (min, opt, max). Options that `build_all` has too mean the same, but without `ray`
    the parts are built one at a time unless `jobs` says otherwise. Any other model of the
    pipeline, such as a ControlNet, is named in the warnings of the UNet's result.
    """
    # Before the download and the export, which take minutes.
    options = BuildOptions.of(keywords)
    kernel_files, precision, cache = options.kernels, options.precision, options.cache
    timing_cache, triton_repo, backend = options.timing_cache, options.triton_repo, options.backend
    loaded_kernels = load_kernels(kernel_files)
    starting_fusions(options.fusions, loaded_kernels)
    # The checks' activations can fill the memory, and a model's size doesn't tell when.
    venue = find_venue(backend, 1 if jobs is None and ray is None else jobs, ray, progress)
    shared = find_shared_files(None, timing_cache, kernel_files, loaded_kernels, travel=bool(ray))
    source = find_source(os.fspath(pipeline), variant, progress)
    sizes = resolve_sizes(source, batch, height, width)
    unbuilt = unbuilt_parts(source)
    folder, board = Path(output), board_for(progress)
    destinations = {
        part: Destination(
            manifest.engine_path(folder, part),
            None if triton_repo is None else TritonModel(Path(triton_repo), part),
        )
        for part in source.parts
    }
    with ExitStack() as writing:
        for triton in filter(None, (destination.triton for destination in destinations.values())):
            writing.enter_context(triton.folders())
        scratch = writing.enter_context(scratch_in(folder))
        if not source.is_onnx:
            require_utf8(scratch.parent)
        stage = functools.cache(writing.enter_context(staged_files()))  # Triton's library is shared
        fills = {part: destination.staged(stage) for part, destination in destinations.items()}
        manifest_draft = stage(folder / manifest.FILE_NAME)
        outputs = [file for destination in destinations.values() for file in destination.files]
        if timing_cache is not None:
            require_writable(Path(timing_cache), [*outputs, folder / manifest.FILE_NAME])
            outputs.append(Path(timing_cache))

        orders, fingerprints = [], {}
        for part in source.parts:
            model, fingerprints[part] = _onnx_of(part, source, variant, scratch, board)
            own = options.settings() | {"backend": venue.backend.name, "cache": options.cache}
            own |= _own_options(model, part, source, sizes, precision, triton_repo is not None)
            protect_inputs(outputs, model, kernel_files)
            orders.append(Order(part, model_files(model), own))

        def deliver(order: Order, built: BuildOutcome) -> BuildOutcome:
            part = order.name
            shutil.rmtree(scratch / part, ignore_errors=True)  # its export, if it has one
            if isinstance(built, BuildResult):
                kept = _keeps_type(part, source, precision)
                return fills[part].copy(with_warnings(built, [_VAE_NOT_IN_FP16] * kept))
            if not cache:  # nothing would keep the other parts, so don't wait for them
                _require_all_built({part: built}, cached=False)
            return built

        outcomes = run_builds(orders, shared, venue, scratch, board, deliver)
        results = _require_all_built(outcomes, cached=cache)
        text = manifest.manifest_text(os.fspath(pipeline), sizes, fingerprints, unbuilt)
        manifest_draft.write_text(text)
    if unbuilt:
        results[UNET] = with_warnings(results[UNET], [unbuilt_warning(unbuilt)])
    return results


def _own_options(
    model: Path, part: str, source: Source, sizes: Sizes, precision: str | None, is_served: bool
) -> dict[str, Any]:
    graph = load_model(model).proto.graph
    profile = profile_of(part, model_inputs(graph), source, sizes)
    if is_served:
        refuse_scalars(graph)
    return {
        "min_shapes": profile.min,
        "opt_shapes": profile.opt,
        "max_shapes": profile.max,
        "precision": None if _keeps_type(part, source, precision) else precision,
    }


def _keeps_type(part: str, source: Source, precision: str | None) -> bool:
    """Generated latents don't reach the values that overflow, so no check would notice."""
    return part == VAE_DECODER and precision == "fp16" and source.vae_overflows_fp16


def _require_all_built(
    outcomes: Mapping[str, BuildOutcome], cached: bool
) -> dict[str, BuildResult]:
    """Raises the first part's error, with notes on the other parts."""
    built = {part: result for part, result in outcomes.items() if isinstance(result, BuildResult)}
    failed = [(part, error) for part, error in outcomes.items() if isinstance(error, TrtFuseError)]
    if not failed:
        return built
    (part, error), *others = failed
    error.add_note(f"The build of {part} failed, so no engine has been written.")
    for other, cause in others:
        error.add_note(f"The build of {other} failed too: {cause}")
    if built and cached:
        error.add_note(f"The cache keeps {', '.join(built)} for the next run, if it has room.")
    raise error


def _onnx_of(
    part: str, source: Source, variant: str | None, scratch: Path, board: Board
) -> tuple[Path, Fingerprint]:
    """Exports run one at a time and before any build, since each holds its model several times."""
    if source.is_onnx:
        return source.onnx_file(part), {}
    board(f"{part}: Exporting to ONNX", None)
    model = scratch / part / "model.onnx"
    model.parent.mkdir()
    try:
        # In a process of its own, whose memory is free again before the builds need it.
        return model, run_in_child(functools.partial(_export, source, part, variant, model))
    except ChildFailed as error:
        raise TrtFuseError(
            f"Cannot export {part} of {source.folder}: {error}\n"
            "Free some memory and disk space, or pass a folder that is already ONNX."
        ) from error


def _export(
    source: Source, part: str, variant: str | None, model: Path, progress: Progress
) -> Fingerprint:
    from trt_fuse.models.diffusion.export import export_part

    return export_part(source, part, variant, model)
