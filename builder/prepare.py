"""The steps that `build` and `check` share: settle the shapes, repair, convert, fuse."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from trt_fuse import graph_passes
from trt_fuse.builder.artifacts.caveats import (
    conversion_warnings,
    graph_failure,
    require_repaired_for,
)
from trt_fuse.builder.checks.baseline import measurer
from trt_fuse.builder.checks.user_inputs import read_inputs
from trt_fuse.builder.common.check_result import CheckError
from trt_fuse.builder.common.child import Progress, no_progress
from trt_fuse.builder.common.paths import StrPath
from trt_fuse.builder.common.profile import Profile, profile_around, require_within, resolve_profile
from trt_fuse.builder.common.shapes import ShapeSpec
from trt_fuse.builder.common.signature import Tensors, model_inputs
from trt_fuse.builder.kernels.embed_code import embed_code
from trt_fuse.builder.kernels.kernel import Kernel
from trt_fuse.errors import InputError
from trt_fuse.graph_passes import FUSIONS, Report
from trt_fuse.graph_passes.fusing import CHOICES, carried_fusions
from trt_fuse.graph_passes.io.model_io import Model
from trt_fuse.graph_passes.pointwise import fusion as pointwise
from trt_fuse.graph_passes.precision.convert import Converted, convert
from trt_fuse.graph_passes.precision.formats import Format
from trt_fuse.graph_passes.repairs.driver import repair_for_tensorrt
from trt_fuse.graph_passes.report import Repair, Unrepaired
from trt_fuse.graph_passes.user_ops.calls import write_out_calls

ShapeSpecs = tuple[ShapeSpec | None, ShapeSpec | None, ShapeSpec | None]  # min, opt, max


@dataclass(frozen=True)
class Precision:
    """How to convert a model."""

    target: Format | None
    scratch: Callable[[], Path]  # gives a folder for the converted weights
    out_of_range: Collection[str] | None = None  # None has the activations measured
    opt_shapes_only: bool = False


@dataclass(frozen=True)
class Prepared:
    converted: Converted  # what the fusions start from: repaired, and in the chosen precision
    original: Model  # that, in standard ONNX even if it came fused
    fusions: tuple[str, ...]
    fused: Model  # with the code of its CompiledKernel nodes
    expanded: Model
    report: Report
    warnings: tuple[str, ...]
    profile: Profile
    feeds: list[Tensors]  # the user's own inputs, if any
    kernels: Sequence[Kernel] = ()
    cache: bool = True
    uncached: tuple[str, ...] = ()  # the cache's warnings, which a stored build must not repeat
    _: dataclasses.KW_ONLY
    # The user's model in standard ONNX and its own precision, repaired only to be valid.
    # It is the same object as `original` if nothing else was repaired or converted.
    reference: Model
    repairs: tuple[Repair, ...] = ()
    unrepaired: tuple[Unrepaired, ...] = ()
    needs_profile: tuple[Repair, ...] = ()  # those of `repairs` that may be wrong at other shapes

    def with_fusions(self, fusions: tuple[str, ...]) -> "Prepared":
        fused, expanded, report, _ = _fuse(self.converted.model, fusions, self.kernels, self.cache)
        return dataclasses.replace(
            self, fusions=fusions, fused=fused, expanded=expanded, report=report
        )


def prepare(
    model: Model,
    fusions: Sequence[str],
    shapes: ShapeSpecs,
    inputs: StrPath | None,
    precision: Precision | None = None,
    kernels: Sequence[Kernel] = (),
    cache: bool = True,
    progress: Progress = no_progress,
    repair_for: Profile | None = None,
) -> Prepared:
    """Repairs, converts and fuses `model`.

    Of `kernels`, those apply that `fusions` names. `cache` is for compiled code. The repairs may
    rely on `repair_for`, which is by default the profile of `shapes` and `inputs`.
    """
    profile, feeds = settle_inputs(model, shapes, inputs)
    repair_for = repair_for or profile
    mended = repair_for_tensorrt(model, (repair_for.min, repair_for.max))
    repaired = mended.model
    warnings = (*conversion_warnings(model.proto), *mended.warnings, *mended.unrepaired_warnings)
    converted = Converted(repaired)
    if precision is not None:
        converted = convert_within(repaired, precision, profile, feeds, kernels)
    original = write_out_calls(graph_passes.expand(converted.model), [k.fusion for k in kernels])
    reference = original
    if converted.model is not mended.reference:
        reference = write_out_calls(
            graph_passes.expand(mended.reference), [k.fusion for k in kernels]
        )
    if set(fusions).issuperset(FUSIONS):  # `all` keeps what the model came fused with
        fusions = (*fusions, *sorted(carried_fusions(repaired).difference(fusions)))
    fused, expanded, report, uncached = _fuse(converted.model, fusions, kernels, cache, progress)
    all_warnings = (*warnings, *converted.warnings)
    return Prepared(
        converted,
        original,
        tuple(fusions),
        fused,
        expanded,
        report,
        all_warnings,
        profile,
        feeds,
        kernels,
        cache,
        uncached,
        reference=reference,
        repairs=mended.repairs,
        unrepaired=mended.unrepaired,
        needs_profile=mended.needs_profile,
    )


def settle_inputs(
    model: Model, shapes: ShapeSpecs, inputs: StrPath | None
) -> tuple[Profile, list[Tensors]]:
    """Returns the profile, and the user's own inputs if there are any."""
    signature = model_inputs(model.proto.graph)
    feeds = [] if inputs is None else read_inputs(Path(inputs), signature)
    if feeds and not any(shapes):
        profile = profile_around(signature, feeds)
    else:
        profile = resolve_profile(signature, *shapes)
        require_within(profile, feeds)
    require_repaired_for(model.proto, profile)
    return profile, feeds


def convert_within(
    model: Model,
    precision: Precision,
    profile: Profile,
    feeds: Sequence[Tensors],
    kernels: Sequence[Kernel] = (),
) -> Converted:
    """Measures the activations on the inputs that the checks use."""
    if precision.opt_shapes_only:
        profile = Profile(profile.opt, profile.opt, profile.opt)
    measure = measurer(profile, feeds)
    activations = measure if precision.out_of_range is None else precision.out_of_range
    return convert(
        model, precision.target, activations, precision.scratch, [k.fusion for k in kernels]
    )


def apply_fusions(
    model: Model, fusions: Collection[str], kernels: Sequence[Kernel]
) -> tuple[Model, Report]:
    """A node that names a kernel's op and isn't fused is written in standard ops."""
    chosen = [kernel.fusion for kernel in kernels if kernel.name in fusions]
    others = [kernel.fusion for kernel in kernels if kernel.name not in fusions]
    fuse = functools.partial(graph_passes.fuse, extra=chosen) if chosen else graph_passes.fuse
    fused, report = fuse(write_out_calls(model, others), [n for n in CHOICES if n in fusions])
    return write_out_calls(fused, chosen), report


def _fuse(
    model: Model,
    fusions: Collection[str],
    kernels: Sequence[Kernel],
    cache: bool,
    progress: Progress = no_progress,
) -> tuple[Model, Model, Report, tuple[str, ...]]:
    implied = [pointwise.NEEDED] * (pointwise.NAME in fusions)
    if carried_fusions(model).difference(fusions, implied):  # it came fused with others
        model = graph_passes.expand(model)
    fused, report = apply_fusions(model, fusions, kernels)
    try:
        expanded = graph_passes.expand(fused)
    except InputError as error:  # the original has expanded, so the fault is not the user's
        detail = f"the rewritten model is invalid: {error}".rstrip(".")
        raise CheckError(graph_failure(detail)) from error
    return fused, expanded, report, embed_code(fused, kernels, cache, progress)
