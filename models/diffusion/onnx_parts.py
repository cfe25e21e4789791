"""Gets each part of a pipeline as an ONNX model, with inputs to check it on."""

import dataclasses
import functools
import gc
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from trt_fuse.builder.common.child import ChildFailed, Progress, run_in_child
from trt_fuse.builder.common.signature import Tensors
from trt_fuse.builder.options import BuildOptions
from trt_fuse.errors import TrtFuseError
from trt_fuse.models.diffusion.manifest import Entry
from trt_fuse.models.diffusion.parts.base import Part
from trt_fuse.models.diffusion.sizes import Sizes
from trt_fuse.models.diffusion.source import Source
from trt_fuse.models.diffusion.weight_types import Types, choose_types


@dataclass(frozen=True)
class OnnxPart:
    path: Path
    entry: Entry
    precision: str | None  # what its build converts it to
    warnings: tuple[str, ...]
    feeds: Sequence[Tensors] = ()  # what the pipeline gave it


def onnx_parts(
    source: Source, sizes: Sizes, options: BuildOptions, scratch: Path, progress: Progress
) -> dict[str, OnnxPart]:
    """Exports into a folder of `scratch` for each part, unless the source is ONNX already."""
    types = {part: choose_types(source, part, options.precision) for part in source.parts}
    if source.is_onnx:
        return {
            part.name: OnnxPart(source.onnx_file(part), Entry(), own.precision, own.warnings)
            for part, own in types.items()
        }
    phases = ["Loading PyTorch"]

    def report(phase: str, fraction: float | None) -> None:
        phases.append(phase)
        progress(phase, fraction)

    # A conversion measures the model's values, so it needs inputs too.
    records = options.check or options.precision is not None
    try:
        # In a process of its own, whose memory is free again before the builds need it.
        job = functools.partial(_export_all, source, sizes, types, scratch, records)
        return run_in_child(job, report)
    except ChildFailed as error:
        raise TrtFuseError(
            f"Cannot export {source.folder} ({phases[-1]}): {error}\n"
            "Free some memory and disk space, or pass a folder that is already ONNX."
        ) from error


def _export_all(
    source: Source,
    sizes: Sizes,
    types: Mapping[Part, Types],
    scratch: Path,
    records: bool,
    progress: Progress,
) -> dict[str, OnnxPart]:
    from trt_fuse.models.diffusion.export import export_part

    parts = {}
    for part, own in types.items():
        progress(f"{part.name}: Exporting to ONNX", None)
        path = scratch / part.name / "model.onnx"
        path.parent.mkdir()
        entry = Entry.of(source, part, export_part(source, part, sizes, own.export, path))
        parts[part.name] = OnnxPart(path, entry, own.precision, own.warnings)
        gc.collect()  # the exporter's graphs hold the weights in cycles
    if not records:
        return parts
    progress("Running the pipeline to record its inputs", None)
    feeds, why_none = _recorded(source, sizes, types)
    exports = {part: parts[part.name].path for part, own in types.items() if own.precision == "fp8"}
    if exports and feeds:
        from trt_fuse.models.diffusion.calibration import calibrate

        progress("Running the pipeline to calibrate FP8", None)
        calibrate(source, sizes, {part: own.export for part, own in types.items()}, exports)
    feeds |= dict.fromkeys(source.controlnets, feeds.get(source.family.denoiser.name, []))
    warning = f"Its inputs for the checks are generated, since the pipeline {why_none}"
    return {
        name: dataclasses.replace(part, feeds=feeds[name])
        if feeds.get(name)
        else dataclasses.replace(part, warnings=(*part.warnings, warning))
        for name, part in parts.items()
    }


def _recorded(
    source: Source, sizes: Sizes, types: Mapping[Part, Types]
) -> tuple[dict[str, list[Tensors]], str]:
    """Returns the feeds, and the reason to give for a part that has none."""
    from trt_fuse.models.diffusion.recording import record_inputs

    try:
        feeds = record_inputs(source, sizes, {part: own.export for part, own in types.items()})
    except Exception as error:  # an inpainting model, for instance, needs more than a prompt
        return {}, f"doesn't run on a prompt alone ({type(error).__name__}: {error})."
    return feeds, "didn't call it."
