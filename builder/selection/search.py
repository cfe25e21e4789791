"""Which engines to try, and which to keep. It knows only what the trials tell it."""

import itertools
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

Fusions = tuple[str, ...]

STOCK: Fusions = ()
DEFAULT_BUILDS = 8
# Two builds of one model differ a little, and a plugin is one more file to deploy.
SMALLEST_GAIN = 0.01
# Over 21 rounds, an engine that is no faster wins this share once in 75 times.
SHARE_OF_ROUNDS = 0.75


@dataclass(frozen=True)
class Candidate:
    """One engine that was tried.

    The first that passes is the reference: the stock engine, unless that failed. Each later one
    is timed in turns with it, so that a GPU that heats up slows both alike.
    """

    fusions: Fusions
    failure: str | None = None  # why it was dropped
    rounds_ms: tuple[tuple[float, float], ...] = ()  # its latency and the reference's

    @property
    def latency_ms(self) -> float | None:
        return statistics.median(own for own, _ in self.rounds_ms) if self.rounds_ms else None

    @property
    def reference_ms(self) -> float | None:
        return statistics.median(other for _, other in self.rounds_ms) if self.rounds_ms else None

    @property
    def speedup(self) -> float:
        own, reference = self.latency_ms, self.reference_ms
        return reference / own if own and reference else 1.0

    @property
    def is_clearly_faster(self) -> bool:
        wins = sum(own < other for own, other in self.rounds_ms)
        return self.speedup > 1 + SMALLEST_GAIN and wins >= SHARE_OF_ROUNDS * len(self.rounds_ms)


def search(
    kinds: Fusions,
    builds: int,
    trial: Callable[[Fusions], Candidate],
    doubtful: Fusions = (),
    unlikely: Fusions = (),
    rivals: Fusions = (),
) -> list[Candidate]:
    """Tries stock, then all `kinds`, then the fastest so far with one kind added or taken out.

    The `doubtful` kinds are left out at the start, and are the first to be added. The `unlikely`
    ones have their turn last. `rivals` want the same sites, so adding one takes the others out.
    Calls `trial` at most `builds` times, and never twice for the same fusions.
    """
    tried = {start: trial(start) for start in list(dict.fromkeys([STOCK, kinds]))[:builds]}
    turns, passes = itertools.cycle((*doubtful, *kinds, *unlikely)), 0
    kinds = (*kinds, *doubtful, *unlikely)
    while len(tried) < builds and passes < len(kinds):
        # Gains within noise count here, because several may add up to one that isn't.
        base = max(_passed(list(tried.values())), key=lambda c: c.speedup, default=tried[STOCK])
        if base.failure is not None:  # with plugins and without: the fault lies elsewhere
            break
        flipped = next(turns)
        fusions = tuple(kind for kind in kinds if (kind in base.fusions) != (kind == flipped))
        if flipped in rivals:
            fusions = tuple(kind for kind in fusions if kind == flipped or kind not in rivals)
        if fusions in tried:
            passes += 1
        else:
            tried[fusions], passes = trial(fusions), 0
    return list(tried.values())


def choose(candidates: Sequence[Candidate]) -> Candidate | None:
    """The fastest that clearly beats the reference, else the reference. None if all failed."""
    faster = (c for c in _passed(candidates) if c.is_clearly_faster)
    return max(faster, key=lambda c: c.speedup, default=reference(candidates))


def reference(candidates: Sequence[Candidate]) -> Candidate | None:
    return next(iter(_passed(candidates)), None)


def latency_of(candidate: Candidate, candidates: Sequence[Candidate]) -> float | None:
    """In milliseconds. The reference's is its median over the rounds of all the others."""
    if candidate != reference(candidates):
        return candidate.latency_ms
    rounds = [other for each in candidates for _, other in each.rounds_ms]
    return statistics.median(rounds) if rounds else None


def _passed(candidates: Sequence[Candidate]) -> list[Candidate]:
    return [candidate for candidate in candidates if candidate.failure is None]
