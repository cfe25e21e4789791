import numpy as np
import onnx
import pytest

from support.graphs import feed_for, fuse_checked, model_of, run, vector
from trt_fuse.errors import InputError
from trt_fuse.graph_passes import fuse, repair


def mended(model, *words):
    before = model.proto.SerializeToString()
    result, (warning,) = repair(model)
    assert model.proto.SerializeToString() == before
    assert all(word in warning for word in words), warning
    onnx.checker.check_model(result.proto, full_check=True)
    assert repair(result) == (result, [])
    return result


def test_a_sound_model_is_not_even_copied():
    model = model_of("(float[2] x) => (float[2] y) { y = Neg(x) }")
    assert repair(model)[0] is model


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
def test_float_labels_are_class_probabilities(reduction):
    shape = "[N,3]" * (reduction == "none")
    text = f"""(float[N,4,3] x, float[N,4,3] t) => (float{shape} y) {{
        y = SoftmaxCrossEntropyLoss<reduction="{reduction}", ignore_index=-100>(x, t, w)
    }}"""
    model = mended(model_of(text, w=vector(4)), "'y'", "float labels")
    x, t = (feed := feed_for(model)).values()
    rows = -(vector(4, 1) * t * (x - np.log(np.exp(x).sum(1, keepdims=True)))).sum(1)
    want = {"none": rows, "sum": rows.sum(), "mean": rows.mean()}[reduction]
    np.testing.assert_allclose(run(model, feed)[0], want, 1e-4, 1e-5)
    assert fuse_checked(model).attributes["reduction"] == reduction


def test_weights_of_another_type():
    text = "(float16[2,4] x, int64[2] k) => (float16 y) { y = SoftmaxCrossEntropyLoss(x, k, w) }"
    model = mended(model_of(text, w=vector(4)), "weights")
    (got,) = run(model, feed_for(model, x=np.zeros((2, 4))))
    assert got == pytest.approx(np.log(4), 1e-3)


def test_a_scalar_declared_for_a_loss_of_each_row():
    text = """(float[N,4] x, int64[N] k) => (float y) {
        y = SoftmaxCrossEntropyLoss<reduction="none">(x, k)
    }"""
    model = mended(model_of(text), "'y' is declared as FLOAT []", "gives FLOAT [N]")
    assert model.proto.graph.output[0] == onnx.helper.make_tensor_value_info("y", 1, ["N"])


def test_stale_declarations_of_intermediates_share_one_warning():
    text = """(float[2] x) => (float[2] y) <float16[2] g, float[3] h> {
        g = Neg(x) h = Neg(g) y = Abs(h)
    }"""
    model = mended(model_of(text), "'g' is declared as FLOAT16 [2]", "1 more")
    want = [onnx.helper.make_tensor_value_info(name, 1, [2]) for name in "gh"]
    assert model.proto.graph.value_info == want


def test_a_concat_of_two_float_types_takes_the_wider():
    text = "(float16[1] a, float[1] b) => (float[2] y) { y = Concat<axis=0>(a, b) }"
    model = mended(model_of(text), "FLOAT and FLOAT16")
    assert run(model, feed_for(model, a=[0.5], b=[1e6]))[0].tolist() == [0.5, 1e6]


def test_nodes_out_of_order():
    model = mended(model_of("(float[2] x) => (float[2] y) { y = Abs(h) h = Neg(x) }"), "order")
    assert [node.op_type for node in model.proto.graph.node] == ["Neg", "Abs"]


def test_a_fault_in_a_branch_may_never_run():
    model = model_of("""(float[2] x, bool c) => (float[2] y) {
        y = If(c) <
            then_branch = yes () => (float a) { a = Squeeze(x, first) },
            else_branch = no () => (float[2] b) { b = Neg(x) }>
    }""")
    assert repair(model) == (model, [])


@pytest.mark.parametrize(
    "body",
    ['y = STFT(x, step, "", step)', "y = Det(v)", "y = MaxPool<kernel_shape=[2]>(v)"],
)
def test_shapes_that_only_onnx_is_known_to_reject_are_left_to_tensorrt(body):
    text = f"(float[1,64] x, float[4] v) => (float[?,?,?,?] z) {{ {body} z = Neg(y) }}"
    model = model_of(text, step=np.int64(8))
    assert repair(model) == (model, [])
    assert fuse(model)[0].proto == model.proto


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("y = SoftmaxCrossEntropyLoss(x, v)", r"'y'.*float labels of shape \[2,4\], not \[2\]"),
        ("y = NegativeLogLikelihoodLoss(x, x)", "'y'.*INT32 or INT64 labels, not FLOAT"),
        ("y = SoftmaxCrossEntropyLoss(x, k, v)", r"'y'.*weights of shape \[4\], not \[2\]"),
        ("y = SoftmaxCrossEntropyLoss(v, k)", "'y'.*rank 2 or more"),
        ("y = SoftmaxCrossEntropyLoss(x)", "'y'.*1 inputs"),
        ('y = SoftmaxCrossEntropyLoss<reduction="avg">(x, k)', "'y'.*not 'avg'"),
        ("y = Concat<axis=0>(v, k)", "'y'.*'v' is FLOAT, 'k' is INT64"),
        ("y = Add(x, v)", r"'y' \(Add\).*\[2,4\], \[2\]"),
        ("y = Transpose<perm=[0,2]>(x)", r"'y' \(Transpose\)"),
        ('y = Einsum<equation="n,n->n">(v, k)', r"'y' \(Einsum\).*one type"),
        ("y = Concat(v, v)", "'y'.*axis"),
        ("y = Constant<value=1.5>()", "'y'.*'value' of type TENSOR"),
        ('y = Add(x, "")', "'y'.*a tensor as 'B'"),
        ("y = Neg(k)", "Output 'y' is declared as FLOAT.*gives INT64"),
        ("y = Neg(absent)", "'y'.*needs 'absent'"),
        ("z = Neg(x)", "output.*needs 'y'"),
        ("y = Neg(x) y = Abs(x)", "'y', which is already defined"),
        ("a = Neg(y) y = Abs(a)", "cycle"),
    ],
)
def test_other_faults_are_refused_with_node_and_cause(body, words):
    model = model_of(f"(float[2,4] x, int64[2] k, float[2] v) => (float y) {{ {body} }}")
    with pytest.raises(InputError, match=words):
        repair(model)
