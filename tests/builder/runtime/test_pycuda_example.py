import runpy
from pathlib import Path

import numpy as np
import pytest

from support.engine_feeds import assert_right, feed

EXAMPLE = Path(__file__).parents[3] / "examples/pycuda_deployment.py"


@pytest.mark.gpu
def test_the_example_answers_each_request_and_replays_a_graph(layer_engine, tmp_path):
    pytest.importorskip("pycuda.driver")
    feeds = [feed(0), feed(1), feed(2), feed(3), feed(4, (1, 24, 2, 2))]
    requests = [tmp_path / f"{index}.npz" for index in range(len(feeds))]
    for request, inputs in zip(requests, feeds, strict=True):
        np.savez(request, **inputs)
    runpy.run_path(str(EXAMPLE))["main"]([str(layer_engine.path), *map(str, requests)])
    for request, inputs in zip(requests, feeds, strict=True):
        assert_right(dict(np.load(request.with_suffix(".out.npz"))), inputs)
    assert len(layer_engine.plans.pop().executions) == 3
