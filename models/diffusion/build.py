"""Builds a folder of engines from a diffusion pipeline."""

import dataclasses
import functools
import os
import shutil
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Unpack

from trt_fuse.builder.api import build_with_options
from trt_fuse.builder.artifacts.triton import TritonModel
from trt_fuse.builder.artifacts.triton_config import refuse_scalars
from trt_fuse.builder.artifacts.writer import Destination, require_writable
from trt_fuse.builder.common.child import Progress, no_progress
from trt_fuse.builder.common.paths import StrPath, protect_inputs
from trt_fuse.builder.common.results import BuildResult
from trt_fuse.builder.common.signature import model_inputs
from trt_fuse.builder.options import BuildOptions, PipelineKeywords, takes_options
from trt_fuse.builder.parallel.builds import BuildOutcome, ParallelBuilder, with_warnings
from trt_fuse.builder.parallel.paths import absolute, scratch_in
from trt_fuse.builder.parallel.requests import BuildRequest
from trt_fuse.errors import TrtFuseError
from trt_fuse.files import staged_files
from trt_fuse.graph_passes.io.model_io import load_model
from trt_fuse.models.diffusion import manifest
from trt_fuse.models.diffusion.check_inputs import write_check_inputs
from trt_fuse.models.diffusion.controlnet_sources import with_controlnets
from trt_fuse.models.diffusion.onnx_parts import OnnxPart, onnx_parts
from trt_fuse.models.diffusion.other_parts import unbuilt_parts, unbuilt_warnings
from trt_fuse.models.diffusion.parts.base import Denoiser, Part
from trt_fuse.models.diffusion.reuse import build_id, read_build_ids, reusable_build
from trt_fuse.models.diffusion.sizes import RangeSpec, Sizes, profile_of, resolve_sizes
from trt_fuse.models.diffusion.source import Source, find_source, require_utf8


@takes_options()
def build_pipeline(
    pipeline: StrPath,
    output: StrPath,
    *,
    batch: RangeSpec = 1,
    height: RangeSpec | None = None,
    width: RangeSpec | None = None,
    frames: RangeSpec | None = None,
    variant: str | None = None,
    controlnet: StrPath | Sequence[StrPath] | None = None,
    jobs: int | None = None,
    ray: str | None = None,
    progress: Progress = no_progress,
    **keywords: Unpack[PipelineKeywords],
) -> dict[str, BuildResult]:
    """Builds an engine for each model of a pipeline. It writes all its files, or none.

    `pipeline` is a folder of diffusers weights or of ONNX models, or a name on the hub. A range is
    a size or (min, opt, max). `controlnet` is one or several folders or hub names, beside the
    pipeline's own ControlNets. The other options are those of `build_all`, except that local builds
    run one at a time by default. Models that get no engine, such as a safety checker, are named in
    the warnings of the denoiser's result.
    """
    options = BuildOptions.of(keywords)
    if jobs is None and ray is None:
        jobs = 1  # the checks' activations can fill the memory, whatever a model's size
    # Created first, so that bad options are refused before the download and the export.
    builder = ParallelBuilder(build_with_options, options, jobs, ray, progress)
    source = find_source(os.fspath(pipeline), variant, progress)
    source = with_controlnets(source, controlnet, progress)
    sizes = resolve_sizes(source, batch, height, width, frames)
    unbuilt = unbuilt_parts(source)
    folder, repository = Path(output), options.triton_repo
    destinations = {
        part.name: Destination(
            manifest.engine_path(folder, part.name),
            TritonModel(repository, part.name) if repository else None,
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
        manifest_draft = stage(folder / manifest.FILE_NAME)  # first, as readers open it first
        drafts = {part: destination.staged(stage) for part, destination in destinations.items()}
        outputs = [file for destination in destinations.values() for file in destination.files]
        if options.timing_cache:
            require_writable(options.timing_cache, [*outputs, folder / manifest.FILE_NAME])
            outputs.append(options.timing_cache)

        models = onnx_parts(source, sizes, options, scratch, progress)
        requests = []
        for part in source.parts:
            model = models[part.name]
            own = _part_options(builder.options, model, part, source, sizes, bool(repository))
            protect_inputs(outputs, model.path, options.input_files)
            requests.append(BuildRequest(part.name, model.path, own))
        progress("Looking for engines to reuse", None)
        keys = {request.name: builder.cache_key(request) for request in requests}
        build_ids = read_build_ids(folder)

        def deliver(part: str, built: BuildOutcome) -> BuildOutcome:
            shutil.rmtree(scratch / part, ignore_errors=True)  # its export, if it has one
            if isinstance(built, BuildResult):
                return drafts[part].copy(with_warnings(built, models[part].warnings))
            if not options.cache:  # nothing would keep the other parts, so don't wait for them
                _require_all_built({part: built}, cached=False)
            return built

        def deliver_new(part: str, built: BuildOutcome) -> BuildOutcome:
            if isinstance(built, BuildResult):  # first, while the key's files are still there
                build_ids[part] = build_id(keys[part], built.engine)
            return deliver(part, built)

        outcomes = {}
        for name, key in keys.items():
            if reused := reusable_build(key, destinations[name].engine, build_ids.get(name)):
                outcomes[name] = deliver(name, reused)
                builder.progress.ended(name, "up to date")
        if others := [request for request in requests if request.name not in outcomes]:
            outcomes |= builder.run(others, scratch, deliver_new)
        results = _require_all_built({name: outcomes[name] for name in keys}, cached=options.cache)
        entries = {
            name: dataclasses.replace(model.entry, build_id=build_ids[name])
            for name, model in models.items()
        }
        manifest_draft.write_text(
            manifest.manifest_text(os.fspath(pipeline), source, sizes, entries, unbuilt)
        )
    denoiser = source.family.denoiser.name
    results[denoiser] = with_warnings(results[denoiser], unbuilt_warnings(source, unbuilt))
    return results


def _part_options(
    options: BuildOptions,
    model: OnnxPart,
    part: Part,
    source: Source,
    sizes: Sizes,
    for_triton: bool,
) -> BuildOptions:
    graph = load_model(model.path).proto.graph
    declared = part.inputs(source, sizes)
    profile = profile_of(part.name, model_inputs(graph), declared)
    if for_triton:
        refuse_scalars(graph)
    inputs = absolute(model.path.with_name("inputs.json")) if model.feeds else None
    if inputs:
        write_check_inputs(model.feeds, declared, profile, inputs)
    return dataclasses.replace(
        options,
        min_shapes=profile.min,
        opt_shapes=profile.opt,
        max_shapes=profile.max,
        precision=model.precision,
        inputs=inputs,
        **_lora_options(options, part),
    )


def _lora_options(options: BuildOptions, part: Part) -> dict[str, Any]:
    """Only a denoiser takes LoRAs, by default in its attention and feed-forward layers."""
    if options.lora_rank and isinstance(part, Denoiser):
        return {"lora_layers": options.lora_layers or [f"re:{part.layers}"]}
    return {"lora_rank": None, "lora_layers": None}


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
