"""The emulation, the measure of the error, the definition and the workspace."""

import numpy as np
import onnx
import pytest

from support.attention_8bit import FORMS, OP, call, model_with, some_keys
from support.kernels import BF16, FP16, FP32
from trt_fuse.builder.checks.reference import Evaluator
from trt_fuse.errors import InputError
from trt_fuse.graph_passes import expand
from trt_fuse.plugins.harness.accuracy import relative_error
from trt_fuse.plugins.host import Layer, TensorSpec
from trt_fuse.plugins.ops import evaluate
from trt_fuse.plugins.ops.attention_8bit.emulation import emulate
from trt_fuse.plugins.ops.attention_8bit.error import measure

forms = pytest.mark.parametrize("form", FORMS)


def error_of(attributes, inputs, fp8=True):
    return relative_error(emulate(attributes, inputs, fp8), *evaluate(OP, attributes, inputs))


@pytest.mark.parametrize("keys", [1000, 75600])
def test_the_error_on_standard_normal_inputs_does_not_grow_with_the_keys(keys):
    given = call(BF16, 1, (32,), (keys,), (1, 1), 128)
    assert 0.005 < error_of(*given, fp8=False) < 0.02 < error_of(*given) < 0.045


def test_a_mean_of_the_keys_costs_no_accuracy():
    attributes, (q, k, v) = call(FP32, queries=(300,))
    assert error_of(attributes, [q, k + 50 * k[:, :1], v]) < 0.045


@forms
def test_the_measure_finds_the_error_of_the_whole_output(form):
    attributes, inputs = call(FP16, **FORMS[form])
    (exact,) = evaluate(OP, attributes, inputs)
    assert measure(attributes, inputs, exact) < 1e-5
    assert measure(attributes, inputs, exact * 1.1) == pytest.approx(0.1, 1e-3)
    assert measure(attributes, inputs) == pytest.approx(error_of(attributes, inputs), 0.05)


def test_the_measure_counts_a_stray_nan_and_no_other():
    attributes, inputs = call(FP16)
    (y,) = evaluate(OP, attributes, inputs)
    y[0, 3, 5] = np.nan
    assert measure(attributes, inputs, y) == 1
    inputs[0][0, 3] = np.nan
    assert measure(attributes, inputs, y) < 1e-5
    inputs[0][...] = np.nan
    assert measure(attributes, inputs, y) is None
    assert measure(*call(FP16, queries=(0,))) is None


def assert_defined(attributes, inputs, opset=17):
    model, feed = model_with(attributes, inputs, opset)
    plain = expand(model)
    onnx.checker.check_model(plain.proto, full_check=True)
    (exact,) = evaluate(OP, attributes, inputs)
    np.testing.assert_allclose(Evaluator(plain)(feed)["y"], exact, 1e-4, 1e-5)


@forms
@pytest.mark.parametrize(("dtype", "opset"), [(FP32, 11), (FP16, 18), (BF16, 23)], ids=str)
def test_the_definition_is_exact_attention(form, dtype, opset):
    assert_defined(*call(dtype, **FORMS[form]), opset)


def test_the_definition_ignores_masked_keys_and_gives_zeros_for_none():
    mask = some_keys(2, 70) & [[False], [True]]
    attributes, inputs = call(FP16, mask=mask)
    inputs[1][~mask] = inputs[2][~mask] = np.nan
    assert not evaluate(OP, attributes, inputs)[0][0].any()
    assert_defined(attributes, inputs)


@pytest.mark.parametrize(
    ("options", "spoil", "words"),
    [
        ({"size": 7}, list, "an even head size"),
        ({"size": 130}, list, "at most 128"),
        ({"heads": (4, 3)}, list, "a multiple of K's"),
        ({"mask": np.ones((2, 69))}, list, "an INT32 mask of shape"),
        ({"mask": np.ones((2, 70))}, lambda x: [*x[:3], x[3] > 0], "an INT32 mask"),
        ({}, lambda x: x[:2], "2 inputs"),
        ({}, lambda x: [x[0][:1], *x[1:]], "one batch size"),
        ({}, lambda x: [*x[:2], x[2][:, 1:]], "V with K's batch"),
        ({}, lambda x: [*x[:2], x[2].astype(FP32)], "V in Q's type"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_node_that_the_plugin_would_refuse_is_refused(options, spoil, words):
    attributes, inputs = call(FP16, **options)
    with pytest.raises(InputError, match=words):
        expand(model_with(attributes, spoil(inputs))[0])


@pytest.mark.parametrize("precision", ["auto", "fp16"])
@pytest.mark.parametrize("tokens", [1024, 75600])
def test_the_workspace_is_linear_in_the_tokens(tokens, precision):
    inputs = [TensorSpec((1, tokens, 12, 128), FP16)] * 3
    layer = Layer(OP, {"rotation": "none", "value_precision": precision}, inputs)
    assert 0 < layer.workspace_bytes < sum(spec.nbytes for spec in inputs)
