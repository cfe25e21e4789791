import signal
import threading

import numpy as np
import onnx
import pytest

from support.builder_models import layer_norm, numpy_type, parse
from support.graphs import model_of
from trt_fuse.builder.checks.reference import EvaluationError, Evaluator
from trt_fuse.graph_passes.io.model_io import Model, load_model


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_is_evaluated_in_fp32(tmp_path, dtype, external):
    model = layer_norm(dtype, channels=600)
    gamma, beta, _ = (onnx.numpy_helper.to_array(t).astype(float) for t in model.graph.initializer)
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=external)
    x = np.random.default_rng(0).standard_normal((2, 600, 3, 5)).astype(numpy_type(dtype))
    rows = x.astype(float).transpose(0, 2, 3, 1)
    normed = (rows - rows.mean(-1, keepdims=True)) / np.sqrt(rows.var(-1, keepdims=True) + 1e-5)

    loaded = load_model(tmp_path / "m.onnx")
    before = loaded.proto.SerializeToString()
    evaluate = Evaluator(loaded, ["normed"])
    results = evaluate({"x": x})
    assert evaluate.precision == dtype
    np.testing.assert_allclose(results["normed"], normed * gamma + beta, atol=1e-5)
    np.testing.assert_allclose(results["y"], normed * gamma + beta + rows, atol=1e-5)
    assert loaded.proto.SerializeToString() == before


def test_bf16_is_found_in_casts_constants_and_branches(tmp_path):
    model = parse(
        """(float[1] x, bool flag) => (float[1] y) {
            narrow = Cast<to=16>(x)
            chosen = If(flag) <
                then_branch = a () => (bfloat16[1] sum) {
                    one = Constant<value = bfloat16[1] {16256}>()
                    sum = Add(narrow, one)
                },
                else_branch = b () => (bfloat16[1] negated) { negated = Neg(narrow) }
            >
            y = Cast<to=1>(chosen)
        }"""
    )
    evaluate = Evaluator(Model(model, tmp_path))
    assert evaluate.precision == "bfloat16"
    assert evaluate({"x": np.float32([2**-10]), "flag": np.array(True)})["y"] == 1 + 2**-10


def test_an_ir_version_newer_than_onnx_runtime_still_runs(tmp_path):
    model = parse("(float[1] x) => (float[1] y) { y = Neg(x) }")
    model.ir_version = onnx.IR_VERSION + 1
    assert Evaluator(Model(model, tmp_path))({"x": np.float32([2])})["y"] == -2


def test_two_evaluations_of_a_random_model_draw_the_same_numbers(tmp_path):
    model = Model(parse("() => (float[9] y) { y = RandomNormal<shape=[9]>() }"), tmp_path)
    first, second = Evaluator(model), Evaluator(model)
    assert first.is_random
    np.testing.assert_array_equal(first({})["y"], second({})["y"])


def test_an_output_that_cannot_be_compared_is_an_error(tmp_path):
    model = parse("(float[1] x) => (seq(float[1]) y) { y = SequenceConstruct(x) }")
    with pytest.raises(EvaluationError, match="'y' is not a tensor of numbers"):
        Evaluator(Model(model, tmp_path))({"x": np.float32([1])})


def test_ctrl_c_ends_an_evaluation_that_never_would(tmp_path):
    endless = parse(
        """(float x, bool yes) => (float y) {
            y = Loop("", yes, x) <body = b (int64 i, bool go, float old) => (bool on, float new) {
                on = Identity(go)
                new = Neg(old)
            }>
        }"""
    )
    evaluate = Evaluator(Model(endless, tmp_path))
    interrupt = (threading.main_thread().ident, signal.SIGINT)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job has none
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.2, signal.pthread_kill, interrupt).start()
            evaluate({"x": np.array(1, np.float32), "yes": np.array(True)})
    finally:
        signal.signal(signal.SIGINT, handler)


def test_a_failure_names_the_node_without_onnx_runtimes_boilerplate():
    model = model_of("(float[4] x, int64[1] i) => (float[1] y) { [pick] y = Gather(x, i) }")
    with pytest.raises(EvaluationError, match=r"^in Gather node 'pick': indices element out of"):
        Evaluator(model)({"x": np.zeros(4, np.float32), "i": np.array([9])})
