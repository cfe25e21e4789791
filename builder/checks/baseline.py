"""Runs the original model once on each set of inputs, for all three checks to compare with."""

import dataclasses
from collections import ChainMap
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from trt_fuse.builder.checks.cases import Case, CaseRunner, NoBaseline, Shrink, run_case
from trt_fuse.builder.checks.compare import (
    ACCUMULATED,
    QUANTIZED,
    SMALLEST_ATOL,
    Comparison,
    Defaults,
)
from trt_fuse.builder.checks.flow import downstream, joined_into
from trt_fuse.builder.checks.reference import (
    Evaluator,
    LoadError,
    Results,
)
from trt_fuse.builder.checks.workload import Workload
from trt_fuse.builder.common.check_result import Check
from trt_fuse.builder.common.profile import Profile
from trt_fuse.builder.common.signature import Tensors, is_float
from trt_fuse.graph_passes.io.model_io import Model
from trt_fuse.graph_passes.io.proto_walk import model_nodes
from trt_fuse.graph_passes.ir import dtypes
from trt_fuse.graph_passes.ir.quantize_ops import QUANTIZE, TRT_QUANTIZE
from trt_fuse.graph_passes.precision.convert import Measure, NotMeasured
from trt_fuse.graph_passes.precision.fp8.calibration import noted_peaks
from trt_fuse.graph_passes.view import open_view

_MANY_VALUES = 16  # fewer may all be equal by chance, as the classes of a small batch are
_CROPPED = (
    "To save time, --precision measured the activations on a crop of --inputs, and the rest may "
    "hold larger values that would overflow or be clipped. Pass --full-check to measure them whole."
)


@dataclass(frozen=True)
class Baseline:
    cases: list[Case]
    outputs: list[str]
    precision: str  # the coarsest float type in the model
    is_random: bool
    quantization: str | None = None  # the coarsest type that activations are quantized to
    generated: bool = False  # the inputs aren't the user's
    # The outputs that would agree with nearly any model on these inputs, and what they hold.
    blank: Mapping[str, str] = dataclasses.field(default_factory=dict)
    varying: Collection[str] = ()  # the outputs that depend on the inputs' values
    # The tensors that were concatenated into each output. The cases hold them too.
    joined: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=dict)
    too_costly: Sequence[str] = ()  # the labels of the cases that didn't run at their own shapes
    # The largest of those, run on the start of the graph. It shows what only large shapes do.
    partial: Case | None = None

    @property
    def all_cases(self) -> list[Case]:
        return [*self.cases, self.partial] if self.partial else self.cases

    @property
    def scope(self) -> str:
        labels = [case.label for case in self.cases]
        scope = ", ".join(labels) if len(labels) <= 3 else f"{len(labels)} sets of inputs"
        if not self.too_costly:
            return scope
        if len(labels) > 3:
            scope += "".join([f", such as {label}" for label in labels if " reduced " in label][:1])
        note = f"{', '.join(self.too_costly[:3])}{' and others' * (len(self.too_costly) > 3)}"
        note += " need --full-check"
        if self.partial and self.partial.start:
            note += f"; {self.partial.start.share} ran at {self.partial.label}"
        return f"{scope} ({note})"

    @property
    def says_nothing(self) -> bool:
        """Whether every output that depends on the inputs is blank."""
        return bool(self.blank) and len(self.blank) == len(self.varying)

    @property
    def accumulated(self) -> Defaults:
        """The default rtol for a whole network's rounding, by the type that it computes in."""
        least = QUANTIZED.get(self.quantization or "", 0)
        return {name: max(rtol, least) for name, rtol in ACCUMULATED.items()}

    def compare_output(
        self, comparison: Comparison, what: str, actual: Results, case: Case, name: str
    ) -> None:
        """Compares one output, in which each concatenated part gets a tolerance of its own."""
        parts = [case.expected[part] for part in self.joined.get(name, ())]
        comparison.add(what, actual[name], case.expected[name], self.precision, joined=parts)

    def discounted(self, check: Check) -> Check:
        """Returns the verdict on the outputs, given that blank ones prove nothing."""
        if check.status == "failed" or not self.blank:
            return check
        if self.says_nothing:
            return Check(check.name, "not run", self.blank_note)
        return dataclasses.replace(check, detail=f"{check.detail}; {self.blank_note}")

    @property
    def blank_note(self) -> str:
        """Names the blank outputs, and the remedy."""
        named = [f"output {name!r} is {kind}" for name, kind in self.blank.items()]
        more = f" (and {len(named) - 2} more)" * (len(named) > 2)
        return (
            f"on the generated inputs {' and '.join(named[:2])}{more}, so a fault wouldn't show "
            "there; pass real --inputs"
        )


def run_baseline(
    original: Model,
    profiles: Sequence[Profile],
    user_feeds: Sequence[Tensors],
    probes: Iterable[str],
    in_order: bool = False,
    shrink: Shrink = "freely",
    with_partial: bool = False,
) -> Baseline:
    """Runs the model, at smaller shapes where the requested ones would take too long."""
    graph = original.proto.graph
    joined = joined_into(graph, (value.name for value in graph.output))
    probes = [*probes, *(name for parts in joined.values() for name in parts)]
    try:
        evaluate = Evaluator(original, probes, in_order=in_order, limit_loops=not user_feeds)
        runner = CaseRunner(original, evaluate, profiles, user_feeds)
        cases = runner.run(shrink)
        partial = runner.run_start(probes) if with_partial else None
    except LoadError as error:
        raise NoBaseline(f"ONNX Runtime can't load the original model: {error}") from error
    fed = downstream(graph, cases[0].feed)
    varying = [name for name in evaluate.outputs if name in fed]
    blank = {name: kind for name in varying if not user_feeds and (kind := blankness(name, cases))}
    return Baseline(
        cases,
        evaluate.outputs,
        evaluate.precision,
        evaluate.is_random,
        _quantization_of(original),
        generated=not user_feeds,
        blank=blank,
        varying=varying,
        joined=joined,
        too_costly=[request.label for request in runner.left_out],
        partial=partial,
    )


def measurer(
    profiles: Sequence[Profile],
    user_feeds: Sequence[Tensors],
    shrink: Shrink,
    warn: Callable[[str], None],
) -> Measure:
    """Returns a function that measures activations on the inputs that the checks use."""

    def measure(model: Model, probes: Collection[str]) -> list[Results]:
        try:
            baseline = run_baseline(
                model, profiles, user_feeds, probes, in_order=True, shrink=shrink, with_partial=True
            )
        except NoBaseline as error:
            raise NotMeasured(str(error)) from error
        if user_feeds and baseline.too_costly and not noted_peaks(model.proto):
            warn(_CROPPED)
        # A partial case takes what it lacks from a whole one.
        first = baseline.cases[0].expected
        return [ChainMap(case.expected, case.feed, first) for case in baseline.all_cases]  # type: ignore[arg-type]

    return measure


def rerun_baseline(baseline: Baseline, model: Model, probes: Collection[str]) -> Baseline:
    """Runs another form of the model, or gathers other tensors, on the same inputs."""
    evaluate = Evaluator(model, probes, limit_loops=baseline.generated)
    cases = [run_case(case, evaluate, probes) for case in baseline.cases]
    partial = baseline.partial and run_case(partial_on(model, baseline.partial), evaluate, probes)
    return dataclasses.replace(
        baseline, cases=cases, partial=partial, precision=evaluate.precision, joined={}
    )


def partial_on(model: Model, case: Case) -> Case:
    """Returns a partial case for another form of the model, whose tensors have other names."""
    return Case(case.label, case.feed, {}, Workload(model).start(case.shapes))


def blankness(name: str, cases: Sequence[Case]) -> str | None:
    """Describes a tensor whose values say nothing about the model. Returns None for others."""
    values = np.concatenate([case.expected[name].reshape(-1) for case in cases])
    finite = values[np.isfinite(values)]
    if not finite.size:
        return "all NaN or infinite" if values.size else "empty"
    low, high = float(finite.min()), float(finite.max())
    if max(-low, high) <= SMALLEST_ATOL and (is_float(values.dtype) or values.size > 1):
        return "all zero" if finite.size == values.size else "only zeros, NaNs or infinities"
    is_constant = high - low <= SMALLEST_ATOL and finite.size >= _MANY_VALUES
    return f"{high:g} throughout" if is_constant else None


def _quantization_of(model: Model) -> str | None:
    """Returns "int8" or "float8" for a model that quantizes as it runs, and None for others."""
    if not any(node.op_type.endswith("QuantizeLinear") for node in model_nodes(model.proto)):
        return None
    nodes = [n for graph in open_view(model).walk() for n in graph.nodes if n.op in QUANTIZE]
    is_float8 = any(
        node.proto.op_type == TRT_QUANTIZE or "FLOAT" in dtypes.name(node.output.dtype)
        for node in nodes
    )
    return "float8" if is_float8 else "int8"
