"""The search, with made-up latencies and no engine."""

import itertools
import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trt_fuse.builder.common.candidates import Candidate, choose, latency_of
from trt_fuse.builder.options import DEFAULT_BUILDS
from trt_fuse.builder.selection.search import SearchSpace, search

STOCK = ()
KINDS = tuple("abcdefghijkl")
OPT_IN = tuple("vwxyz")
HELPFUL = dict.fromkeys(KINDS, 0.98)


def run(space, builds, measure):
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

    candidates = search(space, builds, trial)
    assert [c.fusions for c in candidates] == asked
    return candidates


def tried(factors, builds=DEFAULT_BUILDS, superseded=None, noise=lambda: 1):
    """Each kind multiplies the latency by its factor. None makes the engine fail."""

    def measure(fusions):
        chosen = [factors[kind] for kind in fusions]
        return None if None in chosen else [math.prod(chosen) * noise() for _ in range(21)]

    opt_in = tuple(kind for kind in factors if kind in OPT_IN)
    start = tuple(kind for kind in factors if kind not in (*opt_in, *(superseded or ())))
    return run(SearchSpace(start, opt_in, superseded or {}), builds, measure)


def kept(factors, **options):
    return set(choose(tried(factors, **options)).fusions)


def helpful(factors):
    return {kind for kind, factor in factors.items() if factor and factor < 1}


@pytest.mark.parametrize(
    ("factors", "expected"),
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
def test_only_what_wins_is_kept(factors, expected):
    assert kept(factors) == set(expected)


def test_a_gain_that_half_the_rounds_contradict_is_noise():
    timings = {STOCK: [10, 10, 10, 10], ("a",): [5, 11, 6, 11]}
    candidates = run(SearchSpace(("a",)), 2, timings.get)
    assert candidates[1].speedup > 1.1
    assert choose(candidates).fusions == STOCK
    assert [latency_of(c, candidates) for c in candidates] == [10, 8.5]


def test_plugins_are_compared_with_each_other_when_stock_fails():
    timings = {("a", "b"): [10], ("a",): [8], ("b",): [12]}
    assert choose(run(SearchSpace(("a", "b")), 8, timings.get)).fusions == ("a",)


def test_the_search_gives_up_when_the_fault_is_not_a_plugins():
    candidates = run(SearchSpace(KINDS), 8, lambda fusions: None)
    assert (len(candidates), choose(candidates)) == (2, None)


@given(st.data(), st.integers(0, 12), st.integers(1, 40))
def test_no_results_make_it_ship_a_slower_or_failed_engine_or_overspend(data, count, builds):
    latencies = st.lists(st.floats(1, 3), min_size=5, max_size=5)
    opt_in = OPT_IN[: data.draw(st.integers(0, 5))]
    superseded = dict.fromkeys("st"[: data.draw(st.integers(0, min(count, 2)))], ("a",))
    space = SearchSpace(KINDS[:count], opt_in, superseded)
    candidates = run(space, builds, lambda _: data.draw(latencies | latencies | st.none()))
    assert len({c.fusions for c in candidates}) == len(candidates) <= builds
    assert candidates[0].fusions == STOCK
    assert not any({"a", "s"} <= set(c.fusions) for c in candidates)
    if builds >= 4 and not all(c.failure for c in candidates[:2]):
        assert {kind for c in candidates for kind in c.fusions} == set(space.kinds)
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


@given(st.data(), st.sets(st.sampled_from(KINDS + OPT_IN), min_size=1))
def test_two_builds_more_than_there_are_kinds_find_the_best_engine(data, kinds):
    choices = st.sampled_from([0.7, 0.9, 0.95, 1.05, 1.3, None])
    factors = {kind: data.draw(choices) for kind in sorted(kinds)}
    assert kept(factors, builds=len(kinds) + 2) == helpful(factors)


@pytest.mark.parametrize("opt_in", [(), OPT_IN], ids=["alone", "with opt-in kinds"])
@pytest.mark.parametrize("harm", [1.03, 1.5, None], ids=["slight", "severe", "fails"])
def test_one_harmful_kind_of_twelve_is_found_wherever_it_stands(harm, opt_in):
    for kind in KINDS:
        factors = HELPFUL | {kind: harm} | dict.fromkeys(opt_in, 1.05)
        assert kept(factors) == set(KINDS) - {kind}


def test_the_last_of_twelve_is_found_by_halving():
    order = ["".join(c.fusions) for c in tried(HELPFUL | {"l": 1.5})]
    assert order[:6] == ["", "abcdefghijkl", "abcdef", "abcdefghi", "abcdefghij", "abcdefghijk"]


def test_two_harmful_kinds_of_twelve_are_dropped_and_ten_builds_keep_all_the_others():
    for pair in itertools.combinations(KINDS, 2):
        factors = HELPFUL | dict.fromkeys(pair, 1.2)
        assert kept(factors) <= helpful(factors) and len(kept(factors)) >= 8
        assert kept(factors, builds=10) == helpful(factors)


@pytest.mark.parametrize("others", [1.05, None])
@pytest.mark.parametrize("kind", OPT_IN)
def test_a_helpful_opt_in_kind_is_found(kind, others):
    start = HELPFUL if others else {"a": 0.9}
    factors = start | dict.fromkeys(OPT_IN, others) | {kind: 0.9}
    assert kept(factors) == {*start, kind}


def test_noise_and_unequal_gains_do_not_hide_the_harmful_kind():
    generator = random.Random(0)
    for kind in KINDS * 5:
        factors = {k: generator.uniform(0.96, 0.985) for k in KINDS} | {kind: 1.15}
        assert kept(factors, noise=lambda: generator.gauss(1, 0.01)) == helpful(factors)


@pytest.mark.parametrize(
    ("factors", "expected"),
    [
        ({"b": 0.7, "s": 0.9, "t": 0.9}, "ab"),
        ({"b": 0.9, "s": 0.9, "t": 0.9}, "ast"),
        ({"b": 0.9, "s": 1.5, "t": 0.8}, "at"),
        ({"b": 1.2, "s": 0.9, "t": 1.3}, "as"),
        ({"b": None, "s": None, "t": 0.9}, "at"),
    ],
)
def test_the_kinds_that_one_supersedes_are_tried_in_its_place(factors, expected):
    assert kept({"a": 0.9} | factors, superseded={"s": ("b",), "t": ("b",)}) == set(expected)


def test_superseded_kinds_return_when_the_last_of_twelve_is_dropped():
    factors = HELPFUL | {"l": 1.5, "s": 0.9, "t": 0.9}
    assert kept(factors, superseded={"s": ("l",), "t": ("l",)}) == helpful(factors)


def test_spare_builds_find_kinds_that_interact():
    timings = {"": 10, "abc": 7, "bc": 8, "ac": 8, "ab": 6, "a": 9, "b": 9, "c": 9}
    candidates = run(SearchSpace(tuple("abc")), 8, lambda fusions: [timings["".join(fusions)]])
    assert choose(candidates).fusions == ("a", "b")
