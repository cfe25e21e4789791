"""Nodes that name a kernel's op, with or without a function in the model."""

import numpy as np
import onnx
import pytest

from support.graphs import assert_same_results, feed_for, model_of, vector
from support.user_kernels import assert_near_miss, function_text, fuse_with, kernel_of
from trt_fuse.graph_passes.fusions.compiled_node import attributes_of
from trt_fuse.graph_passes.user_ops.calls import write_out_calls

DEFINITION = "<slope: float = 0.5> (a) => (y) { e = Elu <alpha: float = @slope> (a) y = Neg(e) }"
KERNEL = kernel_of(DEFINITION)


def model(body, function=None, x="float[n,6]"):
    functions = function_text(function, 17) if function else ""
    return model_of(f"({x} x) => ({x} y) {{ {body} }}", functions=functions, w=vector(6))


def test_nodes_that_only_name_the_op():
    named = model("h = local.Op <slope = 0.25> (x) r = Tanh(h) y = local.Op(r)")
    plain = "a = Elu <alpha = 0.25> (x) h = Neg(a) r = Tanh(h) b = Elu <alpha = 0.5> (r) y = Neg(b)"
    outcome = fuse_with(KERNEL, named, reference=model(plain))
    assert [attributes_of(node)["slope"] for node in outcome.plugins] == [0.25, 0.5]


@pytest.mark.parametrize(
    ("call", "function", "slope"),
    [
        ("local.Op <slope = 0.25>", DEFINITION, 0.25),
        ("local.Op", DEFINITION.replace("0.5", "2.0"), 2.0),
        ("local.Op", "(v) => (w) { t = Elu <alpha = 3.0> (v) w = Neg(t) }", 3.0),
    ],
)
def test_a_call_gets_the_parameters_of_the_models_own_function(call, function, slope):
    outcome = fuse_with(KERNEL, model(f"y = {call} (x)", function))
    assert outcome.ops[0] == "CompiledKernel"
    assert attributes_of(outcome.plugin) == {"slope": np.float32(slope)}


def test_a_site_inside_a_function_of_another_name():
    function = function_text(DEFINITION, 17).replace("Op", "Block")
    text = "(float[n,6] x) => (float[n,6] y) { y = local.Block <slope = 0.25> (x) }"
    assert fuse_with(KERNEL, model_of(text, functions=function)).ops == ["CompiledKernel"]


@pytest.mark.parametrize(
    "function",
    [
        "(v) => (w) { t = Relu(v) w = Neg(t) }",
        "(v) => (w) { s = Exp(v) t = Elu(s) w = Neg(t) }",
        "(v) => (w) { s = Elu(v) t = Neg(s) w = Exp(t) }",
    ],
)
def test_a_function_that_only_shares_the_name(function):
    assert_near_miss(KERNEL, model("y = local.Op(x)", function), "operand", "neither the kernel's")


@pytest.mark.parametrize(
    ("call", "words"),
    [
        ("local.Op <other = 1> (x)", "no attribute 'other'"),
        ('local.Op <slope = "0; asm(trap)"> (x)', "slope is not one finite float"),
        ("local.Op <slope = [1.0, 2.0]> (x)", "slope is not one finite float"),
        ("local.Op(x, w)", "1 input(s) and 1 output(s)"),
    ],
)
def test_a_call_that_does_not_fit(call, words):
    assert_near_miss(KERNEL, model(f"y = {call}"), "operand", words)


WIDENED = "(a) => (y) { w = Cast <to = 1> (a) e = Exp(w) y = CastLike(e, a) }"
HALVES = "(a) => (y) { p, q = Split <axis = 1> (a) y = Concat <axis = 1> (q, p) }"


@pytest.mark.parametrize(
    ("text", "own", "opset", "plain"),
    [
        (WIDENED, 18, 13, "y = Exp(x)"),
        (WIDENED, 18, 14, "y = Exp(x)"),
        (
            HALVES,
            13,
            18,
            "p, q = Split <axis = 1, num_outputs = 2> (x) y = Concat <axis = 1> (q, p)",
        ),
    ],
)
def test_a_definition_is_spelled_for_the_models_opset(text, own, opset, plain):
    kernel = kernel_of(text, own)
    named, reference = (
        model_of(f"(float[n,6] x) => (float[n,6] y) {{ {body} }}", opset)
        for body in ("y = local.Op(x)", plain)
    )
    assert fuse_with(kernel, named, reference).plugins
    unfused = write_out_calls(named, [kernel.fusion])
    onnx.checker.check_model(unfused.proto, full_check=True)
    assert_same_results(reference, unfused, feed_for(named))


def test_an_op_whose_meaning_differs_in_the_models_opset():
    kernel = kernel_of("(a) => (y) { y = DFT(a) }", 20)
    named = model_of("(float[2,4,4,2] x) => (float[2,4,4,2] y) { y = local.Op(x) }", 17)
    assert_near_miss(kernel, named, "opset", "DFT")
