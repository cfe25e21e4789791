"""Chooses which engines to try."""

import itertools
from collections.abc import Callable

from trt_fuse.builder.common.candidates import Candidate, Fusions, _passed

STOCK: Fusions = ()
DEFAULT_BUILDS = 8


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
