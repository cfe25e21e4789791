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
from trt_fuse.builder.selection.space import kinds_with_sites, search_space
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
    maker: EngineMaker, prepared: Prepared, builds: int, folder: Path, named_only: bool = False
) -> Selection:
    """Searches among the fusions of `prepared`, and the opt-in ones too unless `named_only`.

    The plan that it keeps lies in `folder`.
    """
    trials = _Trials(maker, prepared, folder)
    space = SearchSpace(kinds_with_sites(prepared)) if named_only else search_space(prepared)
    return trials.outcome(search(space, builds, trials))


def has_rivals(prepared: Prepared) -> bool:
    """Whether `fastest_engine` has more than one engine to try."""
    return bool(kinds_with_sites(prepared) or search_space(prepared).kinds)


class _Trials:
    """Call it to try a choice of fusions. At most three plans lie in `folder` at a time."""

    def __init__(self, maker: EngineMaker, prepared: Prepared, folder: Path) -> None:
        self._maker = maker
        self._prepared = prepared
        self._folder = folder
        # Stock too gets the groups without which the parser refuses the model.
        self._needed = tuple(carried_fusions(prepared.fused) & {pointwise.NEEDED})
        self._feed = timing.timing_feed(prepared)
        self._candidates: list[Candidate] = []
        self._made: dict[Fusions, CheckedEngine] = {}
        self._errors: list[TrtFuseError] = []

    def __call__(self, fusions: Fusions) -> Candidate:
        number = len(self._candidates) + 1
        self._maker.progress.heading = f"Engine {number}"
        try:
            candidate = self._try(fusions, self._folder / f"{number}.plan")
        except TrtFuseError as error:  # InputError too: a plugin may replace an unknown op
            self._errors.append(error)
            candidate = Candidate(fusions, " ".join(str(error).split()))
        self._candidates.append(candidate)
        self._discard_losers()
        return candidate

    def outcome(self, candidates: list[Candidate]) -> Selection:
        """Raises the stock engine's error if no candidate passed."""
        chosen = choose(candidates)
        if chosen is None:
            raise self._errors[0]
        return Selection(self._made[chosen.fusions], tuple(candidates))

    def _try(self, fusions: Fusions, plan: Path) -> Candidate:
        prepared = self._prepared.with_fusions((*fusions, *self._needed))
        made = self._made[fusions] = self._maker.make(prepared, plan)
        rival = reference(self._candidates)
        if rival is None:
            return Candidate(fusions)
        self._maker.progress("Timing", None)
        rival_plan = self._made[rival.fusions].plan
        try:
            rounds = timing.time_plans(self._maker.backend, made.plan, rival_plan, self._feed)
        except TrtFuseError as error:
            raise TrtFuseError(f"It could not be timed: {error}") from error
        return Candidate(fusions, rounds_ms=rounds)

    def _discard_losers(self) -> None:
        """One that isn't the choice now never will be: later trials can only displace it."""
        needed = {c.fusions for c in (choose(self._candidates), reference(self._candidates)) if c}
        self._made = {fusions: made for fusions, made in self._made.items() if fusions in needed}
        for plan in set(self._folder.glob("*.plan")) - {made.plan for made in self._made.values()}:
            plan.unlink()
