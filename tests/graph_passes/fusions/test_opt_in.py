"""softmax, transpose, matmul and bmm: fused only when named, and never out of attention."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.graphs import fuse_checked, model_of, vector
from support.heads import LOSS, head
from trt_fuse import InputError, models
from trt_fuse.graph_passes import FUSIONS, expand, fuse
from trt_fuse.graph_passes.io.model_io import Model

OPT_IN = ("softmax", "transpose", "matmul", "bmm")
WEIGHTS = {"w": vector(4, 5), "table": vector(5, 4), "bias": vector(5)}


def small(body, inputs="float[n,3,4] x", output="float[?,?,?] y", opset=17, **constants):
    return model_of(f"({inputs}) => ({output}) {{ {body} }}", opset, **WEIGHTS | constants)


def named(model, fusions=OPT_IN, sizes=None):
    return fuse_checked(model, sizes, fusions=fusions)


def test_none_is_fused_unless_named():
    model = small("p = MatMul(x, w) t = Transpose(p) s = Softmax(t) u = Relu(s) y = Identity(u)")
    assert fuse(model)[0].proto == model.proto
    for name in ("softmax", "transpose", "matmul"):
        assert [site.fusion for site in named(model, [name]).report.fused] == [name]


@pytest.mark.parametrize(
    ("body", "axis", "log", "scale"),
    [
        ("y = Softmax(x)", 2, 0, 1),
        ("y = LogSoftmax<axis = 0>(x)", 0, 1, 1),
        ("s = Mul(half, x) y = Softmax<axis = -2>(s)", 1, 0, 0.5),
        ("s = Div(x, two) n = Neg(s) y = LogSoftmax(n)", 2, 1, -0.5),
    ],
)
def test_softmax_takes_in_its_scale(body, axis, log, scale):
    outcome = named(small(body))
    assert outcome.ops == ["AxisSoftmax"]
    assert [outcome.attributes[name] for name in ("axis", "log", "scale")] == [axis, log, scale]


@pytest.mark.parametrize(
    "body", ["s = Div(two, x)", "s = Mul(x, x)", "s = Mul(x, zero)", "s = Mul(x, two) z = Relu(s)"]
)
def test_what_is_no_scale_or_is_read_elsewhere_stays(body):
    outcome = named(small(f"{body} y = Softmax(s)"))
    assert (outcome.plugin.input, outcome.attributes["scale"]) == (["s"], 1)


def test_softmax_in_fp32_between_casts_stays_narrow():
    body = "f = Cast<to = 1>(x) s = Mul(f, half) p = Softmax(s) y = Cast<to = 10>(p) z = Shape(s)"
    outcome = named(small(body, "float16[n,3,4] x", "float16[n,3,4] y, int64[3] z"))
    assert sorted(outcome.ops) == ["AxisSoftmax", "Shape"]


@pytest.mark.parametrize("attribute", ["", "<axis = 0>", "<axis = -1>"])
@pytest.mark.parametrize("op", ["Softmax", "LogSoftmax"])
def test_before_opset_13_softmax_covers_every_later_axis(op, attribute):
    outcome = named(small(f"y = {op}{attribute}(x)", opset=11))
    assert ("Flatten" in outcome.ops) == ("-1" not in attribute)


@pytest.mark.parametrize("dtype", ["float", "float16", "int32", "int64"])
@pytest.mark.parametrize(("attribute", "perm"), [("", "2,1,0"), ("<perm = [1,0,2]>", "1,0,2")])
def test_transpose(dtype, attribute, perm):
    outcome = named(small(f"y = Transpose{attribute}(x)", f"{dtype}[n,3,4] x", f"{dtype}[?,?,?] y"))
    assert (outcome.ops, outcome.attributes["perm"]) == (["Permute"], perm)


@pytest.mark.parametrize(
    ("body", "ops", "transpose_b"),
    [
        ("y = MatMul(x, w)", ["DenseMatMul"], 0),
        ("t = Transpose(table) y = MatMul(x, t)", ["DenseMatMul"], 1),
        ("y = Gemm<transB = 1>(x, table, bias)", ["DenseMatMul", "Add"], 1),
        ("t = Transpose(w) y = Gemm<transB = 1, beta = 3.0>(x, t)", ["DenseMatMul"], 0),
        ("t = Transpose(x) y = MatMul(x, t)", ["DenseMatMul"], 1),
    ],
)
def test_matmul(body, ops, transpose_b):
    outcome = named(small(body, "float[n,4] x", "float[?,?] y"))
    assert (outcome.ops, outcome.attributes["transpose_b"]) == (ops, transpose_b)


@pytest.mark.parametrize(
    ("perm", "ops"), [([0, 2, 1], ["BatchedMatMul"]), ([1, 0, 2], ["Permute", "BatchedMatMul"])]
)
def test_bmm_takes_in_only_a_transpose_of_the_last_two_axes(perm, ops):
    body = f"t = Transpose<perm = {perm}>(z) y = MatMul(x, t)"
    assert named(small(body, "float[4,4,4] x, float[4,4,4] z")).ops == ops


def test_a_transpose_that_is_only_measured_afterwards_goes():
    body = "t = Transpose<perm = [0,2,1]>(x) y = MatMul(x, t) z = Shape<start = 1>(t)"
    outcome = named(small(body, output="float[?,?,?] y, int64[2] z"))
    assert not {"Permute", "Transpose"} & set(outcome.ops)


@pytest.mark.parametrize(
    ("body", "inputs", "output", "code", "words"),
    [
        ("y = Softmax(x)", "double[3] x", "double[3] y", "dtype", "DOUBLE"),
        ("y = Transpose(x)", "bool[2,3] x", "bool[3,2] y", "dtype", "BOOL"),
        ("y = Transpose(x)", "float[1,3] x", "float[3,1] y", "permutation", "moves no data"),
        ("y = MatMul(x, x)", "int32[3,3] x", "int32[3,3] y", "dtype", "INT32"),
        ("y = MatMul(x, w)", "float[4] x", "float[5] y", "shape", "rank of 'x' is 1"),
        ("y = Gemm<transA = 1>(x, w)", "float[4,4] x", "float[4,5] y", "operand", "transA is 1"),
        ("y = Gemm<alpha = 2.0>(x, w)", "float[4,4] x", "float[4,5] y", "operand", "alpha is 2"),
        ("y = Gemm<beta = 2.0>(x, w, bias)", "float[4,4] x", "float[4,5] y", "operand", "beta"),
        ("y = MatMul(x, z)", "float[n,2,2] x, float[m,2,2] z", "float[?,2,2] y", "shape", "batch"),
        ("y = MatMul(x, z)", "float[2,2] x, float[2,2,2] z", "float[2,2,2] y", "shape", "batch"),
    ],
)
def test_near_misses(body, inputs, output, code, words):
    outcome = named(small(body, inputs, output))
    assert (outcome.plugins, outcome.codes) == ([], [code])
    assert words in outcome.report.skipped[0].reason


def test_quantized_layers_stay():
    body = "d = DequantizeLinear(q, half) y = MatMul(x, d)"
    outcome = named(small(body, q=np.ones((4, 5), np.int8)))
    assert (outcome.plugins, outcome.codes) == ([], ["dtype"])


@pytest.mark.parametrize(
    "body",
    [
        "t = Transpose(w) p = MatMul(w, t) s = Softmax(p) r = ReduceSum(s) y = Add(x, r)",
        "s = Shape(x) both = Concat<axis = 0>(s, s) pairs = Reshape(both, grid) "
        "t = Transpose(pairs) pads = Reshape(t, last) y = Pad(x, pads)",
        """y = If(yes) <
            then_branch = a () => (float[?,?,?] u) {
                t = Transpose(w) r = ReduceSum(t) u = Add(x, r) },
            else_branch = b () => (float[?,?,?] v) { v = Relu(x) }>""",
    ],
    ids=["weights", "shapes", "outer weights"],
)
def test_what_tensorrt_folds_is_passed_over(body):
    outcome = named(small(body, grid=[2, 3], yes=np.True_))
    assert (outcome.plugins, outcome.codes) == ([], [])


def test_the_other_fusions_come_first():
    body = f"tied = Transpose(table) logits = MatMul(x, tied) {LOSS}"
    outcome = named(head(body), (*FUSIONS, *OPT_IN))
    assert (outcome.plugin.op_type, outcome.codes) == ("LinearCrossEntropy", [])


HEADS = """
    q = Transpose<perm = [0,2,1,3]>(x)
    k = Transpose<perm = [0,2,3,1]>(x)
    v = Transpose<perm = [0,2,1,3]>(x)
"""
# More nodes lie near the Softmax on the mask's side than any bounded walk would get past.
WIDE_MASK = " ".join(
    f"m{i} = Add(m{2 * i}, m{2 * i + 1})" if i < 64 else f"m{i} = Neg(mask)"
    for i in range(127, 0, -1)
)
ATTENTIONS = {
    "wide mask": f"{WIDE_MASK} s = MatMul(q, k) a = Mul(s, half) b = Tanh(a) c = Mul(b, two) "
    "d = Neg(c) e = Neg(d) m = Add(m1, e) p = Softmax(m)",
    "summed": "s = MatMul(q, k) m = Sum(s, mask) p = Softmax(m)",
    "triangular": "s = MatMul(q, k) f = Softmax(s) p = Trilu<upper = 0>(f)",
    "spelled out": "s = MatMul(q, k) top = ReduceMax<axes = [-1]>(s) d = Sub(s, top) e = Exp(d) "
    "total = ReduceSum(e, last) p = Div(e, total)",
    "plain": "s = MatMul(q, k) p = Softmax(s)",
    "scaled first": "a = Mul(q, half) b = Mul(k, half) s = MatMul(a, b) p = Softmax(s)",
    "masked": "s = MatMul(q, k) d = Div(s, two) m = Add(mask, d) p = Softmax(m)",
    "selected": "s = MatMul(q, k) c = Less(mask, two) m = Where(c, s, zero) p = Softmax(m)",
    "cast": "s = MatMul(q, k) h = Cast<to = 11>(s) f = Softmax(h) p = Cast<to = 1>(f)",
    "guarded": "s = MatMul(q, k) f = Softmax(s) n = IsNaN(f) p = Where(n, zero, f)",
    "capped": "s = MatMul(q, k) t = Tanh(s) c = Mul(t, two) p = Softmax(c)",
    "einsum": 's = Einsum<equation = "bhid,bhdj->bhij">(q, k) p = Softmax(s)',
    "rotated": "a = Mul(q, half) b = Neg(q) r = Add(a, b) s = MatMul(r, k) p = Softmax(s)",
}


@pytest.mark.parametrize("scores", ATTENTIONS.values(), ids=ATTENTIONS)
def test_attention_stays_whole_between_its_projections(scores):
    body = f"""x = MatMul(source, square) {HEADS} {scores}
        mixed = MatMul(p, v)
        joined = Transpose<perm = [0,2,1,3]>(mixed)
        y = MatMul(joined, w)"""
    inputs = "float[n,3,2,4] source, float[3,3] mask"
    outcome = named(small(body, inputs, "float[n,3,2,5] y", square=vector(4, 4) - 1))
    assert [site.replaces for site in outcome.report.fused] == [("x",), ("y",)]
    assert set(outcome.codes) == {"attention"}
    assert {"q", "k", "v", "mixed", "joined"} < {site.node for site in outcome.report.skipped}


def test_attention_is_seen_through_a_local_function():
    model = model_of(
        f"(float[n,3,2,4] x) => (float[n,2,3,4] y) {{ {HEADS} "
        "s = MatMul(q, k) p = local.Weigh(s) y = MatMul(p, v) }",
        functions='<domain: "local", opset_import: ["" : 17]> Weigh (a) => (b) { b = Softmax(a) }',
    )
    outcome = named(model, ["bmm", "transpose"])
    assert (outcome.plugins, outcome.codes) == ([], ["attention"] * 5)


def test_a_softmax_between_two_layers_is_not_attention():
    outcome = named(small("a = MatMul(x, w) p = Softmax(a) y = MatMul(p, table)"))
    assert outcome.ops == ["DenseMatMul", "AxisSoftmax", "DenseMatMul"]


def test_the_sample_models_keep_their_attention_and_their_other_sites():
    for proto in (models.unet(), models.language_model()):
        model = Model(proto, Path())
        before, after = fuse(model)[1].fused, fuse(model, (*FUSIONS, *OPT_IN))[1].fused
        assert set(before) < set(after)
        assert {site.fusion for site in after}.isdisjoint({"softmax", "bmm"})


@pytest.mark.parametrize(
    ("node", "words"),
    [
        ("AxisSoftmax<axis = 3, log = 0, scale = 1.0>(x)", "an axis that X has"),
        ("AxisSoftmax<axis = 0, log = 2, scale = 1.0>(x)", "log to be 0 or 1"),
        ('Permute<perm = "0,1,1">(x)', "each axis of X once"),
        ('Permute<perm = "0 2 1">(x)', "a perm such as"),
        ("DenseMatMul<transpose_b = 1>(x, w)", "equal inner extents"),
        ("DenseMatMul<transpose_b = 1>(x, x)", "B of rank 2"),
        ("BatchedMatMul<transpose_b = 0>(x, w)", "one known rank"),
    ],
)
def test_a_node_that_the_plugin_would_refuse_is_refused(node, words):
    with pytest.raises(InputError, match=words):
        expand(small(f"y = trt_fuse.{node}"))


STEPS = st.one_of(
    st.permutations(range(3)).map(lambda perm: f"Transpose<perm = {perm}>(A)"),
    st.builds("{}Softmax<axis = {}>(A)".format, st.sampled_from(["", "Log"]), st.integers(-3, 2)),
    st.sampled_from(["MatMul(A, B)", "MatMul(A, w)", "Mul(half, A)", "Div(A, two)", "Tanh(A)"]),
)


@settings(max_examples=100, derandomize=True, database=None, deadline=None)
@given(st.lists(st.tuples(STEPS, st.integers(0, 5)), min_size=1, max_size=6), st.integers(11, 14))
def test_random_chains_keep_their_results(steps, opset):
    """Every axis has one length, so a wrong one would still fit."""
    lines = [
        f"v{index + 1} = " + step.replace("A", f"v{index}").replace("B", f"v{min(other, index)}")
        for index, (step, other) in enumerate(steps)
    ]
    outputs = sorted({len(steps), min(steps[0][1] + 1, len(steps))})
    declared = ", ".join(f"float[3,3,3] v{index}" for index in outputs)
    body = f"v0 = Tanh(x) {' '.join(lines)}"
    outcome = named(small(body, "float[3,3,3] x", declared, opset, w=vector(3, 3) - 1))
    assert fuse(outcome.fused, OPT_IN)[0].proto.graph.node == outcome.fused.proto.graph.node
