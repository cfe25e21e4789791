"""A prepared model, in each of the forms that the checks and TensorRT need."""

import dataclasses
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from trt_fuse import graph_passes
from trt_fuse.builder.artifacts.caveats import graph_failure
from trt_fuse.builder.common.check_result import Check, CheckError
from trt_fuse.builder.common.child import Progress, no_progress
from trt_fuse.builder.common.profile import Profile
from trt_fuse.builder.common.signature import Tensors
from trt_fuse.builder.kernels.embed_code import embed_code
from trt_fuse.builder.kernels.kernel import Kernel
from trt_fuse.builder.options import BuildOptions
from trt_fuse.builder.rewrite.fusions import apply_fusions
from trt_fuse.builder.trt.build_plan import PlanInfo
from trt_fuse.errors import InputError
from trt_fuse.graph_passes import Report
from trt_fuse.graph_passes.fusing import carried_fusions
from trt_fuse.graph_passes.io.model_io import Model
from trt_fuse.graph_passes.pointwise import fusion as pointwise
from trt_fuse.graph_passes.precision.convert import Converted
from trt_fuse.graph_passes.report import Repair, Unrepaired

# Given a fused model and the fusions, takes out the lossy sites that must stay exact.
Screen = Callable[[Model, Report, Collection[str]], tuple[Model, Report]]


@dataclass(frozen=True, kw_only=True)
class Prepared:
    """The result of `steps.prepare`. The models are listed in the order that they are made."""

    # The user's model in standard ONNX and its own precision, repaired only to be valid.
    # It is the same object as `original` if nothing else was repaired or converted.
    reference: Model
    without_lora: Model | None = None  # repaired, if it was then given LoRA branches
    converted: Converted  # repaired, and in the chosen precision: what the fusions start from
    original: Model  # the same in standard ONNX, even if the model came fused
    fused: Model  # with plugin nodes, and the code of its CompiledKernel nodes
    expanded: Model  # with each plugin node written in standard ONNX again

    options: BuildOptions
    kernels: Sequence[Kernel]
    profiles: tuple[Profile, ...]
    feeds: list[Tensors]  # the user's own inputs, if any
    fusions: tuple[str, ...]
    screen: Screen

    report: Report
    repairs: tuple[Repair, ...]
    unrepaired: tuple[Unrepaired, ...]
    needs_profile: tuple[Repair, ...]  # those of `repairs` that may be wrong at other shapes
    warnings: tuple[str, ...]
    cache_warnings: tuple[str, ...]  # kept apart, since a cached build must not repeat them

    @property
    def profile(self) -> Profile:
        """The first optimization profile, at whose opt shapes engines are timed."""
        return self.profiles[0]

    def with_fusions(self, fusions: tuple[str, ...]) -> "Prepared":
        """Returns the same model with another choice of fusions."""
        model = self.converted.model
        fused, expanded, report, _ = fuse_and_expand(
            model, fusions, self.kernels, self.options, self.screen
        )
        if not report.lossy:  # what was learned about the lossy sites still holds
            lossy = tuple(dataclasses.replace(site, fused=False) for site in self.report.lossy)
            exact = [site for site in self.report.skipped if site.code in ("error", "gpu")]
            report = Report(report.fused, tuple(dict.fromkeys([*report.skipped, *exact])), lossy)
        return dataclasses.replace(
            self, fusions=fusions, fused=fused, expanded=expanded, report=report
        )


@dataclass(frozen=True)
class CheckedEngine:
    """A plan that was built from `prepared`, and that no check failed."""

    plan: Path
    prepared: Prepared
    built: PlanInfo
    checks: tuple[Check, ...]


def fuse_and_expand(
    model: Model,
    fusions: Collection[str],
    kernels: Sequence[Kernel],
    options: BuildOptions,
    screen: Screen,
    progress: Progress = no_progress,
) -> tuple[Model, Model, Report, tuple[str, ...]]:
    """Returns the fused model, its form in standard ONNX, the sites, and the cache's warnings."""
    implied = [pointwise.NEEDED] * (pointwise.NAME in fusions)
    if carried_fusions(model).difference(fusions, implied):  # it came fused with others
        model = graph_passes.expand(model)
    fused, report = screen(*apply_fusions(model, fusions, kernels), fusions)
    try:
        expanded = graph_passes.expand(fused)
    except InputError as error:  # the original has expanded, so the fault is not the user's
        detail = f"the rewritten model is invalid: {error}".rstrip(".")
        raise CheckError(graph_failure(detail)) from error
    portable = options.hardware_compatible
    warnings = embed_code(fused, kernels, options.cache, progress, portable=portable)
    return fused, expanded, report, warnings
