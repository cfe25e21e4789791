"""Checks a model's rewrite, and an engine built from it."""

from collections.abc import Callable, Iterable
from pathlib import Path

from trt_fuse.builder.artifacts.bindings import require_bindings_of
from trt_fuse.builder.artifacts.caveats import require_sound_conversion
from trt_fuse.builder.artifacts.record import Origin, read_origin
from trt_fuse.builder.checks.checker import Checker
from trt_fuse.builder.checks.compare import Tolerance
from trt_fuse.builder.common.check_result import Check, require_no_failure
from trt_fuse.builder.common.child import Progress, no_progress
from trt_fuse.builder.common.open_model import open_model, scratch_folder
from trt_fuse.builder.common.paths import StrPath
from trt_fuse.builder.common.profile import Profile
from trt_fuse.builder.common.results import CheckResult, each_once
from trt_fuse.builder.common.shapes import ShapeSpec
from trt_fuse.builder.common.signature import model_inputs
from trt_fuse.builder.kernels.loading import load_kernels
from trt_fuse.builder.prepare import Precision, Prepared, ShapeSpecs, prepare
from trt_fuse.builder.request import select_outputs
from trt_fuse.builder.rewrite import select_fusions
from trt_fuse.errors import InputError
from trt_fuse.graph_passes.io.model_io import Model
from trt_fuse.graph_passes.precision.formats import select_format


def check(
    model: StrPath,
    engine: StrPath | None = None,
    *,
    min_shapes: ShapeSpec | None = None,
    opt_shapes: ShapeSpec | None = None,
    max_shapes: ShapeSpec | None = None,
    fusions: str | Iterable[str] | None = None,
    precision: str | None = None,
    outputs: str | Iterable[str] | None = None,
    inputs: StrPath | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    kernels: Iterable[StrPath] = (),
    cache: bool = True,
    progress: Progress = no_progress,
) -> CheckResult:
    """Runs every check that can run here. Raises CheckError if one fails.

    The shapes, fusions, precision and outputs default to those that `engine` was built with.
    `kernels` are files of your own, and `cache` is for the code that is compiled.
    """
    tolerance, own = Tolerance(rtol, atol), load_kernels(kernels)
    progress("Fusing", None)
    origin = None if engine is None else read_origin(Path(engine))
    kept = _outputs_for(origin, select_outputs(outputs))
    with open_model(Path(model), kept) as loaded, scratch_folder() as scratch:
        if fusions is None:
            fusions = "all" if origin is None or origin.fusions is None else origin.fusions
        names, shapes = select_fusions(fusions, own), (min_shapes, opt_shapes, max_shapes)
        conversion = _precision_for(origin, precision, scratch)

        built_for = None if origin is None else origin.profile

        def prepare_at(shapes: ShapeSpecs) -> Prepared:
            return prepare(
                loaded, names, shapes, inputs, conversion, own, cache, progress, built_for
            )

        if built_for is None:
            prepared = prepare_at(shapes)
        else:
            prepared = _prepare_within(built_for, loaded, shapes, prepare_at)
        if origin is not None and origin.bindings:
            require_bindings_of(prepared.original, origin.bindings)
        require_sound_conversion(loaded.proto)

        checker = Checker(prepared, tolerance, progress)
        checks = [checker.graph(prepared), checker.sites(prepared)]
        if engine is None or origin is None:
            checks.append(Check("engine", "not run", "no engine was given"))
        else:
            checks.append(checker.engine(origin.backend, Path(engine)))
    require_no_failure(checks)
    if all(c.status == "not run" for c in checks):
        raise InputError(f"Nothing can be checked: {checks[0].detail}.")
    return CheckResult(
        prepared.report,
        each_once(prepared.warnings, checker.warnings, prepared.uncached),
        tuple(checks),
        conversion=prepared.converted.conversion,
        repairs=prepared.repairs,
    )


def _outputs_for(origin: Origin | None, asked: tuple[str, ...] | None) -> tuple[str, ...] | None:
    if origin is None:
        return asked
    built = sorted(binding.name for binding in origin.bindings or () if not binding.is_input)
    if asked and built and list(asked) != built:
        raise InputError(
            f"The engine was built with the outputs {','.join(built)}. Leave --outputs out."
        )
    return asked or origin.outputs


def _precision_for(
    origin: Origin | None, precision: str | None, scratch: Callable[[], Path]
) -> Precision:
    """An engine is checked as it was converted, whatever today's inputs would have kept in FP32."""
    target = select_format(precision)
    if origin is None or origin.precision is None:
        return Precision(target, scratch)
    if precision not in (None, origin.precision):
        raise InputError(
            f"The engine was built with --precision {origin.precision}. Leave the option out."
        )
    return Precision(select_format(origin.precision), scratch, origin.out_of_range)


def _prepare_within(
    built_for: Profile,
    model: Model,
    shapes: ShapeSpecs,
    prepare_at: Callable[[ShapeSpecs], Prepared],
) -> Prepared:
    """An engine can't be blamed for inputs that it wasn't built for."""
    if not built_for.suits(model_inputs(model.proto.graph)):
        raise InputError(
            f"The engine was built for other inputs ({built_for}) than the model has. "
            "Pass the model that it was built from."
        )
    recorded = (built_for.min, built_for.opt, built_for.max)
    prepared = prepare_at(shapes if any(shapes) else recorded)
    if not (built_for.holds(prepared.profile.min) and built_for.holds(prepared.profile.max)):
        raise InputError(
            f"The shapes to check ({prepared.profile}) lie outside the profile of the engine "
            f"({built_for}). Pass shapes within it, or none."
        )
    return prepared
