"""A Slice that bounds only its leading axes, and doesn't name them."""

import functools

import numpy as np
import pytest

from support.graphs import assert_same_results, feed_for, model_of
from support.parser_job import parsed
from trt_fuse.builder.common.backends import RTX
from trt_fuse.builder.common.child import run_in_child
from trt_fuse.graph_passes.repairs.driver import repair_for_tensorrt


def sliced(operands, starts, dtype=np.int64):
    return model_of(
        f"(float[4,4,4] x) => (float[a,b,c] y) {{ y = Slice(x, {operands}) }}",
        s=np.array(starts, dtype),
        e=np.full(len(starts), 4, dtype),
        step=np.full(len(starts), 2, dtype),
    )


@pytest.mark.parametrize("model", [sliced("s, e", [1]), sliced("s, e, , step", [1, 0], np.int32)])
def test_the_leading_axes_are_named(model):
    repaired = repair_for_tensorrt(model)
    assert [made.kind for made in repaired.repairs] == ["slice_axes"]
    assert_same_results(model, repaired.model, feed_for(model))


def test_a_bound_for_every_axis_needs_no_repair():
    model = sliced("s, e", [1, 0, 2])
    assert repair_for_tensorrt(model).model is model


@pytest.mark.rtx
def test_the_parser_takes_the_repaired_node():
    repaired = repair_for_tensorrt(sliced("s, e", [1])).model.proto
    assert run_in_child(functools.partial(parsed, RTX, [repaired.SerializeToString()])) == [True]
