import itertools

import pytest

from trt_fuse.builder.common.candidates import Candidate
from trt_fuse.builder.trt.rounds import ROUNDS, time_in_turns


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
