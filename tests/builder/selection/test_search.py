"""The search and the clock, with no engine in sight."""

import itertools
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trt_fuse.builder.common.candidates import Candidate, choose, latency_of
from trt_fuse.builder.selection.search import DEFAULT_BUILDS, STOCK, search
from trt_fuse.builder.trt.rounds import ROUNDS, time_in_turns

KINDS = tuple("abcde")


def run(kinds, builds, measure):
    """`measure` gives an engine's latency in each round, or None if it fails."""
    asked, references = [], []

    def trial(fusions):
        asked.append(fusions)
        own = measure(fusions)
        if own is None:
            return Candidate(fusions, "failed")
        references.append(own)
        is_first = len(references) == 1
        return Candidate(
            fusions, None, () if is_first else tuple(zip(own, references[0], strict=True))
        )

    candidates = search(kinds, builds, trial)
    assert [c.fusions for c in candidates] == asked
    return candidates


def scaled_by(**factors):
    """Each kind multiplies the latency by its factor. None makes the engine fail."""

    def measure(fusions):
        chosen = [factors[kind] for kind in fusions]
        return None if None in chosen else [10 * math.prod(chosen)] * 4

    return tuple(factors), DEFAULT_BUILDS, measure


@pytest.mark.parametrize(
    ("factors", "kept"),
    [
        ({"a": 0.9}, "a"),
        ({"a": 1.1}, ""),
        ({"a": 0.995}, ""),
        ({"a": None}, ""),
        ({"a": 0.8, "b": 1.1, "c": 0.9}, "ac"),
        ({"a": 0.9, "b": 2, "c": 0.9}, "ac"),
        ({"a": 0.9, "b": None, "c": 0.9}, "ac"),
        ({"a": 0.994, "b": 0.994, "c": 1.2, "d": 0.994}, "abd"),
    ],
)
def test_only_what_wins_is_kept(factors, kept):
    assert choose(run(*scaled_by(**factors))).fusions == tuple(kept)


def test_a_doubtful_kind_is_tried_right_after_the_others_together():
    def trial(fusions):
        return Candidate(fusions, rounds_ms=((10 - len(fusions), 10),) if fusions else ())

    tried = search(("a", "b"), 4, trial, doubtful=("p",))
    assert [c.fusions for c in tried] == [(), ("a", "b"), ("a", "b", "p"), ("b", "p")]


def test_a_gain_that_half_the_rounds_contradict_is_noise():
    timings = {STOCK: [10, 10, 10, 10], ("a",): [5, 11, 6, 11]}
    candidates = run(("a",), 2, timings.get)
    assert candidates[1].speedup > 1.1
    assert choose(candidates).fusions == STOCK
    assert [latency_of(c, candidates) for c in candidates] == [10, 8.5]


def test_plugins_are_compared_with_each_other_when_stock_fails():
    timings = {("a", "b"): [10], ("a",): [8], ("b",): [12]}
    assert choose(run(("a", "b"), 8, timings.get)).fusions == ("a",)


def test_the_search_gives_up_when_the_fault_is_not_a_plugins():
    candidates = run(KINDS, 8, lambda fusions: None)
    assert (len(candidates), choose(candidates)) == (2, None)


@given(st.data(), st.integers(0, 5), st.integers(1, 40))
def test_no_results_make_it_ship_a_slower_or_failed_engine_or_overspend(data, count, builds):
    latencies = st.lists(st.floats(1, 3), min_size=5, max_size=5)
    candidates = run(KINDS[:count], builds, lambda _: data.draw(latencies | latencies | st.none()))
    assert len({c.fusions for c in candidates}) == len(candidates) <= builds
    assert candidates[0].fusions == STOCK
    chosen, passed = choose(candidates), [c for c in candidates if c.failure is None]
    if not passed:
        assert chosen is None
        return
    assert chosen in passed
    if chosen != passed[0]:
        assert chosen.latency_ms * 1.0099 < chosen.reference_ms
    assert all(c.speedup <= chosen.speedup for c in passed if c.is_clearly_faster)
    # The builder deletes a plan as soon as it is neither the choice nor the reference.
    so_far = candidates[: candidates.index(chosen) + 1]
    assert choose(so_far) == chosen


@given(st.lists(st.sampled_from([0.7, 0.9, 0.95, 1.05, 1.3, None]), min_size=1, max_size=6))
def test_the_default_budget_finds_the_best_of_independent_fusions(factors):
    by_kind = dict(zip("abcdef", factors, strict=False))
    winners = tuple(kind for kind, factor in by_kind.items() if factor and factor < 1)
    assert choose(run(*scaled_by(**by_kind))).fusions == winners


def test_turns_alternate_and_cancel_a_gpu_that_slows_down():
    now, log = 0.0, []

    def engine(name, seconds):
        def runs(count):
            nonlocal now
            log.append(name)
            now += count * seconds * (1 + now / 10) + 2e-5  # the last is the wait for the GPU

        return runs

    rounds = time_in_turns(engine("a", 1e-5), engine("b", 2e-5), clock=lambda: now)
    assert log[-2 * ROUNDS :] == list(itertools.islice(itertools.cycle("abba"), 2 * ROUNDS))
    assert rounds[-1][1] > rounds[0][1] * 1.04
    assert Candidate(("a",), None, rounds).speedup == pytest.approx(2, rel=0.01)
    assert rounds[0][0] == pytest.approx(0.01, rel=0.2)


def tried(builds, factors, **roles):
    def trial(fusions):
        return Candidate(fusions, None, ((math.prod(factors[kind] for kind in fusions), 1),))

    return ["".join(candidate.fusions) for candidate in search(("a", "b"), builds, trial, **roles)]


def test_unlikely_kinds_get_only_the_builds_that_are_left():
    factors = {"a": 0.9, "b": 1.1, "p": 1.1, "u": 0.9, "v": 0.9}
    order = tried(6, factors, doubtful=("p",), unlikely=("u", "v"))
    assert order == ["", "ab", "abp", "b", "a", "au"]


def test_rivals_are_never_built_together():
    order = tried(20, {"a": 0.9, "b": 0.9, "r": 0.8}, doubtful=("r",), rivals=("b", "r"))
    assert order[2] == "ar"
    assert not any({"b", "r"} <= set(fusions) for fusions in order)
