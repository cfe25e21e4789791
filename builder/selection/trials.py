"""Builds, checks and times the candidates that the search asks for."""

from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from trt_fuse.builder.common.backends import Backend
from trt_fuse.builder.common.candidates import Candidate, Fusions, choose, reference
from trt_fuse.builder.common.child import HeadedProgress
from trt_fuse.builder.rewrite.prepared import CheckedEngine, Prepared
from trt_fuse.builder.selection import timing
from trt_fuse.builder.selection.search import SearchSpace, search
from trt_fuse.errors import TrtFuseError
from trt_fuse.graph_passes.fusing import carried_fusions
from trt_fuse.graph_passes.pointwise import fusion as pointwise


class EngineMaker(Protocol):
    """Builds and checks one candidate. `steps` provides it."""

    backend: Backend
    progress: HeadedProgress

    def make(self, prepared: Prepared, plan: Path) -> CheckedEngine: ...


@dataclass(frozen=True)
class Selection:
    made: CheckedEngine  # the engine to keep
    candidates: tuple[Candidate, ...] = ()


def fastest_engine(
    maker: EngineMaker, prepared: Prepared, space: SearchSpace, builds: int, folder: Path
) -> Selection:
    """Builds at most `builds` engines in `folder`, and returns the one to keep.

    Raises the stock engine's error if none passes.
    """
    trials = _Trials(maker, prepared, folder)
    candidates = search(space, builds, trials)
    if (chosen := choose(candidates)) is None:
        raise trials.errors[0]
    return Selection(trials.engines[chosen.fusions], tuple(candidates))


class _Trials:
    """Builds, checks and times one engine per call, keeping at most three plans on disk."""

    def __init__(self, maker: EngineMaker, prepared: Prepared, folder: Path) -> None:
        self._maker = maker
        self._prepared = prepared
        self._folder = folder
        # Every engine, even stock, gets the pointwise plugins that the parser needs.
        self._needed = tuple(carried_fusions(prepared.fused) & {pointwise.NEEDED})
        self._feed = timing.timing_feed(prepared)
        self._candidates: list[Candidate] = []
        self.engines: dict[Fusions, CheckedEngine] = {}
        self.errors: list[TrtFuseError] = []

    def __call__(self, fusions: Fusions) -> Candidate:
        number = len(self._candidates) + 1
        self._maker.progress.heading = f"Engine {number}"
        try:
            candidate = self._try(fusions, self._folder / f"{number}.plan")
        except TrtFuseError as error:  # InputError too: a plugin may replace an unknown op
            self.errors.append(error)
            candidate = Candidate(fusions, " ".join(str(error).split()))
        self._candidates.append(candidate)
        self._discard_losers()
        return candidate

    def _try(self, fusions: Fusions, plan: Path) -> Candidate:
        prepared = self._prepared.with_fusions((*fusions, *self._needed))
        made = self.engines[fusions] = self._maker.make(prepared, plan)
        baseline = reference(self._candidates)
        if baseline is None:
            return Candidate(fusions)
        self._maker.progress("Timing", None)
        plans = (made.plan, self.engines[baseline.fusions].plan)
        has_host_code = prepared.options.version_compatible
        try:
            rounds = timing.time_plans(self._maker.backend, *plans, self._feed, has_host_code)
        except TrtFuseError as error:
            raise TrtFuseError(f"It could not be timed: {error}") from error
        return Candidate(fusions, rounds_ms=rounds)

    def _discard_losers(self) -> None:
        """Deletes all plans but the best and the reference. No other can be chosen later."""
        needed = {c.fusions for c in (choose(self._candidates), reference(self._candidates)) if c}
        self.engines = {fusions: self.engines[fusions] for fusions in needed}
        kept = {engine.plan for engine in self.engines.values()}
        for plan in set(self._folder.glob("*.plan")) - kept:
            plan.unlink()
