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

    At most three plans are on disk at a time. Raises the stock engine's error if none passes.
    """
    # Every engine, even stock, gets the pointwise plugins that the parser needs.
    needed = carried_fusions(prepared.fused) & {pointwise.NEEDED}
    feed, has_host_code = timing.timing_feed(prepared), prepared.options.version_compatible
    candidates: list[Candidate] = []
    engines: dict[Fusions, CheckedEngine] = {}
    errors: list[TrtFuseError] = []

    def build_and_time(fusions: Fusions, plan: Path) -> Candidate:
        made = engines[fusions] = maker.make(prepared.with_fusions((*fusions, *needed)), plan)
        baseline = reference(candidates)
        if baseline is None:
            return Candidate(fusions)
        maker.progress("Timing", None)
        plans = (made.plan, engines[baseline.fusions].plan)
        try:
            rounds = timing.time_plans(maker.backend, *plans, feed, has_host_code)
        except TrtFuseError as error:
            raise TrtFuseError(f"It could not be timed: {error}") from error
        return Candidate(fusions, rounds_ms=rounds)

    def trial(fusions: Fusions) -> Candidate:
        number = len(candidates) + 1
        maker.progress.heading = f"Engine {number}"
        try:
            candidates.append(build_and_time(fusions, folder / f"{number}.plan"))
        except TrtFuseError as error:  # InputError too: a plugin may replace an unknown op
            errors.append(error)
            candidates.append(Candidate(fusions, " ".join(str(error).split())))
        _discard_losers(engines, candidates, folder)
        return candidates[-1]

    search(space, builds, trial)
    if (chosen := choose(candidates)) is None:
        raise errors[0]
    return Selection(engines[chosen.fusions], tuple(candidates))


def _discard_losers(
    engines: dict[Fusions, CheckedEngine], candidates: list[Candidate], folder: Path
) -> None:
    """Deletes all plans but the best and the reference. No other can be chosen later."""
    kept = {c.fusions for c in (choose(candidates), reference(candidates)) if c}
    for fusions in engines.keys() - kept:
        del engines[fusions]
    for plan in set(folder.glob("*.plan")) - {engine.plan for engine in engines.values()}:
        plan.unlink()
