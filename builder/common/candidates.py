"""The engines that `--fusions auto` compared, and the rule for which of them is kept."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

Fusions = tuple[str, ...]

# Two builds of one model differ a little, and a plugin is one more file to deploy.
SMALLEST_GAIN = 0.01
# Over 21 rounds, an engine that is no faster wins this share once in 75 times.
SHARE_OF_ROUNDS = 0.75


@dataclass(frozen=True)
class Candidate:
    """One engine that was tried.

    The first that passes is the reference: the stock engine, unless that failed. Each later one
    is timed in alternation with it, so that a GPU that heats up slows both alike.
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


def choose(candidates: Sequence[Candidate]) -> Candidate | None:
    """Returns the fastest engine that clearly beats the reference, or else the reference."""
    faster = (c for c in _passed(candidates) if c.is_clearly_faster)
    return max(faster, key=lambda c: c.speedup, default=reference(candidates))


def reference(candidates: Sequence[Candidate]) -> Candidate | None:
    """Returns the first engine that passed, which the others are timed against."""
    return next(iter(_passed(candidates)), None)


def latency_of(candidate: Candidate, candidates: Sequence[Candidate]) -> float | None:
    """Returns the median in milliseconds. The reference ran in the rounds of all the others."""
    if candidate != reference(candidates):
        return candidate.latency_ms
    rounds = [other for each in candidates for _, other in each.rounds_ms]
    return statistics.median(rounds) if rounds else None


def _passed(candidates: Sequence[Candidate]) -> list[Candidate]:
    return [candidate for candidate in candidates if candidate.failure is None]
