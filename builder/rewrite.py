"""Runs the graph passes from file to file."""

import json
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import NoReturn

from trt_fuse import graph_passes
from trt_fuse.builder.artifacts.caveats import conversion_warnings, note_conversion, note_profile
from trt_fuse.builder.checks.checker import Checker
from trt_fuse.builder.checks.compare import Tolerance
from trt_fuse.builder.common.check_result import Check
from trt_fuse.builder.common.child import Progress, no_progress
from trt_fuse.builder.common.open_model import open_model, scratch_folder, stored_like
from trt_fuse.builder.common.paths import StrPath, as_paths, beside, protect_inputs
from trt_fuse.builder.common.profile import Profile
from trt_fuse.builder.common.results import FuseResult, each_once
from trt_fuse.builder.common.shapes import ShapeSpec
from trt_fuse.builder.common.signature import model_inputs
from trt_fuse.builder.kernels.embed_code import embed_code
from trt_fuse.builder.kernels.kernel import Kernel
from trt_fuse.builder.kernels.loading import load_kernels
from trt_fuse.builder.prepare import (
    Precision,
    Prepared,
    apply_fusions,
    prepare,
    settle_inputs,
)
from trt_fuse.builder.request import fusion_names, select_outputs
from trt_fuse.errors import InputError
from trt_fuse.files import staged_files
from trt_fuse.graph_passes import FUSIONS
from trt_fuse.graph_passes.fusing import CHOICES
from trt_fuse.graph_passes.io.model_io import Model, load_model, save_model, stage_model
from trt_fuse.graph_passes.precision.convert import NotMeasured, convert
from trt_fuse.graph_passes.precision.formats import select_format
from trt_fuse.graph_passes.repairs.driver import repair_for_tensorrt

_NO_SHAPES = "the model's shapes are dynamic; pass --opt-shapes or --inputs"


def fuse(
    model: StrPath,
    output: StrPath,
    *,
    fusions: str | Iterable[str] = "all",
    report: StrPath | None = None,
    precision: str | None = None,
    outputs: str | Iterable[str] | None = None,
    min_shapes: ShapeSpec | None = None,
    opt_shapes: ShapeSpec | None = None,
    max_shapes: ShapeSpec | None = None,
    inputs: StrPath | None = None,
    kernels: Iterable[StrPath] = (),
    cache: bool = True,
    check: bool = True,
    rtol: float | None = None,
    atol: float | None = None,
    progress: Progress = no_progress,
) -> FuseResult:
    """Writes `model` to `output` repaired and with plugin nodes, and the sites to `report`.

    `outputs` names those of the model's outputs to keep, by default all.
    Repairs may rely on the shapes, or those of `inputs`. On them, too, a conversion to `precision`
    is measured and, unless `check` is off, compared with FP32. If it fails, there is a warning.
    `kernels` are files of your own, and `cache` is for the code that is compiled.
    """
    files = as_paths(kernels)
    own = load_kernels(files)
    names, target_format = select_fusions(fusions, own), select_format(precision)
    shapes, tolerance = (min_shapes, opt_shapes, max_shapes), Tolerance(rtol, atol)
    source, target = Path(model), Path(output)
    kept, has_shapes = select_outputs(outputs), any(shapes) or inputs is not None
    written = [target, beside(target, ".data")]
    if report is not None:
        if Path(report).resolve() in (path.resolve() for path in written):
            raise InputError(f"Cannot write the report to {report}: the fused model goes there.")
        written.append(Path(report))

    with open_model(source, kept) as loaded, scratch_folder() as scratch, staged_files() as stage:
        protect_inputs(written, source, files if inputs is None else [*files, Path(inputs)])
        conversion = Precision(target_format, scratch)
        if target_format is not None and (has_shapes or _is_static(loaded)):
            prepared = prepare(loaded, names, shapes, inputs, conversion, own, cache, progress)
            fused, result = _checked(prepared, Checker(prepared, tolerance, progress, check))
        else:
            profile = settle_inputs(loaded, shapes, inputs)[0] if has_shapes else None
            fused, result = _unchecked(loaded, names, profile, conversion, own, cache)
        stage_model(stored_like(loaded, fused), target, stage)
        if report is not None:
            stage(Path(report)).write_text(json.dumps(result.report.to_dict(), indent=2) + "\n")
    return result


def _is_static(model: Model) -> bool:
    return not any(i.is_dynamic for i in model_inputs(model.proto.graph))


def _checked(prepared: Prepared, checker: Checker) -> tuple[Model, FuseResult]:
    """Compares a conversion with FP32 now, since the written model has no FP32 form."""
    fused, conversion = prepared.fused, prepared.converted.conversion
    verdict = note_conversion(fused.proto, checker.graph(prepared)) if conversion else ()
    warnings = each_once(
        prepared.warnings,
        note_profile(fused.proto, prepared.profile, prepared.needs_profile),
        checker.warnings,
        verdict,
        prepared.uncached,
    )
    result = FuseResult(prepared.report, warnings, conversion=conversion, repairs=prepared.repairs)
    return fused, result


def _unchecked(
    model: Model,
    fusions: Sequence[str],
    profile: Profile | None,
    precision: Precision,
    kernels: Sequence[Kernel],
    cache: bool,
) -> tuple[Model, FuseResult]:
    """Rewrites a model without running it, which needs no shapes."""

    def cannot_run(observed: Model, probes: Collection[str]) -> NoReturn:
        raise NotMeasured(_NO_SHAPES)

    repaired = repair_for_tensorrt(model, None if profile is None else (profile.min, profile.max))
    extra = [kernel.fusion for kernel in kernels]
    converted = convert(repaired.model, precision.target, cannot_run, precision.scratch, extra)
    fused, sites = apply_fusions(converted.model, fusions, kernels)
    not_run = Check("graph", "not run", _NO_SHAPES)
    warnings = each_once(
        conversion_warnings(model.proto),
        repaired.warnings,
        repaired.unrepaired_warnings,
        converted.warnings,
        note_profile(fused.proto, profile, repaired.needs_profile) if profile else (),
        note_conversion(fused.proto, not_run) if converted.conversion else (),
        embed_code(fused, kernels, cache),
    )
    conversion = converted.conversion
    return fused, FuseResult(sites, warnings, conversion=conversion, repairs=repaired.repairs)


def expand(model: StrPath, output: StrPath) -> None:
    """Writes `model` to `output` with each plugin node replaced by standard ONNX."""
    source, target = Path(model), Path(output)
    loaded = load_model(source)
    protect_inputs([target, beside(target, ".data")], source)
    save_model(graph_passes.expand(loaded), target)


def select_fusions(fusions: str | Iterable[str], kernels: Sequence[Kernel] = ()) -> tuple[str, ...]:
    """Reads "none", "a,b" or a list of names. One of them may be "all"."""
    names = fusion_names(fusions)
    if names == ["none"]:
        return ()
    if "none" in names:
        raise InputError("--fusions has none beside other names. Pass one or the other.")
    own = [kernel.name for kernel in kernels]
    known = (*CHOICES, *own)
    if unknown := [name for name in names if name not in (*known, "all")]:
        raise InputError(
            f"There is no fusion named {unknown[0]!r}. "
            f"Pass all, none, or some of: {','.join(known)}. "
            "For a kernel of your own, pass its file with --kernels."
        )
    if "all" in names:
        names += [*FUSIONS, *own]
    return tuple(name for name in known if name in names)
