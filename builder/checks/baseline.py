"""Runs the original model once on each set of inputs, for all three checks to compare with."""

import dataclasses
import math
import re
from collections import ChainMap
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from trt_fuse.builder.checks.compare import (
    ACCUMULATED,
    QUANTIZED,
    SMALLEST_ATOL,
    Comparison,
    Defaults,
)
from trt_fuse.builder.checks.flow import downstream, joined_into
from trt_fuse.builder.checks.generated_inputs import InputGenerator
from trt_fuse.builder.checks.reference import (
    EndlessLoop,
    EvaluationError,
    Evaluator,
    LoadError,
    Results,
)
from trt_fuse.builder.common.check_result import Check
from trt_fuse.builder.common.profile import Profile
from trt_fuse.builder.common.shapes import Shapes, spell_shapes
from trt_fuse.builder.common.signature import ModelInput, Tensors, is_float, model_inputs
from trt_fuse.errors import InputError
from trt_fuse.graph_passes.io.model_io import Model
from trt_fuse.graph_passes.io.proto_walk import model_nodes
from trt_fuse.graph_passes.ir import dtypes
from trt_fuse.graph_passes.ir.quantize_ops import QUANTIZE, TRT_QUANTIZE
from trt_fuse.graph_passes.precision.convert import Measure, NotMeasured
from trt_fuse.graph_passes.view import open_view

MAX_GENERATED_VALUES = 2**30

_MANY_VALUES = 16  # fewer may all be equal by chance, as the classes of a small batch are
_ABOUT_SHAPES = re.compile(r"shape|broadcast|dimension|\baxis\b", re.IGNORECASE)


class NoBaseline(Exception):
    """The original model can't be evaluated, so there is nothing to compare with."""


@dataclass(frozen=True)
class Case:
    label: str
    feed: Tensors
    expected: Results  # the outputs and the probes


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

    @property
    def scope(self) -> str:
        labels = [case.label for case in self.cases]
        return ", ".join(labels) if len(labels) <= 3 else f"{len(labels)} sets of inputs"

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
) -> Baseline:
    graph = original.proto.graph
    joined = joined_into(graph, (value.name for value in graph.output))
    probes = [*probes, *(name for parts in joined.values() for name in parts)]
    try:
        evaluate = Evaluator(original, probes, in_order=in_order, limit_loops=not user_feeds)
        if user_feeds:
            cases = _user_cases(evaluate, user_feeds)
        else:
            cases = _generated_cases(evaluate, original, profiles)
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
    )


def measurer(profiles: Sequence[Profile], user_feeds: Sequence[Tensors]) -> Measure:
    """Returns a function that measures activations on the inputs that the checks use."""

    def measure(model: Model, probes: Collection[str]) -> list[Results]:
        try:
            baseline = run_baseline(model, profiles, user_feeds, probes, in_order=True)
        except NoBaseline as error:
            raise NotMeasured(str(error)) from error
        return [ChainMap(case.expected, case.feed) for case in baseline.cases]  # type: ignore[arg-type]

    return measure


def rerun_baseline(baseline: Baseline, model: Model, probes: Iterable[str]) -> Baseline:
    """Runs another form of the model, or gathers other tensors, on the same inputs."""
    evaluate = Evaluator(model, probes, limit_loops=baseline.generated)
    cases = [Case(case.label, case.feed, evaluate(case.feed)) for case in baseline.cases]
    return dataclasses.replace(baseline, cases=cases, precision=evaluate.precision, joined={})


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


def _user_cases(evaluate: Evaluator, feeds: Sequence[Tensors]) -> list[Case]:
    cases = []
    for number, feed in enumerate(feeds, 1):
        label = f"input set {number}" if len(feeds) > 1 else "the given inputs"
        try:
            cases.append(Case(label, feed, evaluate(feed)))
        except LoadError:
            raise
        except EvaluationError as error:
            raise InputError(
                f"The original model fails on {label} from --inputs: {error}. "
                "Pass inputs that it accepts."
            ) from error
    return cases


def _generated_cases(
    evaluate: Evaluator, original: Model, profiles: Sequence[Profile]
) -> list[Case]:
    if any(sum(map(math.prod, p.max.values())) > MAX_GENERATED_VALUES for p in profiles):
        raise NoBaseline(
            f"the largest inputs hold over {MAX_GENERATED_VALUES:,} values; pass smaller --inputs"
        )
    inputs = model_inputs(original.proto.graph)
    try:
        generate = InputGenerator(original, inputs)
    except EvaluationError as error:
        raise NoBaseline(f"no inputs can be generated ({error}); pass --inputs") from error
    cases: list[Case] = []
    for label, flag, shapes in _distinct_shapes(profiles):
        try:
            feed = generate(shapes)
            cases.append(Case(label, feed, evaluate(feed)))
        except LoadError:
            raise
        except EvaluationError as error:
            if _shapes_are_at_fault(inputs, error, others_ran=bool(cases)):
                raise InputError(
                    f"The original model can't run at the {label} {spell_shapes(shapes)}: "
                    f"{error}. Pass {flag} that it accepts or, if it needs particular "
                    "values, --inputs."
                ) from error
            raise NoBaseline(
                f"the original model fails on generated inputs ({error}); pass --inputs"
            ) from error
    return cases


def _distinct_shapes(profiles: Sequence[Profile]) -> Iterator[tuple[str, str, Shapes]]:
    """Yields the opt, min and max shapes of each profile once, with a label and their flag."""
    seen = []
    for number, profile in enumerate(profiles):
        for level, shapes in profile.distinct().items():
            if not profiles[1:]:
                yield f"{level} shapes", f"--{level}-shapes", shapes
            elif shapes not in seen:
                yield f"{level} shapes of profile {number}", "a --profile", shapes
            seen.append(shapes)


def _shapes_are_at_fault(
    inputs: Sequence[ModelInput], error: EvaluationError, others_ran: bool
) -> bool:
    if isinstance(error, EndlessLoop) or "alloc" in str(error).lower():
        return False
    if not any(i.is_dynamic for i in inputs):
        return False
    return others_ran or bool(_ABOUT_SHAPES.search(str(error)))
