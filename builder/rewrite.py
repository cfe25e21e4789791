"""Runs the graph passes from file to file."""

import json
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from trt_fuse import graph_passes
from trt_fuse.builder.checks.baseline import Baseline, NoBaseline
from trt_fuse.builder.embed_code import embed_code
from trt_fuse.builder.open_model import load_with_outputs, scratch_folder
from trt_fuse.builder.paths import StrPath, as_paths, beside, protect_inputs
from trt_fuse.builder.precision.convert import Converted, convert
from trt_fuse.builder.precision.formats import select_format
from trt_fuse.builder.prepare import (
    Precision,
    ShapeSpecs,
    apply_fusions,
    convert_within,
    settle_inputs,
)
from trt_fuse.builder.request import select_outputs
from trt_fuse.builder.results import FuseResult
from trt_fuse.builder.shapes import ShapeSpec
from trt_fuse.builder.signature import model_inputs
from trt_fuse.builder.user_kernels.kernel import Kernel
from trt_fuse.builder.user_kernels.loading import load_kernels
from trt_fuse.errors import InputError
from trt_fuse.files import staged_files
from trt_fuse.graph_passes import FUSIONS
from trt_fuse.graph_passes.fusing import CHOICES
from trt_fuse.graph_passes.model_io import Model, load_model, save_model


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
) -> FuseResult:
    """Writes `model` to `output` with plugin nodes, and the report as JSON to `report`.

    `outputs` names those of the model's outputs to keep, by default all.
    The shapes and `inputs` are those on which `precision` measures the activations.
    `kernels` are files of your own, and `cache` is for the code that is compiled.
    """
    files = as_paths(kernels)
    own = load_kernels(files)
    names, target_format = select_fusions(fusions, own), select_format(precision)
    shapes = (min_shapes, opt_shapes, max_shapes)
    if target_format is None and (any(shapes) or inputs is not None):
        raise InputError(
            "Only --precision has a use for shapes or --inputs. Pass it, or drop them."
        )
    source, target = Path(model), Path(output)
    loaded = load_with_outputs(source, select_outputs(outputs))
    written = [target, beside(target, ".data")]
    if report is not None:
        if Path(report).resolve() in (path.resolve() for path in written):
            raise InputError(f"Cannot write the report to {report}: the fused model goes there.")
        written.append(Path(report))
    protect_inputs(written, source, files if inputs is None else [*files, Path(inputs)])

    repaired, warnings = graph_passes.repair(loaded)
    with scratch_folder() as scratch, staged_files() as stage:
        converted = _convert(repaired, Precision(target_format, scratch), shapes, inputs, own)
        fused, sites = apply_fusions(converted.model, names, own)
        uncached = embed_code(fused, own, cache)
        if report is not None:
            stage(Path(report)).write_text(json.dumps(sites.to_dict(), indent=2) + "\n")
        save_model(fused, target)
    all_warnings = (*warnings, *converted.warnings, *uncached)
    return FuseResult(sites, all_warnings, conversion=converted.conversion)


def _convert(
    model: Model,
    precision: Precision,
    shapes: ShapeSpecs,
    inputs: StrPath | None,
    kernels: Sequence[Kernel],
) -> Converted:
    """Unlike a build, a rewrite can do without shapes."""
    if precision.target is None:
        return Converted(model)
    if any(shapes) or inputs or not any(i.is_dynamic for i in model_inputs(model.proto.graph)):
        return convert_within(model, precision, *settle_inputs(model, shapes, inputs), kernels)

    def cannot_run(observed: Model, probes: Collection[str]) -> Baseline:
        raise NoBaseline("the model's shapes are dynamic; pass --opt-shapes or --inputs")

    return convert(
        model, precision.target, cannot_run, precision.scratch, [k.fusion for k in kernels]
    )


def expand(model: StrPath, output: StrPath) -> None:
    """Writes `model` to `output` with each plugin node replaced by standard ONNX."""
    source, target = Path(model), Path(output)
    loaded = load_model(source)
    protect_inputs([target, beside(target, ".data")], source)
    save_model(graph_passes.expand(loaded), target)


def select_fusions(fusions: str | Iterable[str], kernels: Sequence[Kernel] = ()) -> tuple[str, ...]:
    """Reads "none", "a,b" or a list of names. One of them may be "all"."""
    names = [name.strip() for name in (fusions.split(",") if isinstance(fusions, str) else fusions)]
    if names == ["none"]:
        return ()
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
