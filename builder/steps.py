"""A build from top to bottom: load, prepare, check, build, select, write.

`build_engine` runs them all. `fuse`, `check` and `bench engine`, at the end, each run some.
"""

import dataclasses
import json
import shutil
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from trt_fuse import graph_passes
from trt_fuse.builder.artifacts import caveats
from trt_fuse.builder.artifacts.as_built import profiles_within, require_bindings_of
from trt_fuse.builder.artifacts.record import Record, new_record, plan_backend
from trt_fuse.builder.artifacts.triton_config import refuse_scalars
from trt_fuse.builder.artifacts.writer import BuildArtifacts, Destination
from trt_fuse.builder.cache.engines import Store
from trt_fuse.builder.checks.baseline import measurer
from trt_fuse.builder.checks.cases import shrink_for
from trt_fuse.builder.checks.checker import Checker
from trt_fuse.builder.checks.compare import Tolerance
from trt_fuse.builder.checks.lossy import LossyScreen
from trt_fuse.builder.checks.sites import is_lossy
from trt_fuse.builder.common.backends import Backend, select_backend
from trt_fuse.builder.common.check_result import Check, require_no_failure
from trt_fuse.builder.common.child import HeadedProgress, Progress
from trt_fuse.builder.common.lora_inputs import layout_of, own_inputs, with_factors
from trt_fuse.builder.common.open_model import open_model, scratch_folder, stored_like
from trt_fuse.builder.common.paths import beside, protect_inputs
from trt_fuse.builder.common.profile import Profile, envelope
from trt_fuse.builder.common.protos import plugin_nodes
from trt_fuse.builder.common.results import BuildResult, CheckResult, FuseResult, each_once
from trt_fuse.builder.common.signature import Tensors
from trt_fuse.builder.common.user_inputs import settle_inputs
from trt_fuse.builder.kernels.embed_code import embed_code
from trt_fuse.builder.kernels.kernel import Kernel
from trt_fuse.builder.kernels.loading import load_kernels
from trt_fuse.builder.obstacles.build import build_plan, is_likely_to_fail
from trt_fuse.builder.options import BuildOptions
from trt_fuse.builder.rewrite.fusions import apply_fusions, select_fusions, starting_fusions
from trt_fuse.builder.rewrite.prepared import CheckedEngine, Prepared, fuse_and_expand
from trt_fuse.builder.selection.search import SearchSpace
from trt_fuse.builder.selection.space import kinds_with_sites, search_space
from trt_fuse.builder.selection.trials import Selection, fastest_engine
from trt_fuse.builder.trt.config import require_supported
from trt_fuse.errors import InputError
from trt_fuse.files import staged_files
from trt_fuse.graph_passes.fusing import FUSIONS, carried_fusions
from trt_fuse.graph_passes.io.model_io import Model, stage_model
from trt_fuse.graph_passes.lora.branches import add_branches
from trt_fuse.graph_passes.precision.convert import Converted, NotMeasured, convert
from trt_fuse.graph_passes.precision.formats import FORMATS
from trt_fuse.graph_passes.precision.fp8.quantize import convert_to_fp8
from trt_fuse.graph_passes.repairs.driver import Repaired, repair_for_tensorrt
from trt_fuse.graph_passes.unfused import explain_unfused
from trt_fuse.graph_passes.user_ops.calls import write_out_calls

_NO_SHAPES = "the model's shapes are dynamic; pass --opt-shapes or --inputs"


def build_engine(
    model: Path,
    destination: Destination,
    options: BuildOptions,
    kernels: Sequence[Kernel],
    backend: Backend,
    progress: Progress,
    store: Store | None,
) -> BuildResult:
    """Builds, checks and writes an engine, and then gives it to `store` for the cache."""
    fusions = starting_fusions(options.fusions, kernels)
    progress("Fusing", None)
    with load(model, options, kernels, progress) as loaded:
        if options.check:
            caveats.require_sound_conversion(loaded.model.proto)
        protect_inputs(destination.files, model, options.input_files)
        with destination.writing() as drafts:  # a bad path fails here, before the long work
            timings = destination.read_timing_cache()
            prepared = prepare(loaded, fusions, measure_opt_only=not options.check)
            if destination.triton:
                refuse_scalars(prepared.original.proto.graph)
            maker = EngineMaker(backend, prepared, progress, timings)
            selection = select(maker, prepared, drafts.plan, loaded.scratch)
            artifacts = describe_build(maker, selection)
            result = drafts.finish(artifacts)
            # Last, so that on a full disk it is the cache that goes without.
            warnings = store(drafts.plan, artifacts, timings) if store else ()
    return dataclasses.replace(result, warnings=(*result.warnings, *warnings))


# 1. Load


@dataclass(frozen=True)
class Loaded:
    """A model, and what the later steps need beside it."""

    model: Model
    options: BuildOptions
    kernels: Sequence[Kernel]
    scratch: Callable[[], Path]  # returns a temporary folder
    progress: Progress


@contextmanager
def load(
    path: Path, options: BuildOptions, kernels: Sequence[Kernel], progress: Progress
) -> Iterator[Loaded]:
    """Opens a model with only the wanted outputs. Its weights are readable until the block ends."""
    with open_model(path, options.outputs) as model, scratch_folder() as scratch:
        yield Loaded(model, options, kernels, scratch, progress)


# 2. Prepare


def prepare(
    loaded: Loaded,
    fusions: Sequence[str],
    built: Record | None = None,
    measure_opt_only: bool = False,
) -> Prepared:
    """Works out the profiles, and then repairs, adds LoRA branches, converts and fuses.

    With `built`, the model is repaired and converted just as it was for that engine.
    """
    options, kernels = loaded.options, loaded.kernels
    profiles, feeds = _profiles_and_feeds(loaded, built)
    repaired, without_lora = _repair_and_branch(
        loaded, fusions, built.profiles if built else profiles
    )
    unchecked = _profiles_without_inputs(profiles, feeds)
    profiles, feeds = with_factors(repaired.model.proto, profiles, feeds)
    converted, warnings = _convert(loaded, repaired, profiles, feeds, built, measure_opt_only)

    def in_standard_onnx(model: Model) -> Model:
        return write_out_calls(graph_passes.expand(model), [kernel.fusion for kernel in kernels])

    reference = original = in_standard_onnx(converted.model)
    if converted.model is not repaired.reference:
        reference = in_standard_onnx(repaired.reference)
    if set(fusions).issuperset(FUSIONS):  # `all` keeps what the model came fused with
        fusions = (*fusions, *sorted(carried_fusions(repaired.model).difference(fusions)))
    as_built = built.fusions.lossy if built else ()
    shrink = shrink_for(options.full_check, bool(repaired.needs_profile))
    screen = LossyScreen(options, profiles, feeds, loaded.progress, shrink, as_built)
    fused, expanded, report, cache_warnings = fuse_and_expand(
        converted.model, fusions, kernels, options, screen, loaded.progress
    )
    return Prepared(
        reference=reference,
        without_lora=without_lora and in_standard_onnx(without_lora),
        converted=converted,
        original=original,
        fused=fused,
        expanded=expanded,
        options=options,
        kernels=kernels,
        profiles=profiles,
        feeds=feeds,
        fusions=tuple(fusions),
        screen=screen,
        report=report,
        repairs=repaired.repairs,
        unrepaired=repaired.unrepaired,
        needs_profile=repaired.needs_profile,
        warnings=(*warnings, *unchecked),
        cache_warnings=cache_warnings,
    )


def _profiles_and_feeds(
    loaded: Loaded, built: Record | None = None
) -> tuple[tuple[Profile, ...], list[Tensors]]:
    options, inputs = loaded.options, own_inputs(loaded.model.proto)
    if built is None:
        profiles, feeds = settle_inputs(
            inputs, options.requested_profiles, options.inputs, bool(options.profiles)
        )
    else:
        profiles, feeds = profiles_within(built, inputs, options)
    caveats.require_repaired_for(loaded.model.proto, envelope(profiles))
    return profiles, feeds


def _profiles_without_inputs(profiles: Sequence[Profile], feeds: Sequence[Tensors]) -> list[str]:
    """Warns of each profile that the checks will miss, since they run only the user's inputs."""
    return [
        f"Profile {number} ({profile}) holds none of --inputs, so nothing is checked or measured "
        "at its shapes. Add inputs for it."
        for number, profile in enumerate(profiles)
        if feeds and not any(map(profile.holds_feed, feeds))
    ]


def _repair_and_branch(
    loaded: Loaded, fusions: Sequence[str], profiles: Sequence[Profile]
) -> tuple[Repaired, Model | None]:
    """Repairs the model, and adds LoRA branches if asked. Then it is also returned without them."""
    options, shapes = loaded.options, envelope(profiles) if profiles else None
    repaired = repair_for_tensorrt(
        loaded.model,
        (shapes.min, shapes.max) if shapes else None,
        user_ops=[kernel.fusion for kernel in loaded.kernels if kernel.name in fusions],
    )
    if options.lora_rank is None:
        return repaired, None
    user_ops = [kernel.fusion for kernel in loaded.kernels]
    branched = add_branches(repaired.model, options.lora_rank, options.lora_layers, user_ops)
    return dataclasses.replace(repaired, model=branched.model), branched.base


def _convert(
    loaded: Loaded,
    repaired: Repaired,
    profiles: Sequence[Profile],
    feeds: Sequence[Tensors],
    built: Record | None = None,
    measure_opt_only: bool = False,
) -> tuple[Converted, tuple[str, ...]]:
    """Returns the converted model, and the warnings so far. Only `fuse` may have no profile."""

    def cannot_measure(model: Model, probes: Collection[str]) -> NoReturn:
        raise NotMeasured(_NO_SHAPES)

    if measure_opt_only:
        profiles = [Profile(each.opt, each.opt, each.opt) for each in profiles]
    shrink = shrink_for(loaded.options.full_check, bool(repaired.needs_profile))
    of_measuring: list[str] = []
    measure = measurer(profiles, feeds, shrink, of_measuring.append) if profiles else cannot_measure
    precision, earlier = loaded.options.precision, built.precision if built else None
    user_ops = [kernel.fusion for kernel in loaded.kernels]
    if precision == "fp8":
        loaded.progress("Quantizing to FP8", None)
        converted = convert_to_fp8(
            repaired.model, earlier or measure, loaded.scratch, user_ops, bool(feeds)
        )
    else:
        target = FORMATS[precision] if precision else None
        activations = earlier.out_of_range if earlier else measure
        converted = convert(repaired.model, target, activations, loaded.scratch, user_ops)
    warnings = (
        *caveats.conversion_warnings(loaded.model.proto),
        *repaired.warnings,
        *repaired.unrepaired_warnings,
        *converted.warnings,
        *each_once(of_measuring),
    )
    return converted, warnings


# 3. Check, and 4. Build


def checker_for(prepared: Prepared, progress: Progress) -> Checker:
    options = prepared.options
    return Checker(prepared, Tolerance(options.rtol, options.atol), progress, options.check)


class EngineMaker:
    """Makes checked engines of one model, one for each choice of fusions.

    Each build adds to `timing_cache`, so later ones are quicker and pick the same tactics.
    """

    def __init__(
        self, backend: Backend, prepared: Prepared, progress: Progress, timing_cache: bytes = b""
    ) -> None:
        self.backend = backend
        self.progress = HeadedProgress(progress)
        self.checker = checker_for(prepared, self.progress)
        self.timing_cache = timing_cache

    def make(self, prepared: Prepared, plan: Path) -> CheckedEngine:
        """Checks the rewrite, builds it into `plan`, and checks that."""
        job = (self.backend, prepared, self.timing_cache, plan, self.progress)
        # Checks can take minutes, so a build that is likely to fail goes before them.
        built = build_plan(*job) if is_likely_to_fail(*job) else None
        before = [self.checker.graph(prepared), self.checker.sites(prepared)]
        require_no_failure([*before, Check("engine", "not run", "no engine was built")])
        built = built or build_plan(*job)
        self.timing_cache = built.timing_cache
        has_host_code = prepared.options.version_compatible
        lossy = prepared.report.lossy
        checks = (*before, self.checker.engine(self.backend, plan, has_host_code, lossy))
        require_no_failure(checks)
        return CheckedEngine(plan, prepared, built, checks)

    def warnings(self, made: CheckedEngine) -> tuple[str, ...]:
        return each_once(made.prepared.warnings, self.checker.warnings, made.built.warnings)


# 5. Select


def select(
    maker: EngineMaker, prepared: Prepared, plan: Path, scratch: Callable[[], Path]
) -> Selection:
    """Builds `plan`. With `--fusions auto`, it is the fastest of several candidates."""
    options = prepared.options
    is_timed = "auto" in options.fusions and maker.backend.compares_engines
    if is_timed and (space := search_space(prepared)).kinds:
        selection = fastest_engine(maker, prepared, space, options.max_builds, scratch())
        shutil.copyfile(selection.made.plan, plan)
        return selection
    return Selection(maker.make(prepared, plan))


# 6. Write


def describe_build(maker: EngineMaker, selection: Selection) -> BuildArtifacts:
    """Gathers all that is written beside the plan."""
    made, prepared = selection.made, selection.made.prepared
    asked_for = starting_fusions(prepared.options.fusions, prepared.kernels)
    result = BuildResult(
        prepared.report,
        maker.warnings(made),
        made.checks,
        made.plan,
        maker.backend.name,
        tuple(made.built.plugin_layers),
        selection.candidates,
        conversion=prepared.converted.conversion,
        repairs=prepared.repairs,
        unfused=explain_unfused(
            prepared.fused, prepared.report, asked_for, was_timed=bool(selection.candidates)
        ),
    )
    record = new_record(result, made.built, prepared.options, prepared.profiles, prepared.fusions)
    record = dataclasses.replace(record, lora=layout_of(prepared.fused.proto))
    return BuildArtifacts(result, record, maker.timing_cache)


# The commands that run only some of the steps


def fuse_model(
    model: Path, output: Path, report: Path | None, options: BuildOptions, progress: Progress
) -> FuseResult:
    """Runs `fuse`: load, prepare, check a conversion, and write the fused model."""
    kernels = load_kernels(options.kernels)
    fusions = select_fusions(options.fusions, kernels)
    written = [output, beside(output, ".data")]
    if report is not None:
        if report.resolve() in (path.resolve() for path in written):
            raise InputError(f"Cannot write the report to {report}: the fused model goes there.")
        written.append(report)

    with load(model, options, kernels, progress) as loaded, staged_files() as stage:
        protect_inputs(written, model, options.input_files)
        has_shapes = bool(options.requested_profiles or options.inputs)
        if options.precision and (has_shapes or _is_static(loaded.model)):
            fused, result = _fuse_and_check(loaded, fusions)
        else:
            fused, result = _fuse_unchecked(loaded, fusions, has_shapes)
        result = dataclasses.replace(result, unfused=explain_unfused(fused, result.report, fusions))
        stage_model(stored_like(loaded.model, fused), output, stage)
        if report is not None:
            stage(report).write_text(json.dumps(result.report.to_dict(), indent=2) + "\n")
    return result


def _is_static(model: Model) -> bool:
    return not any(i.is_dynamic for i in own_inputs(model.proto))


def _fuse_and_check(loaded: Loaded, fusions: Sequence[str]) -> tuple[Model, FuseResult]:
    """Compares a conversion with FP32 now, since the written model has no FP32 form."""
    prepared = prepare(loaded, fusions)
    checker = checker_for(prepared, loaded.progress)
    fused, conversion = prepared.fused, prepared.converted.conversion
    verdict = caveats.note_conversion(fused.proto, checker.graph(prepared)) if conversion else ()
    warnings = each_once(
        prepared.warnings,
        caveats.note_profile(fused.proto, prepared.profiles, prepared.needs_profile),
        checker.warnings,
        verdict,
        prepared.cache_warnings,
    )
    result = FuseResult(prepared.report, warnings, conversion=conversion, repairs=prepared.repairs)
    return fused, result


def _fuse_unchecked(
    loaded: Loaded, fusions: Sequence[str], has_shapes: bool
) -> tuple[Model, FuseResult]:
    """Rewrites a model with no form to compare with. Only lossy sites make it run the model."""
    profiles = _profiles_and_feeds(loaded)[0] if has_shapes else ()
    repaired = _repair_and_branch(loaded, fusions, profiles)[0]
    profiles = with_factors(repaired.model.proto, profiles, [])[0]
    converted, warnings = _convert(loaded, repaired, profiles, [])
    fused, sites = apply_fusions(converted.model, fusions, loaded.kernels)
    if any(map(is_lossy, plugin_nodes(fused))):
        can_run = has_shapes or _is_static(loaded.model)
        runs, feeds = _profiles_and_feeds(loaded) if can_run else ((), [])
        runs, feeds = with_factors(fused.proto, runs, feeds)
        shrink = shrink_for(loaded.options.full_check, bool(repaired.needs_profile))
        screen = LossyScreen(loaded.options, runs, feeds, loaded.progress, shrink)
        fused, sites = screen(fused, sites, fusions)
    conversion, not_run = converted.conversion, Check("graph", "not run", _NO_SHAPES)
    warnings = each_once(
        warnings,
        caveats.note_profile(fused.proto, profiles, repaired.needs_profile),
        caveats.note_conversion(fused.proto, not_run) if conversion else (),
        embed_code(fused, loaded.kernels, loaded.options.cache),
    )
    return fused, FuseResult(sites, warnings, conversion=conversion, repairs=repaired.repairs)


def check_model(
    model: Path,
    engine: Path | None,
    built: Record | None,
    options: BuildOptions,
    allow_host_code: bool,
    progress: Progress,
) -> CheckResult:
    """Runs `check`: load, prepare and check. `built` is the engine's record, if it has one."""
    kernels = load_kernels(options.kernels)
    progress("Fusing", None)
    with load(model, options, kernels, progress) as loaded:
        prepared = prepare(loaded, select_fusions(options.fusions, kernels), built)
        if built and built.bindings:
            require_bindings_of(prepared.original, built.bindings)
        caveats.require_sound_conversion(loaded.model.proto)
        checker = checker_for(prepared, progress)
        checks = [checker.graph(prepared), checker.sites(prepared)]
        if engine is None:
            checks.append(Check("engine", "not run", "no engine was given"))
        else:
            lossy = built.fusions.lossy if built else prepared.report.lossy
            checks.append(checker.engine(plan_backend(engine), engine, allow_host_code, lossy))
    require_no_failure(checks)
    if all(c.status == "not run" for c in checks):
        raise InputError(f"Nothing can be checked: {checks[0].detail}.")
    return CheckResult(
        prepared.report,
        each_once(prepared.warnings, checker.warnings, prepared.cache_warnings),
        tuple(checks),
        conversion=prepared.converted.conversion,
        repairs=prepared.repairs,
    )


def compare_with_stock(
    model: Path, written: Sequence[Path], options: BuildOptions, progress: Progress
) -> BuildArtifacts:
    """Runs `bench engine`: times the fused engine against the stock one, and keeps neither plan.

    `written` are the files that the caller will write.
    """
    kernels = load_kernels(options.kernels)
    fusions = select_fusions(options.fusions, kernels)
    backend = select_backend(options.backend)
    require_supported(backend, options)
    progress("Fusing", None)
    with load(model, options, kernels, progress) as loaded:
        protect_inputs(written, model, options.input_files)
        if obstacle := backend.why_no_run():
            raise InputError(f"Cannot time an engine: {obstacle}.")
        prepared = prepare(loaded, fusions, measure_opt_only=not options.check)
        if not (kinds := kinds_with_sites(prepared)):
            raise InputError(
                "Nothing is fused that the stock engine can do without, so there is nothing to "
                "compare. `trt-fuse fuse` says why a site is not."
            )
        maker = EngineMaker(backend, prepared, progress)
        selection = fastest_engine(maker, prepared, SearchSpace(kinds), 2, loaded.scratch())
        return describe_build(maker, selection)
