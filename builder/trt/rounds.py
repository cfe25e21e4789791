"""Times two engines in alternation."""

import math
import time
from collections.abc import Callable

# Runs an engine that many times, and returns when the GPU has finished.
Runs = Callable[[int], None]

ROUNDS = 21
_WARM_UP_SECONDS = 0.25  # for the GPU's clocks to rise
_TURN_SECONDS = 0.02  # for one wait on the GPU not to count


def time_in_turns(
    first: Runs, second: Runs, clock: Callable[[], float] = time.perf_counter
) -> tuple[tuple[float, float], ...]:
    """Returns both latencies of each round, in milliseconds. The order flips every round."""

    def seconds(runs: Runs, count: int) -> float:
        start = clock()
        runs(count)
        return (clock() - start) / count

    count = 1
    while (slower := max(seconds(first, count), seconds(second, count))) * count < _WARM_UP_SECONDS:
        count *= 2
    count = math.ceil(_TURN_SECONDS / slower)
    rounds = []
    for number in range(ROUNDS):
        order = -1 if number % 2 else 1
        a, b = [1000 * seconds(runs, count) for runs in (first, second)[::order]][::order]
        rounds.append((a, b))
    return tuple(rounds)
