"""Chooses which engines to build, given how the earlier ones did.

There may be more kinds of fusion than builds, so kinds are timed in groups. The search assumes
that speedups multiply: timing half of a group then tells what the other half is worth too. A wrong
prediction only wastes a build, since the engine that is kept has always been timed itself.
"""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

from trt_fuse.builder.common.candidates import SMALLEST_GAIN, Candidate, Fusions

_UNKNOWN = math.nan


@dataclass(frozen=True)
class SearchSpace:
    """The kinds of fusion that have a site in the model."""

    start: Fusions  # expected to help, so the first fused engine has them all
    opt_in: Fusions = ()
    # Each kind that has a site only without certain kinds of `start`, and those kinds.
    superseded: Mapping[str, Fusions] = field(default_factory=dict)

    @property
    def kinds(self) -> Fusions:
        return (*self.start, *self.superseded, *self.opt_in)

    def engine(self, kinds: Collection[str]) -> Fusions:
        """Orders `kinds`, and drops those that would leave another of them no site."""
        dropped = {larger for kind in kinds for larger in self.superseded.get(kind, ())}
        return tuple(kind for kind in self.kinds if kind in kinds and kind not in dropped)


def search(
    space: SearchSpace, builds: int, trial: Callable[[Fusions], Candidate]
) -> list[Candidate]:
    """Returns the results of at most `builds` distinct trials, the stock engine's first."""
    tried: dict[Fusions, Candidate] = {}

    def score(kinds: Collection[str]) -> float:
        """The logarithm of the engine's speedup, or minus infinity if it fails."""
        fusions = space.engine(kinds)
        if fusions not in tried:
            if len(tried) == builds:
                return -math.inf
            tried[fusions] = trial(fusions)
        return math.log(tried[fusions].speedup) if tried[fusions].failure is None else -math.inf

    stock, fused = score(()), score(space.start)
    if max(stock, fused) == -math.inf:  # no plugin is at fault
        return list(tried.values())

    groups = _Groups(space, stock, fused)
    while (left := builds - len(tried)) and (
        group := groups.next(left, is_best_built=space.engine(groups.best) in tried)
    ):
        groups.measure(group, left, score)
    score(groups.best)

    # Spare builds look for kinds that interact, by adding or removing one at a time.
    best, neighbour = None, max(tried, key=score)
    while neighbour != best:
        best = neighbour
        flipped = (space.engine({kind}.symmetric_difference(best)) for kind in space.kinds)
        neighbour = max([best, *flipped], key=score)
    return list(tried.values())


class _Groups:
    """Partitions the kinds into groups, and tracks how much each group adds to an engine's score.

    A gain is minus infinity if the group makes an engine fail, and infinity if one fails without
    it. `best` is the set of kinds that the gains predict to be fastest.
    """

    def __init__(self, space: SearchSpace, stock: float, fused: float) -> None:
        self._space = space
        gains = {space.start: fused - stock, (*space.superseded,): _UNKNOWN, space.opt_in: _UNKNOWN}
        self._gains = {group: gain for group, gain in gains.items() if group}
        self.best = set(space.start if fused > stock else ())
        self._best_score = max(stock, fused)

    def next(self, builds_left: int, is_best_built: bool) -> Fusions | None:
        """Returns the group to measure next, leaving a build for each untried group and `best`."""
        untried = [group for group, gain in self._gains.items() if math.isnan(gain)]
        if builds_left <= len(untried) + (not is_best_built):
            return next(iter(untried), None)
        return min(self._unresolved(), key=self._rank, default=None)

    def measure(self, group: Fusions, builds_left: int, score: Callable[[set[str]], float]) -> None:
        """Times `best` with all or part of `group` added or removed, and splits the group."""
        is_superseded = group[0] in self._space.superseded
        size = len(group) if math.isnan(self._gains[group]) else len(group) // 2
        # Superseded kinds share the work of a larger one, so they are tried together first.
        if sum(map(len, self._unresolved())) <= builds_left and not is_superseded:
            size = 1  # the budget allows each kind its own build
        part, rest = group[:size], group[size:]
        sign = -1 if part[0] in self.best else 1
        change = score(self.best.symmetric_difference(part)) - self._best_score
        total = self._gains.pop(group)
        self._record(part, sign * change)
        # A failure hides the rest's gain. And a superseded kind's gain includes the loss of the
        # larger fusion, so those don't add up.
        if math.isfinite(change) and not is_superseded:
            self._record(rest, total - sign * change)
        else:
            self._record(rest, _UNKNOWN)

    def _record(self, group: Fusions, gain: float) -> None:
        if not group:
            return
        if math.isnan(gain) and group[0] in self._space.start:  # one build can try all of those
            for other in [g for g in self._gains if g[0] in self._space.start]:
                if math.isnan(self._gains[other]):
                    group += other
                    del self._gains[other]
        self._gains[group] = gain
        if math.isfinite(gain) and (gain > 0) != (group[0] in self.best):
            self.best.symmetric_difference_update(group)
            self._best_score += abs(gain)

    def _unresolved(self) -> list[Fusions]:
        return [group for group, gain in self._gains.items() if group[1:] or math.isnan(gain)]

    def _rank(self, group: Fusions) -> tuple[int, float]:
        """Orders the groups by how likely measuring one is to give a faster engine."""
        gain = self._gains[group]
        if math.isnan(gain):
            return 1, 0
        if group[0] not in self._space.start:
            return 2, -gain / len(group)
        if group == self._space.start:
            return 0, -math.inf
        # What its worst kind gains, if the others do as well as the helpful kinds elsewhere.
        helpful = {g: x for g, x in self._gains.items() if 0 < x < math.inf and g != group}
        typical = sum(helpful.values()) / max(sum(map(len, helpful)), 1)
        worst = gain - (len(group) - 1) * typical
        return (0 if worst < -SMALLEST_GAIN else 3), worst
