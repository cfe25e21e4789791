"""From an ONNX file to a checked engine: load, convert, fuse, build, check, choose, write."""

import dataclasses
import json
import shutil

from trt_fuse.builder.artifacts.caveats import require_sound_conversion
from trt_fuse.builder.artifacts.outputs import BuildArtifacts, Keep, Outputs
from trt_fuse.builder.artifacts.record import record_text
from trt_fuse.builder.artifacts.triton_config import refuse_scalars
from trt_fuse.builder.checks.checker import Checker
from trt_fuse.builder.common.backends import Backend, select_backend
from trt_fuse.builder.common.child import HeadedProgress, Progress
from trt_fuse.builder.common.open_model import open_model, scratch_folder
from trt_fuse.builder.common.results import BuildResult, each_once
from trt_fuse.builder.engine_maker import EngineMaker
from trt_fuse.builder.prepare import Precision, prepare
from trt_fuse.builder.request import Request, is_auto, read_options
from trt_fuse.builder.selection.trials import Selection, fastest_engine, has_rivals


def build_afresh(
    request: Request, outputs: Outputs, cache: bool, progress: Progress, keep: Keep | None
) -> BuildResult:
    """Builds and writes the engine, and gives it to `keep`. `cache` is for compiled kernels."""
    kernels = request.kernels
    names, target_format, tolerance = read_options(
        request.fusions, request.max_builds, request.precision, request.rtol, request.atol, kernels
    )
    progress("Fusing", None)
    with open_model(request.model, request.outputs) as loaded, scratch_folder() as scratch:
        backend = select_backend(request.backend)
        if request.check:
            require_sound_conversion(loaded.proto)
        with outputs.staged(request) as drafts:
            timings = outputs.read_timing_cache()
            conversion = Precision(target_format, scratch, opt_shapes_only=not request.check)
            prepared = prepare(
                loaded,
                names,
                request.shapes,
                request.inputs,
                conversion,
                kernels,
                cache,
                progress,
            )
            if outputs.triton_repo is not None:
                refuse_scalars(prepared.original.proto.graph)
            headed = HeadedProgress(progress)
            checker = Checker(prepared, tolerance, headed, request.check)
            maker = EngineMaker(backend, checker, headed, timings)
            if is_auto(request.fusions) and backend.compares_engines and has_rivals(prepared):
                outcome = fastest_engine(maker, prepared, request.max_builds, scratch())
                shutil.copyfile(outcome.made.plan, drafts.plan)
            else:
                outcome = Selection(maker.make(prepared, drafts.plan))

            product = _product(request, backend, outcome, maker)
            result = drafts.finish(product)
            # Last, so that on a full disk it is the cache that goes without.
            warnings = keep(drafts.plan, product, timings) if keep else ()
    return dataclasses.replace(result, warnings=(*result.warnings, *warnings))


def _product(
    request: Request, backend: Backend, outcome: Selection, maker: EngineMaker
) -> BuildArtifacts:
    made = outcome.made
    warnings = each_once(made.prepared.warnings, maker.checker.warnings, made.built.warnings)
    result = BuildResult(
        made.prepared.report,
        warnings,
        made.checks,
        made.plan,
        backend.name,
        tuple(made.built.plugin_layers),
        outcome.candidates,
        conversion=made.prepared.converted.conversion,
        repairs=made.prepared.repairs,
    )
    record = record_text(backend, outcome, request.outputs, warnings)
    return BuildArtifacts(result, json.loads(record), maker.timing_cache)
