"""A projection and its loss become one node, or else leave the loss to softmax_cross_entropy."""

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.graphs import fuse_checked, model_of, vector
from support.heads import CLASSES, HIDDEN, LOSS, head, loss_and_logits
from trt_fuse import InputError, models
from trt_fuse.graph_passes import expand, fuse
from trt_fuse.graph_passes.io.external_data import refer_to
from trt_fuse.graph_passes.io.model_io import Model
from trt_fuse.graph_passes.ir.pruning import keep_outputs

SIZES = {"b": 2, "t": 4}
LOGITS = "logits = MatMul(x, w)"
PICK = "column = Unsqueeze(labels, last) picked = GatherElements<axis = 2>(logp, column)"


def fused(model, sizes=SIZES, **given):
    outcome = fuse_checked(model, sizes, **given)
    assert (outcome.plugin.op_type, outcome.codes) == ("LinearCrossEntropy", [])
    assert not {"MatMul", "Gemm", "Softmax", "LogSoftmax", "ReduceLogSumExp"} & set(outcome.ops)
    return outcome


@pytest.mark.parametrize(
    ("projection", "with_bias", "transposes"),
    [
        (LOGITS, 0, 1),
        ("tied = Transpose(table) logits = MatMul(x, tied)", 0, 0),
        ("p = MatMul(x, w) logits = Add(p, bias)", 1, 1),
        ("p = MatMul(x, w) shared = Identity(bias) logits = Add(shared, p)", 1, 1),
        ("r = Reshape(x, rows_of_hidden) logits = Gemm<transB = 1>(r, table, bias)", 1, 0),
        ("r = Reshape(x, rows_of_hidden) logits = Gemm(r, w)", 0, 1),
        ("r = Reshape(x, rows_of_hidden) u = Transpose(w) logits = Gemm<transB = 1>(r, u)", 0, 1),
    ],
)
def test_each_spelling_of_the_projection(projection, with_bias, transposes):
    outcome = fused(head(f"{projection} {LOSS}"), labels=[[0, -100, 4, 2], [1, 3, -100, 0]])
    attributes = outcome.attributes
    assert (attributes["with_bias"], attributes["ignore_index"]) == (with_bias, -100)
    assert outcome.ops.count("Transpose") == transposes


@pytest.mark.parametrize(
    ("body", "output", "reduction"),
    [
        (f"logp = LogSoftmax(logits) {PICK} loss = Squeeze(picked, last)", "[b,t]", "none"),
        (f"p = Softmax(logits) logp = Log(p) {PICK} loss = Neg(picked)", "[b,t,1]", "none"),
        (f"logp = LogSoftmax(logits) {PICK} loss = ReduceSum<keepdims = 0>(picked)", "", "sum"),
        (
            f"logp = Identity(logits) {PICK} total = ReduceLogSumExp<axes = [2]>(logits) "
            "loss = Sub(picked, total)",
            "[b,t,1]",
            "none",
        ),
        (
            "moved = Transpose<perm = [0,2,1]>(logits) "
            'loss = SoftmaxCrossEntropyLoss<reduction = "none">(moved, labels)',
            "[b,t]",
            "none",
        ),
        (
            "logp = LogSoftmax(logits) moved = Transpose<perm = [0,2,1]>(logp) "
            "loss = NegativeLogLikelihoodLoss(moved, labels)",
            "",
            "mean",
        ),
    ],
)
def test_each_spelling_of_the_loss(body, output, reduction):
    outcome = fused(head(f"{LOGITS} {body}", f"float{output} loss"))
    assert outcome.attributes["reduction"] == reduction
    assert outcome.plugin.input[0] == "x"


def test_shifted_logits_become_shifted_hidden_states_and_are_measured_without_existing():
    body = """
        p = MatMul(x, w)
        wide = Cast<to = 1>(p)
        shifted = Slice(wide, first, last, second)
        next = Slice(labels, second, end, second)
        sizes = Shape(shifted)
        classes = Gather(sizes, last)
        target = Concat<axis = 0>(last, classes)
        flat = Reshape(shifted, target)
        targets = Reshape(next, last)
        loss = SoftmaxCrossEntropyLoss(flat, targets)
        shape = Shape(wide)
        count = Size(shifted)
    """
    outcome = fused(head(body, "float loss, int64[3] shape, int64 count", dtype="float16"))
    slices = [node.input[0] for node in outcome.fused.proto.graph.node if node.op_type == "Slice"]
    assert sorted(slices) == ["labels", "x"]
    assert "Cast" not in outcome.ops


SHIFTED_AFTERWARDS = f"""{LOGITS}
    whole = LogSoftmax(logits)
    logp = Slice(whole, first, last, axes)
    next = Slice(labels, second, end, second)
    column = Unsqueeze(next, last)
    loss = GatherElements<axis = 2>(logp, column)
"""


def test_log_probabilities_may_be_shifted_after_the_softmax():
    fused(head(SHIFTED_AFTERWARDS, "float[b,u,1] loss", axes=[-2]))
    outputs = f"float[b,u,1] loss, float[b,t,{CLASSES}] logits"
    outcome = fuse_checked(head(SHIFTED_AFTERWARDS, outputs, axes=[-2]), SIZES)
    assert outcome.plugin.op_type == "SoftmaxCrossEntropy"


def test_classes_that_are_cut_after_the_softmax_still_count_in_it():
    assert not fuse_checked(head(SHIFTED_AFTERWARDS, "float[b,u,1] loss", axes=[-1]), SIZES).plugins


def test_a_gemm_whose_rows_are_regrouped_by_computed_sizes():
    body = f"""
        r = Reshape(x, rows_of_hidden)
        p = Gemm<transB = 1>(r, table, bias)
        rows = Shape<end = 2>(x)
        classes = Shape<start = 1>(p)
        target = Concat<axis = 0>(rows, classes)
        logits = Reshape<allowzero = 1>(p, target)
        logp = LogSoftmax(logits) {PICK}
        loss = Squeeze(picked, last)
    """
    fused(head(body, "float[b,t] loss"), labels=[[0, -1, 4, 2], [1, 3, -5, 0]])


@pytest.mark.parametrize(("axis", "perm"), [(2, [0, 1, 2]), (1, [0, 2, 1])])
def test_fewer_labels_than_rows(axis, perm):
    body = f"""{LOGITS}
        moved = Transpose<perm = {perm}>(logits)
        logp = LogSoftmax<axis = {axis}>(moved)
        column = Unsqueeze(some, axes)
        loss = GatherElements<axis = {axis}>(logp, column)"""
    model = head(body, "float[?,?,?] loss", inputs=", int64[b,u] some", axes=[axis])
    fused(model, SIZES | {"u": 3}, some=[[0, -1, 4], [1, 3, -2]])


def test_before_opset_13():
    body = f"""{LOGITS} logp = LogSoftmax<axis = 2>(logits) column = Unsqueeze<axes = [2]>(labels)
        loss = GatherElements<axis = 2>(logp, column)"""
    fused(head(body, "float[b,t,1] loss", opset=11))


def test_external_weights_are_not_read():
    model = head(f"{LOGITS} {LOSS}", w=vector(HIDDEN, 100), rows_of_classes=[-1, 100])
    (weight,) = (tensor for tensor in model.proto.graph.initializer if tensor.name == "w")
    refer_to(weight, "missing.data", 0)
    result, report = fuse(model)
    assert [site.fusion for site in report.fused] == ["linear_cross_entropy"]
    assert weight in result.proto.graph.initializer


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_sample_language_model_once_its_logits_are_dropped(dynamic, tmp_path):
    model = Model(models.language_model(dynamic=dynamic), tmp_path)
    keep_outputs(model.proto, ["loss"])
    kinds = [site.fusion for site in fuse_checked(model).report.fused]
    assert (kinds[-1], kinds.count("softmax_cross_entropy")) == ("linear_cross_entropy", 0)


def test_logits_that_are_an_output_name_the_remedy():
    outcome = fuse_checked(loss_and_logits())
    assert (outcome.plugin.op_type, outcome.codes) == ("SoftmaxCrossEntropy", ["outside_reader"])
    assert "--outputs loss drops it" in outcome.report.skipped[0].reason


FLAT = "flat = Reshape(logits, rows_of_classes) targets = Reshape(labels, last)"
NEAR_MISSES = {
    "read": (f"{LOGITS} {LOSS} best = ArgMax(logits)", "outside_reader", "read by node 'best'"),
    "weights": (
        f"{LOGITS} {FLAT} loss = SoftmaxCrossEntropyLoss(flat, targets, positive)",
        "operand",
        "class weights",
    ),
    "soft": (
        f"{LOGITS} logp = LogSoftmax(logits) m = Mul(logp, soft) loss = ReduceSum<keepdims = 0>(m)",
        "operand",
        "soft labels",
    ),
    "capped": (f"p = MatMul(x, w) logits = Tanh(p) {LOSS}", "operand", "Tanh 'logits' changes"),
    "two biases": (
        f"p = MatMul(x, w) q = Add(p, bias) logits = Add(q, bias) {LOSS}",
        "operand",
        "Add 'logits' changes",
    ),
    "residual": (f"p = MatMul(x, w) logits = Add(p, soft) {LOSS}", "operand", "one bias a class"),
    "alpha": (
        f"r = Reshape(x, rows_of_hidden) logits = Gemm<alpha = 2.0>(r, w) {LOSS}",
        "operand",
        "alpha is 2",
    ),
    "some classes": (
        f"p = MatMul(x, padded) logits = Slice(p, first, last, last) {LOSS}",
        "axis",
        "only some of the classes",
    ),
    "other axis": (
        f"{LOGITS} loss = SoftmaxCrossEntropyLoss(logits, columns)",
        "axis",
        "aren't the axis that the projection makes",
    ),
    "split rows": (
        "p = MatMul(x, doubled) flat = Reshape(p, rows_of_classes) "
        "both = Concat<axis = 1>(labels, labels) targets = Reshape(both, last) "
        "loss = SoftmaxCrossEntropyLoss(flat, targets)",
        "shape",
        "keep each row of classes whole",
    ),
}


@pytest.mark.parametrize(("body", "code", "words"), NEAR_MISSES.values(), ids=NEAR_MISSES)
def test_a_near_miss_falls_to_softmax_cross_entropy(body, code, words):
    model = head(
        body,
        inputs=f", float[b,t,{CLASSES}] soft, int64[b,{CLASSES}] columns",
        positive=vector(CLASSES),
        padded=vector(HIDDEN, CLASSES + 1),
        doubled=vector(HIDDEN, 2 * CLASSES),
    )
    outcome = fuse_checked(model, SIZES)
    assert (outcome.plugin.op_type, outcome.codes) == ("SoftmaxCrossEntropy", [code])
    assert words in outcome.report.skipped[0].reason
    assert outcome.fused.proto == fuse(model, ["softmax_cross_entropy"])[0].proto


def test_a_wider_bias_is_not_rounded():
    body = f"p = MatMul(x, w) wide = Cast<to = 1>(p) logits = Add(wide, exact) {LOSS}"
    outcome = fuse_checked(head(body, dtype="float16", exact=vector(CLASSES)))
    assert (outcome.plugin.op_type, outcome.codes) == ("SoftmaxCrossEntropy", ["dtype"])


def test_softmax_cross_entropy_alone_still_takes_the_site():
    outcome = fuse_checked(head(f"{LOGITS} {LOSS}"), fusions=["softmax_cross_entropy"])
    assert (outcome.plugin.op_type, outcome.codes) == ("SoftmaxCrossEntropy", [])


@pytest.mark.parametrize(
    ("operands", "words"),
    [
        ("x, w, labels", r"weight of \(classes, hidden\)"),
        ("x, table, last", "a label for each row"),
        ("x, table, x", "labels in INT32 or INT64"),
        ("x, table, labels, bias", "if with_bias, bias"),
    ],
)
def test_a_node_that_the_plugin_would_refuse_is_refused(operands, words):
    attributes = 'with_bias = 0, reduction = "sum", ignore_index = -100'
    with pytest.raises(InputError, match=words):
        expand(
            head(f"loss = trt_fuse.LinearCrossEntropy<{attributes}>({operands})", "float[1] loss")
        )


def moved_rows(rng):
    """Logits after random moves, cuts and casts. Sizes often coincide, so they prove nothing."""
    shape = [int(size) for size in rng.choice([[3, 3, 3, 3], [2, 3, 4, 5], [4, 1, 4, 4]])]
    first = "n" if rng.random() < 0.5 else shape[0]
    inputs = f"float[{first},{shape[1]},{shape[2]},{HIDDEN}] x"
    constants, lines = {"w": vector(HIDDEN, shape[3]) - 1}, ["v0 = MatMul(x, w)"]
    like, sizes = np.empty(shape), {"n": shape[0]}
    for index in range(rng.integers(1, 5)):
        name, axis = f"c{index}", int(rng.integers(like.ndim))
        kind = rng.choice(["Transpose", "Slice", "Gather", "Reshape", "Unsqueeze", "Add"])
        if kind == "Transpose":
            perm = rng.permutation(like.ndim).tolist()
            like, step = like.transpose(perm), f"Transpose<perm = {perm}>(v{index})"
        elif kind == "Slice" and like.shape[axis] > 1:
            like, constants[name] = like.take(range(1, like.shape[axis]), axis), [axis - like.ndim]
            step = f"Slice(v{index}, second, end, {name})"
        elif kind == "Gather" and like.ndim > 2:
            like, constants[name] = like.take(-1, axis), np.int64(-1)
            step = f"Gather<axis = {axis}>(v{index}, {name})"
        elif kind == "Reshape" and like.ndim > 2 and axis:
            like = like.reshape(*like.shape[: axis - 1], -1, *like.shape[axis + 1 :])
            constants[name] = [*[0] * (axis - 1), -1, *like.shape[axis:]]
            step = f"Reshape(v{index}, {name})"
        elif kind == "Unsqueeze":
            like, constants[name] = np.expand_dims(like, axis), [axis]
            step = f"Unsqueeze(v{index}, {name})"
        else:
            constants[name], step = vector(like.shape[-1]), f"Add(v{index}, {name})"
        lines.append(f"v{index + 1} = {step}")
    axis = int(rng.choice([like.ndim - 1, rng.integers(like.ndim)]))
    picks = [1 if each == axis else size for each, size in enumerate(like.shape)]
    text = f"""({inputs}, int64{picks} labels) => (float{picks} y, int64[?] sizes) {{
        {" ".join(lines)}
        sizes = Shape(v{rng.integers(len(lines))})
        logp = LogSoftmax<axis = {axis}>(v{len(lines) - 1})
        y = GatherElements<axis = {axis}>(logp, labels) }}"""
    labels = rng.integers(-like.shape[axis], like.shape[axis], picks)
    return model_of(text, end=[2**62], **constants), sizes, labels


@settings(max_examples=120, derandomize=True, database=None, deadline=None)
@given(st.integers(0, 2**32))
def test_random_moves_of_the_logits_never_change_a_result(seed):
    model, sizes, labels = moved_rows(np.random.default_rng(seed))
    outcome = fuse_checked(model, sizes, labels=labels)
    is_fused = outcome.plugin.op_type == "LinearCrossEntropy"
    assert is_fused == ("MatMul" not in outcome.ops) == (not outcome.codes), onnx.printer.to_text(
        model.proto
    )
