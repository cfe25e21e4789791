"""Times plugins, the memory floor, peers and models, all by the same method."""

import itertools
import statistics
from collections.abc import Callable, Sequence

from cuda.core import Device, Stream

from trt_fuse.plugins.harness.cuda_graph import CapturedGraph

Replay = Callable[[], object]
Launches = Sequence[Callable[[int], None]]  # each takes a stream's handle

_WARM_UPS = 3
_ROUNDS = 15


def turns(contestants: int, rounds: int) -> list[int]:
    """Returns the order of the runs. Each round starts with the next contestant."""
    return [(start + step) % contestants for start in range(rounds) for step in range(contestants)]


def medians_in_turns(
    replays: Sequence[Replay], calls: int, stream: Stream, rounds: int = _ROUNDS
) -> list[float]:
    """Returns each replay's median microseconds per call. A replay enqueues `calls` calls.

    A card slows under sustained arithmetic. Taking turns, all contestants meet the same clocks.
    """
    order = turns(len(replays), rounds)
    events = [Device().create_event({"timing_enabled": True}) for _ in range(len(order) + 1)]
    for index in turns(len(replays), _WARM_UPS):
        replays[index]()
    # Nothing waits in between, so the GPU is never idle while the host submits the next replay.
    stream.record(events[0])
    for index, event in zip(order, events[1:], strict=True):
        replays[index]()
        stream.record(event)
    stream.sync()
    milliseconds: list[list[float]] = [[] for _ in replays]
    for index, (start, end) in zip(order, itertools.pairwise(events), strict=True):
        milliseconds[index].append(end - start)
    return [1000 * statistics.median(times) / calls for times in milliseconds]


def graph_of(launches: Launches) -> CapturedGraph:
    def launch_all(stream: int) -> None:
        for launch in launches:
            launch(stream)

    return CapturedGraph(launch_all)


def time_as_graph(launches: Launches) -> float:
    graph = graph_of(launches)
    return medians_in_turns([graph.launch], len(launches), graph.stream)[0]
