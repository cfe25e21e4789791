"""Chooses the sets of inputs that the checks use, and runs the original model on each."""

import functools
import itertools
import math
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from trt_fuse.builder.checks.generated_inputs import InputGenerator
from trt_fuse.builder.checks.reference import (
    EndlessLoop,
    EvaluationError,
    Evaluator,
    LoadError,
    Results,
)
from trt_fuse.builder.checks.workload import Start, Workload
from trt_fuse.builder.common.lora_inputs import layout_of
from trt_fuse.builder.common.profile import Profile
from trt_fuse.builder.common.shapes import Shapes, spell_shapes
from trt_fuse.builder.common.signature import Tensors, model_inputs
from trt_fuse.errors import InputError
from trt_fuse.graph_passes.io.model_io import Model

# How far a case that would take too long may shrink.
Shrink = Literal["freely", "within its profile", "never"]

MAX_GENERATED_VALUES = 2**30

_ATTEMPTS = 2  # at smaller shapes, which a model may refuse only as it runs
_ABOUT_SHAPES = re.compile(r"shape|broadcast|dimension|\baxis\b", re.IGNORECASE)


class NoBaseline(Exception):
    """The original model can't be evaluated, so there is nothing to compare with."""


@dataclass(frozen=True)
class Case:
    label: str
    feed: Tensors
    expected: Results  # the outputs and the probes
    start: Start | None = None  # the only part of the graph that it runs, if not all

    @property
    def shapes(self) -> Shapes:
        return _shapes_of(self.feed)

    def reached(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if self.start is None or name in self.start.tensors]

    def run(self, evaluate: Evaluator, names: Iterable[str]) -> Results:
        """Returns at least those of `names` that the case reaches."""
        return evaluate(self.feed, self.reached(names) if self.start else None)


@dataclass(frozen=True)
class _Request:
    label: str
    shapes: Shapes
    flag: str = ""  # that gave the shapes
    feed: Tensors | None = None  # the user's


class CaseRunner:
    """Runs the user's inputs, or else generated ones at the shapes of each profile."""

    def __init__(
        self,
        model: Model,
        evaluate: Evaluator,
        profiles: Sequence[Profile],
        user_feeds: Sequence[Tensors],
    ) -> None:
        self._model = model
        self._evaluate = evaluate
        self._profiles = profiles
        self._workload = Workload(model)
        self._dynamic = [i.name for i in model_inputs(model.proto.graph) if i.is_dynamic]
        self._requests = list(_given(user_feeds) if user_feeds else _generated(profiles))
        self._cases: list[Case] = []
        self.left_out: list[_Request] = []  # those that didn't run at their own shapes

    def run(self, shrink: Shrink) -> list[Case]:
        """Runs the whole graph on each of the user's inputs, and at least once in each profile."""
        too_costly = []
        for request in self._requests:
            if request.feed is None and self._has_run(request.shapes):
                continue
            if shrink == "never" or self._workload.is_affordable(request.shapes):
                self._cases.append(self._as_requested(request))
                continue
            floor = self._profile_of(request).min if shrink == "within its profile" else None
            trials = list(
                itertools.islice(self._workload.smaller(request.shapes, floor), _ATTEMPTS)
            )
            if request.feed is not None:
                self._run_somehow(request, trials)
            elif (
                trials and self._workload.is_affordable(trials[0]) and self._shrunk(request, trials)
            ):
                self.left_out.append(request)
            else:
                too_costly.append((request, trials))
        too_costly.sort(key=lambda each: self._workload.flops([*each[1], each[0].shapes][0]))
        for request, trials in too_costly:
            if self._has_run(request.shapes):
                continue
            profile = self._profile_of(request)
            if any(profile.holds(case.shapes) or shrink == "freely" for case in self._cases):
                self.left_out.append(request)
            else:
                self._run_somehow(request, trials)
        return [*self._cases, *self._with_no_lora(self._cases[0])]

    def run_start(self, probes: Collection[str]) -> Case | None:
        """Runs as much of the graph as is affordable at the largest shapes that were left out."""
        if not self.left_out:
            return None
        request = max(self.left_out, key=lambda each: self._workload.flops(each.shapes))
        return self._as_requested(request, self._workload.start(request.shapes), probes)

    def _with_no_lora(self, case: Case) -> Iterator[Case]:
        """Repeats a case with zero factors. Random ones can outweigh a layer and hide its error."""
        if layout := layout_of(self._model.proto):
            zeros = {each.name: np.zeros_like(case.feed[each.name]) for each in layout.inputs}
            label = f"{case.label} with no LoRA"
            yield self._as_requested(_Request(label, case.shapes, feed=case.feed | zeros))

    def _has_run(self, shapes: Shapes) -> bool:
        return any(case.shapes == shapes for case in self._cases)

    def _run_somehow(self, request: _Request, trials: Sequence[Shapes]) -> None:
        if self._shrunk(request, trials):
            self.left_out.append(request)
        else:
            self._cases.append(self._as_requested(request))

    def _shrunk(self, request: _Request, trials: Sequence[Shapes]) -> bool:
        """Adds a case at the first of these shapes that works. Returns whether there is one."""
        for shapes in trials:
            if request.feed is None and self._has_run(shapes):
                return True
            try:
                feed = _cropped(request.feed, shapes) if request.feed else self._generate(shapes)
                results = self._evaluate(feed)
            except LoadError:
                raise
            except EvaluationError:
                continue
            # A crop may keep only padding.
            if not request.feed or not any(
                np.isnan(results[n]).any() for n in self._evaluate.outputs
            ):
                spelled = spell_shapes({name: shapes[name] for name in self._dynamic})
                self._cases.append(Case(f"{request.label} reduced to {spelled}", feed, results))
                return True
        return False

    def _as_requested(
        self, request: _Request, start: Start | None = None, probes: Collection[str] = ()
    ) -> Case:
        try:
            feed = request.feed
            if feed is None:
                feed = self._generate(request.shapes, self._cases[0].shapes if start else None)
            return run_case(Case(request.label, feed, {}, start), self._evaluate, probes)
        except LoadError:
            raise
        except EvaluationError as error:
            raise self._explained(request, error) from error

    def _explained(self, request: _Request, error: EvaluationError) -> Exception:
        if request.feed is not None:
            return InputError(
                f"The original model fails on {request.label} from --inputs: {error}. "
                "Pass inputs that it accepts."
            )
        may_be_shapes = not isinstance(error, EndlessLoop) and "alloc" not in str(error).lower()
        if may_be_shapes and self._dynamic and (self._cases or _ABOUT_SHAPES.search(str(error))):
            return InputError(
                f"The original model can't run at the {request.label} "
                f"{spell_shapes(request.shapes)}: {error}. Pass {request.flag} that it accepts "
                "or, if it needs particular values, --inputs."
            )
        return NoBaseline(f"the original model fails on generated inputs ({error}); pass --inputs")

    def _profile_of(self, request: _Request) -> Profile:
        """With --no-check, a conversion is measured with profiles that may not hold the feeds."""
        holding = (profile for profile in self._profiles if profile.holds(request.shapes))
        return next(holding, Profile(request.shapes, request.shapes, request.shapes))

    @functools.cached_property
    def _generate(self) -> InputGenerator:
        try:
            return InputGenerator(self._model, model_inputs(self._model.proto.graph))
        except EvaluationError as error:
            raise NoBaseline(f"no inputs can be generated ({error}); pass --inputs") from error


def shrink_for(full_check: bool, is_repaired_for_profile: bool) -> Shrink:
    if full_check:
        return "never"
    return "within its profile" if is_repaired_for_profile else "freely"


def run_case(case: Case, evaluate: Evaluator, probes: Iterable[str]) -> Case:
    """Returns the case with this evaluator's results."""
    names = [*evaluate.outputs, *probes, *(case.start.results if case.start else ())]
    return Case(case.label, case.feed, case.run(evaluate, names), case.start)


def _given(feeds: Sequence[Tensors]) -> Iterator[_Request]:
    for number, feed in enumerate(feeds, 1):
        label = f"input set {number}" if len(feeds) > 1 else "the given inputs"
        yield _Request(label, _shapes_of(feed), feed=feed)


def _generated(profiles: Sequence[Profile]) -> Iterator[_Request]:
    """Yields the opt, min and max shapes of each profile once."""
    if any(sum(map(math.prod, p.max.values())) > MAX_GENERATED_VALUES for p in profiles):
        raise NoBaseline(
            f"the largest inputs hold over {MAX_GENERATED_VALUES:,} values; pass smaller --inputs"
        )
    seen = []
    for number, profile in enumerate(profiles):
        for level, shapes in profile.distinct().items():
            if not profiles[1:]:
                yield _Request(f"{level} shapes", shapes, f"--{level}-shapes")
            elif shapes not in seen:
                yield _Request(f"{level} shapes of profile {number}", shapes, "a --profile")
            seen.append(shapes)


def _shapes_of(feed: Tensors) -> Shapes:
    return {name: array.shape for name, array in feed.items()}


def _cropped(feed: Tensors, shapes: Shapes) -> Tensors:
    return {name: np.array(array[tuple(map(slice, shapes[name]))]) for name, array in feed.items()}
