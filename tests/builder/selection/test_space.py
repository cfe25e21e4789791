"""Which kinds the search is given, for real graphs."""

import dataclasses

import pytest

from support.graphs import vector
from support.heads import LOSS, head
from support.prepared import prepare
from trt_fuse.builder.selection import space
from trt_fuse.builder.selection.search import SearchSpace
from trt_fuse.builder.selection.space import search_space
from trt_fuse.graph_passes import FUSIONS

LINEAR, PLAIN = "linear_cross_entropy", "softmax_cross_entropy"


def space_of(*named):
    body = f"a = Tanh(x) b = Neg(a) h = MatMul(b, square) logits = MatMul(h, w) {LOSS}"
    model = head(body, square=vector(8, 8) - 1)
    return search_space(prepare(model, (*FUSIONS, *named), opt_shapes="x:2x4x8"))


@pytest.mark.parametrize(
    ("named", "start", "opt_in"),
    [([], (LINEAR,), ("pointwise", "matmul")), (["matmul"], (LINEAR, "matmul"), ("pointwise",))],
)
def test_it_holds_every_kind_that_could_get_a_site(named, start, opt_in):
    assert space_of(*named) == SearchSpace(start, opt_in, {PLAIN: (LINEAR,)})


def test_a_lossy_kind_is_tried_only_if_it_is_named(monkeypatch):
    lossy = [dataclasses.replace(fusion, lossy=True) for fusion in space.OPT_IN]
    monkeypatch.setattr(space, "OPT_IN", lossy)
    assert "matmul" not in space_of().kinds
    assert "matmul" in space_of("matmul").start
