"""A conversion that breaks a model fails its check, whatever the policy lets through."""

import dataclasses

import numpy as np
import onnx
import pytest

from support.builder_models import parse
from trt_fuse.builder.checks.baseline import run_baseline
from trt_fuse.builder.checks.compare import Tolerance
from trt_fuse.builder.checks.rounding import check_rounding
from trt_fuse.builder.common.profile import resolve_profile
from trt_fuse.builder.common.signature import model_inputs
from trt_fuse.graph_passes.io.model_io import Model

RNG = np.random.default_rng(0)
W = RNG.standard_normal((16, 16), np.float32) / 4
CONSTANTS = {
    "w": W,
    "zero": np.float32(0),
    "one": np.float32(1),
    "third": np.float32(1 / 3),
    "hundred": np.float32(100),
    "far": np.float32(4000),
    "length": np.float32(2100),
    "first": [0],
    "last": [1],
    "k": [4],
    "axis": np.int64(1),
}


def with_rounded(model, names, dtype):
    """Converts only these tensors to 16 bits, and keeps their readers in FP32."""
    model = onnx.ModelProto.FromString(model.SerializeToString())
    nodes = []
    for node in model.graph.node:
        nodes.append(node)
        if (name := node.output[0]) in names:
            node.output[0] = f"{name}_wide"
            to = onnx.TensorProto.DataType.Value(dtype.upper())
            nodes.append(onnx.helper.make_node("Cast", [f"{name}_wide"], [f"{name}_16"], to=to))
            nodes.append(onnx.helper.make_node("Cast", [f"{name}_16"], [name], to=1))
    graph = model.graph
    graph.CopyFrom(onnx.helper.make_graph(nodes, "g", graph.input, graph.output, graph.initializer))
    return model


def checked(exact, narrow, dtype):
    profile = resolve_profile(model_inputs(exact.proto.graph), None, None, None)
    baseline = dataclasses.replace(run_baseline(exact, [profile], [], []), precision=dtype)
    return check_rounding(exact, narrow, baseline, Tolerance())


@pytest.fixture
def verdict(tmp_path):
    def verdict(body, rounded, dtype, rows=64):
        """`body` makes `d` of `x` and `gate`. The output hides it, as a residual stream does."""
        source = parse(
            f"""(float[{rows},16] x, float[1,2100] mask) => (float[{rows},16] y) {{
                gate = MatMul(x, w)
                {body}
                floats = Cast<to=1>(d)
                mean = ReduceMean<keepdims=0>(floats)
                hidden = Mul(mean, zero)
                y = Add(x, hidden)
            }}""",
            **CONSTANTS,
        )
        exact = Model(source, tmp_path)
        narrow = Model(with_rounded(source, rounded.split(), dtype), tmp_path)
        return checked(exact, narrow, dtype)

    return verdict


each_type = pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
RANGE = "p = Range(zero, length, one)"
CAUSAL = "i = Unsqueeze(p, last) j = Unsqueeze(p, first) g = Sub(i, j) d = GreaterOrEqual(g, zero)"
TOP = "top = ReduceMax<axes=[1]>(gate)"
BROKEN = {
    "causal mask": (f"{RANGE} {CAUSAL}", "p"),
    "scaled positions": (f"r = Range(zero, length, one) p = Mul(r, third) {CAUSAL}", "p"),
    "counted positions": (f"c = CumSum(mask, axis) p = Squeeze(c, first) {CAUSAL}", "p"),
    "position as an index": (f"{RANGE} d = Cast<to=7>(p)", "p"),
    "maximum": (f"{TOP} d = Equal(gate, top)", "top"),
    "at least the maximum": (f"{TOP} d = GreaterOrEqual(gate, top)", "top"),
    "gap to the maximum": (f"{TOP} g = Sub(gate, top) d = Cast<to=9>(g)", "top"),
    "collapsed scores": ("s = Add(gate, far) d = ArgMax<axis=1>(s)", "s"),
    "collapsed ranking": ("s = Add(gate, far) v, d = TopK(s, k)", "s"),
    "collapsed threshold": ("s = Add(gate, far) d = Greater(s, far)", "s"),
}
NEAR_TIES = {
    "maximum": (f"{TOP} d = Equal(gate, top)", "gate"),
    "threshold": ("d = Greater(gate, third)", "gate"),
    "active units": ("s = Sub(gate, third) r = Relu(s) d = Equal(r, zero)", "gate"),
    "best": ("d = ArgMax<axis=1, keepdims=0>(gate)", "gate"),
    "ranking": ("v, d = TopK(gate, k)", "gate"),
    "levels": ("s = Mul(gate, hundred) d = Cast<to=6>(s)", "gate s"),
    "rounded levels": ("s = Mul(gate, hundred) r = Round(s) d = Cast<to=6>(r)", "gate s"),
    "a choice that follows a choice": (
        "c = Greater(gate, third) n = NonZero(c) t = Transpose(n) g = GatherND(gate, t) "
        "d = Greater(g, one)",
        "gate",
    ),
}


@each_type
@pytest.mark.parametrize(("body", "rounded"), BROKEN.values(), ids=BROKEN)
def test_a_broken_decision_fails_though_the_output_hides_it(verdict, body, rounded, dtype):
    check = verdict(body, rounded, dtype)
    assert check.status == "failed"
    assert check.detail.startswith(f"in {dtype}, 'd', from ")


@each_type
def test_a_lost_maximum_fails_even_in_a_single_row(verdict, dtype):
    assert verdict(*BROKEN["maximum"], dtype, rows=1).status == "failed"


@each_type
@pytest.mark.parametrize(("body", "rounded"), NEAR_TIES.values(), ids=NEAR_TIES)
def test_near_ties_may_fall_either_way(verdict, body, rounded, dtype):
    check = verdict(body, rounded, dtype, rows=4096)
    assert check.status == "passed", check.detail


@pytest.mark.parametrize("rows", [1, 64])
@pytest.mark.parametrize(("offset", "status"), [(0, "passed"), (3000, "failed")])
def test_scores_are_judged_apart_from_the_boxes_beside_them(tmp_path, rows, offset, status):
    model = parse(
        f"""(float[{rows},16] x) => (float[5,{rows}] y) {{
            a = MatMul(x, b) s = Sigmoid(a) boxes = Mul(s, side)
            c = Add(x, offset) d = MatMul(c, halves) e = Sub(d, total) score = Sigmoid(e)
            both = Concat<axis=1>(boxes, score)
            y = Transpose(both)
        }}""",
        b=W[:, :4],
        side=np.float32(640),
        offset=np.float32(offset),
        halves=np.full((16, 1), 0.5, np.float32),
        total=np.float32(8 * offset),
    )
    exact = Model(model, tmp_path)
    narrow = Model(with_rounded(model, ["boxes", "c", "d", "score"], "float16"), tmp_path)
    assert checked(exact, narrow, "float16").status == status
