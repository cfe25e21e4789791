import numpy as np
import pytest

from support.graphs import assert_declined, fuse_checked, model_of, vector

LOG_SOFTMAX = "lp = LogSoftmax<axis=1>(x)"
INDEX = "i = Unsqueeze(k, second)"
PICK = f"{INDEX} g = GatherElements<axis=1>(lp, i) r = Squeeze(g, second)"
SOFT = "m = Mul(lp, t) r = ReduceSum<keepdims=0>(m, second)"
MASKED = """skip = Equal(k, minus) keep = Not(skip) safe = Where(keep, k, nought)
    i = Unsqueeze(safe, second) g = GatherElements<axis=1>(lp, i) s = Squeeze(g, second)
    n = Neg(s) r = Where(keep, n, zero) total = ReduceSum<keepdims=0>(r)
    flags = Cast<to=7>(keep) kept = ReduceSum<keepdims=0>(flags) count = Cast<to=1>(kept)"""
INPUTS = "float[N,5] x, int64[N] k, float[N,5] t"
CONSTANTS = {"w": vector(5), "minus": -100, "nought": 0, "tenth": np.float32(0.1)}


def loss(body, outputs="float[N] y", inputs=INPUTS, opset=17, **constants):
    return model_of(f"({inputs}) => ({outputs}) {{ {body} }}", opset, **CONSTANTS | constants)


ROWS = {
    "soft": f"{LOG_SOFTMAX} {SOFT} y = Neg(r)",
    "labels negated": f"{LOG_SOFTMAX} n = Neg(t) m = Mul(n, lp) y = ReduceSum<keepdims=0>(m, last)",
    "log of softmax": f"p = Softmax(x) lp = Log(p) {SOFT} y = Neg(r)",
    "minus logsumexp": f"z = ReduceLogSumExp<axes=[1]>(x) lp = Sub(x, z) {SOFT} y = Neg(r)",
    "weighted": f"l = LogSoftmax(x) lp = Mul(w, l) {SOFT} y = Neg(r)",
    "averaged": f"{LOG_SOFTMAX} m = Mul(t, lp) y = ReduceMean<axes=[1], keepdims=0>(m)",
    "scaled": f"{LOG_SOFTMAX} {SOFT} y = Div(r, tenth)",
    "token log-probability": f"{LOG_SOFTMAX} {PICK} y = Identity(r)",
    "gather for squeeze": f"""{LOG_SOFTMAX} {INDEX} g = GatherElements<axis=-1>(lp, i)
        r = Gather<axis=1>(g, nought) y = Neg(r)""",
    "logsumexp minus logit": f"""{INDEX} g = GatherElements<axis=1>(x, i) r = Squeeze(g, second)
        z = ReduceLogSumExp<axes=[-1], keepdims=0>(x) y = Sub(z, r)""",
    "likelihood node": f'{LOG_SOFTMAX} y = NegativeLogLikelihoodLoss<reduction="none">(lp, k, w)',
    "loss node": 'y = SoftmaxCrossEntropyLoss<reduction="none", ignore_index=1>(x, k, w)',
}


@pytest.mark.parametrize("rows", [1, 5])
@pytest.mark.parametrize("spelling", ROWS)
def test_only_the_plugin_reads_the_logits(spelling, rows):
    outcome = fuse_checked(loss(ROWS[spelling]), {"N": rows})
    assert [n for n in outcome.fused.proto.graph.node if "x" in n.input] == [outcome.plugin]
    assert (outcome.attributes["reduction"], outcome.attributes["extra_output"]) == ("none", "none")


TOTALS = {
    "sum of rows": ("sum", f"{SOFT} y = ReduceSum<keepdims=0>(r)"),
    "mean of rows": ("mean", f"{SOFT} n = Neg(r) y = ReduceMean<keepdims=0>(n)"),
    "sum of all": ("sum", "m = Mul(lp, t) s = ReduceSum<keepdims=0>(m) y = Neg(s)"),
    "mean of all": ("mean", "m = Mul(lp, t) y = ReduceMean<keepdims=0>(m)"),
    "divided by the rows": (
        "mean",
        """m = Mul(lp, t) s = ReduceSum<keepdims=0>(m) d = Shape(lp) n = Gather(d, nought)
        c = Cast<to=1>(n) y = Div(s, c)""",
    ),
    "divided by the elements": (
        "sum",
        "m = Mul(lp, t) s = ReduceSum<keepdims=0>(m) n = Size(m) c = Cast<to=1>(n) y = Div(s, c)",
    ),
    "mean of kept rows": ("mean", f"{MASKED} y = Div(total, count)"),
    "mean of kept and ignored rows": ("none", f"{MASKED} y = ReduceMean<keepdims=0>(r)"),
    "divided by the ignored rows": (
        "sum",
        MASKED.replace("Cast<to=7>(keep)", "Cast<to=7>(skip)") + " y = Div(total, count)",
    ),
    "plain mean of weighted rows": (
        "none",
        'r = NegativeLogLikelihoodLoss<reduction="none">(lp, k, w) y = ReduceMean<keepdims=0>(r)',
    ),
}


@pytest.mark.parametrize("spelling", TOTALS)
def test_a_reduction_is_taken_in_only_if_it_means_the_same(spelling):
    reduction, body = TOTALS[spelling]
    labels = [4, -100, 0] if "skip" in body else [4, 1, 0]
    outcome = fuse_checked(loss(f"{LOG_SOFTMAX} {body}", "float y"), k=labels)
    assert outcome.attributes["reduction"] == reduction
    assert "LogSoftmax" not in outcome.ops


def test_hard_label_smoothing():
    body = f"""{LOG_SOFTMAX} {MASKED} exact = Div(total, count)
        all = ReduceSum<keepdims=0>(lp, second) up = Neg(all) flat = Where(skip, zero, up)
        flat_total = ReduceSum<keepdims=0>(flat) flat_mean = Div(flat_total, count)
        a = Mul(exact, half) b = Mul(flat_mean, tenth) y = Add(a, b)"""
    outcome = fuse_checked(loss(body, "float y"), k=[4, -100, 0])
    assert outcome.attributes["label_smoothing"] == pytest.approx(0.5)
    assert outcome.attributes["extra_output"] == "none"


def test_a_negative_share_of_the_uniform_loss_is_not_smoothing():
    body = f"{LOG_SOFTMAX} {PICK} u = ReduceMean<axes=[1], keepdims=0>(lp) y = Sub(r, u)"
    assert fuse_checked(loss(body)).attributes["label_smoothing"] == 0


def test_soft_label_smoothing():
    body = f"""{LOG_SOFTMAX} a = Mul(t, half) b = Add(a, tenth) m = Mul(lp, b)
        y = ReduceSum<keepdims=0>(m, second)"""
    outcome = fuse_checked(loss(body))
    assert outcome.plugin.input == ["x", "t"]
    assert outcome.attributes["label_smoothing"] == pytest.approx(0.5)


@pytest.mark.parametrize("rest", [SOFT, PICK])
def test_probabilities_as_input(rest):
    outcome = fuse_checked(loss(f"lp = Log(x) {rest} y = Neg(r)"), x=vector(3, 5))
    assert outcome.attributes["from_probabilities"] == 1


def test_negative_indices_still_count_from_the_end():
    assert fuse_checked(loss(f"{LOG_SOFTMAX} {PICK} y = Neg(r)"), k=[-1, -5, 2]).plugins


def test_an_index_that_wraps_onto_the_ignored_class_is_not_ignored():
    model = loss(f"{LOG_SOFTMAX} {MASKED} y = Div(total, count)", "float y", minus=4)
    assert fuse_checked(model, k=[-1, 4, 2]).attributes["reduction"] == "mean"


@pytest.mark.parametrize("index", [2**40 + 1, -(2**31)])
def test_an_ignore_index_that_the_plugin_cannot_take(index):
    model = loss(f"y = SoftmaxCrossEntropyLoss<ignore_index={index}>(x, k)", "float y")
    assert abs(fuse_checked(model, k=[1, index, 2]).attributes["ignore_index"]) < 2**31


@pytest.mark.parametrize("rows", [2, 3])
def test_indices_may_have_fewer_rows_than_the_logits(rows):
    model = loss(f"{LOG_SOFTMAX} {PICK} y = Neg(r)", "float[M] y", "float[N,5] x, int64[M] k")
    assert fuse_checked(model, {"M": rows}).plugins


@pytest.mark.parametrize("sizes", [{"N": 1}, {"M": 1}, {}])
def test_soft_labels_that_may_broadcast(sizes):
    body = f"{LOG_SOFTMAX} {SOFT} y = ReduceMean<keepdims=0>(r)"
    assert fuse_checked(loss(body, "float y", "float[N,5] x, float[M,5] t"), sizes).plugins


@pytest.mark.parametrize(
    ("body", "other", "extra"),
    [
        (f"{LOG_SOFTMAX} {PICK} y = Neg(r)", "lp", "log_softmax"),
        (f"p = Softmax(x) lp = Log(p) {SOFT} y = Neg(r)", "p", "softmax"),
        (f"p = Softmax(x) lp = Log(p) {SOFT} y = Neg(r)", "lp", "softmax"),
        ('y, lp = SoftmaxCrossEntropyLoss<reduction="none">(x, k)', "lp", "log_softmax"),
    ],
)
def test_the_plugin_writes_the_softmax_for_other_readers(body, other, extra):
    outcome = fuse_checked(loss(body, f"float[N] y, float[N,5] {other}"))
    assert outcome.attributes["extra_output"] == extra
    assert not {"Softmax", "LogSoftmax"} & set(outcome.ops)


def test_losses_that_share_nodes_are_a_site_each():
    body = f"{LOG_SOFTMAX} {SOFT} y = Neg(r) s = ReduceSum<keepdims=0>(m) {INDEX} "
    body += "g = GatherElements<axis=1>(lp, i)"
    outcome = fuse_checked(loss(body, "float[N] y, float s, float[N,1] g"))
    assert len(outcome.plugins) == 3
    assert "LogSoftmax" not in outcome.ops


def test_multiples_of_a_loss_share_one_plugin():
    body = "y = SoftmaxCrossEntropyLoss(x, k) a = Mul(y, two) b = Neg(a)"
    assert len(fuse_checked(loss(body, "float y, float a, float b")).plugins) == 1


def test_a_language_model_s_half_precision_logits_are_not_widened_first():
    body = """wide = Cast<to=1>(x) flat = Reshape(wide, to) labels = Reshape(k, last)
        y = SoftmaxCrossEntropyLoss(flat, labels)"""
    outcome = fuse_checked(loss(body, "float y", "float16[B,S,5] x, int64[B,S] k", to=[-1, 5]))
    assert "Cast" not in outcome.ops


@pytest.mark.parametrize(
    "body",
    [
        "u = Transpose<perm=[0,2,1]>(x) y = SoftmaxCrossEntropyLoss(u, k)",
        "l = LogSoftmax(x) u = Transpose<perm=[0,2,1]>(l) y = NegativeLogLikelihoodLoss(u, k)",
    ],
)
def test_a_transpose_of_the_class_axis_becomes_the_axis_attribute(body):
    outcome = fuse_checked(loss(body, "float y", "float[5,5,5] x, int64[5,5] k"))
    assert (outcome.plugin.input[0], outcome.attributes["axis"]) == ("x", 2)


def test_a_transpose_that_also_swaps_rows_stays():
    body = "u = Transpose<perm=[1,2,0]>(x) y = SoftmaxCrossEntropyLoss(u, k)"
    assert (
        fuse_checked(loss(body, "float y", "float[5,5,5] x, int64[5,5] k")).plugin.input[0] == "u"
    )


def test_a_reshape_between_log_softmax_and_loss():
    body = "l = LogSoftmax(x) u = Reshape(l, to) y = NegativeLogLikelihoodLoss(u, k)"
    model = loss(body, "float y", "float[2,3,5] x, int64[6] k", to=[-1, 5])
    assert "LogSoftmax" not in fuse_checked(model).ops


NEAR_MISSES = {
    "sum over rows": (f"lp = LogSoftmax<axis=0>(x) {SOFT} y = Neg(r)", "axis", "class axis 0"),
    "pick along rows": (f"lp = LogSoftmax<axis=0>(x) {PICK} y = Neg(r)", "axis", "along axis 1"),
    "weights for each row": (
        f"l = LogSoftmax(x) lp = Mul(l, column) {SOFT} y = Neg(r)",
        "operand",
        "[5,1]",
    ),
    "products read": (
        f"{LOG_SOFTMAX} {SOFT} z = ReduceMax<axes=[0], keepdims=0>(m) y = Add(r, z)",
        "outside_reader",
        "'m'",
    ),
    "entropy": (
        f"{LOG_SOFTMAX} p = Exp(lp) m = Mul(p, lp) y = ReduceSum<keepdims=0>(m, second)",
        "cycle",
        "'lp'",
    ),
}


@pytest.mark.parametrize("case", NEAR_MISSES)
def test_near_miss_with_all_sizes_equal(case):
    body, code, words = NEAR_MISSES[case]
    model = loss(body, "float[5] y", INPUTS.replace("N", "5"), column=vector(5, 1))
    assert_declined(model, code, words)


def test_two_picks_in_a_row_are_declined():
    body = f"{LOG_SOFTMAX} y = GatherElements<axis=1>(lp, k)"
    assert_declined(loss(body, "float[N,2] y", "float[N,5] x, int64[N,2] k"), "shape", "[N,2]")


def test_an_old_log_softmax_over_several_axes_is_not_matched():
    body = f"{LOG_SOFTMAX} m = Mul(lp, t) y = ReduceSum<axes=[1]>(m)"
    model = loss(body, "float[2,1,4] y", "float[2,3,4] x, float[2,3,4] t", opset=12)
    assert fuse_checked(model).fused.proto == model.proto
