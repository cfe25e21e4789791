"""Which subgraphs a user's kernel takes, and the reasons that it gives for the others."""

import numpy as np
import onnx
import pytest

import trt_fuse
from support.graphs import model_of, vector
from support.user_kernels import (
    LLAMA_NORM,
    assert_near_miss,
    function_text,
    fuse_with,
    kernel_of,
    norm_model,
    rms_norm,
)
from trt_fuse.graph_passes import fuse
from trt_fuse.graph_passes.fusions.compiled_node import attributes_of

UNARY = "(float[n,6] x) => (float[n,6] y)"


def edited(*changes):
    body = LLAMA_NORM
    for old, new in changes:
        assert old in body
        body = body.replace(old, new)
    return body


@pytest.mark.parametrize("x", ["float[n,t,8]", "float16[n,8]", "float[8]"])
@pytest.mark.parametrize(
    ("opset", "changes"),
    [
        (17, []),
        (13, [("CastLike(unit, x)", "Cast <to = TYPE> (unit)")]),
        (17, [("Add(mean, eps)", "Add(eps, mean)"), ("Mul(w, narrow)", "Mul(narrow, w)")]),
        (17, [("Pow(wide, two)", "Mul(wide, wide)"), ("Div(one, root)", "Reciprocal(root)")]),
        (17, [("inverse = Div(one, root)", ""), ("Mul(wide, inverse)", "Div(wide, root)")]),
        (17, [("[-1]>", "[LAST], keepdims = 1>")]),
        (18, [("<axes = [-1]> (squares)", "(squares, last)")]),
        (21, [("<axes = [-1]> (squares)", "<noop_with_empty_axes = 0> (squares, last)")]),
    ],
)
def test_each_spelling_becomes_one_node(x, opset, changes):
    body = edited(*changes).replace("LAST", str(x.count(",")))
    body = body.replace("TYPE", "10" if "16" in x else "1")
    outcome = fuse_with(rms_norm(), norm_model(body, x, opset=opset))
    assert outcome.ops == ["CompiledKernel"]
    assert list(outcome.plugin.input) == ["x", "w"]
    assert attributes_of(outcome.plugin) == {"epsilon": np.float32(1e-3)}
    assert [site.fusion for site in outcome.report.fused] == ["rms_norm"]
    assert not outcome.report.skipped


def test_the_standard_node_of_opset_23():
    node = "y = RMSNormalization <axis = AXIS> (x, w)"
    outcome = fuse_with(rms_norm(), norm_model(node.replace("AXIS", "2"), opset=23))
    assert attributes_of(outcome.plugin) == {"epsilon": np.float32(1e-5)}
    assert_near_miss(rms_norm(), norm_model(node.replace("AXIS", "1"), opset=23), "axis", "axis 1")


def test_a_result_that_stays_wide_keeps_the_wide_input():
    body = edited(("narrow = CastLike(unit, x)", ""), ("narrow", "unit"))
    model = norm_model(body, "float16[n,8]", "float[n,8]", w=vector(8))
    outcome = fuse_with(rms_norm(), model)
    assert outcome.ops == ["Cast", "CompiledKernel"]
    assert list(outcome.plugin.input) == ["wide", "w"]


def test_a_narrowing_after_the_last_op_is_taken_in():
    body = edited(("narrow = CastLike(unit, x)", ""), ("y = Mul(w, narrow)", "s = Mul(w, unit)"))
    model = norm_model(body + "y = Cast <to = 10> (s)", "float16[n,8]", w=vector(8))
    assert fuse_with(rms_norm(), model).ops == ["CompiledKernel"]


@pytest.mark.parametrize(
    ("model", "code", "words"),
    [
        (norm_model(edited(("[-1]", "[1]"))), "axis", "axes [1] where the kernel has [2]"),
        (norm_model(edited(("[-1]", "[1, 2]"))), "axis", "axes [1,2]"),
        (norm_model(edited(("[-1]", "[-1], keepdims = 0")), "float[8,8]"), "operand", "keepdims 0"),
        (norm_model(edited(("Pow(wide,", "Pow(w,"))), "operand", "where the kernel has one x"),
        (norm_model(eps=vector(8)), "operand", "'eps' is ["),
        (norm_model(eps=vector(100, 1, 1), x="float[100,t,8]"), "operand", "not a small constant"),
        (norm_model(eps=np.float32("inf")), "operand", "epsilon is not one finite float"),
        (norm_model(eps=np.ones((1, 1, 1), "f"), x="float[n,8]", y="float[1,n,8]"), "shape", "[1,"),
        (norm_model(w=vector(1)), "shape", "a weight for each column, and [1] is not [8]"),
        (norm_model(w=vector(3, 8), x="float[3,8]"), "operand", "a weight for each column"),
        (norm_model(x="float[n,d]", y="float[n,8]"), "shape", "[8] isn't known to be [d]"),
    ],
)
def test_near_misses(model, code, words):
    assert_near_miss(rms_norm(), model, code, words)


def test_an_intermediate_that_is_read_elsewhere():
    text = f"(float[n,8] x) => (float[n,8] y, float[n,1] root) {{ {LLAMA_NORM} }}"
    assert_near_miss(rms_norm(), model_of(text, w=vector(8)), "outside_reader", "'root'")


@pytest.mark.parametrize("change", [("two", "half"), ("Div(one,", "Div(two,"), ("Sqrt", "Exp")])
def test_other_arithmetic_is_left_alone(change):
    model = norm_model(edited(change))
    assert fuse(model, [], [rms_norm().fusion])[0].proto == model.proto


def test_each_site_has_its_own_parameters():
    second = LLAMA_NORM.replace("eps", "half")
    for name in ("wide", "squares", "mean", "padded", "root", "inverse", "unit", "narrow"):
        second = second.replace(name, f"{name}2")
    body = LLAMA_NORM.replace("y =", "h =") + second.replace("x)", "h)")
    outcome = fuse_with(rms_norm(), norm_model(body))
    assert [attributes_of(node)["epsilon"] for node in outcome.plugins] == [np.float32(1e-3), 0.5]


def test_operands_that_do_not_commute():
    kernel = kernel_of("(a) => (y) { e = Exp(a) y = Sub(a, e) }")
    assert fuse_with(kernel, model_of(UNARY + "{ e = Exp(x) y = Sub(x, e) }")).plugins
    assert not fuse_with(kernel, model_of(UNARY + "{ e = Exp(x) y = Sub(e, x) }")).plugins


def test_the_operand_order_that_meets_the_requirements_is_found():
    kernel = kernel_of(
        "(x, bias) => (y) { s = Add(x, bias) y = Relu(s) }",
        requires=lambda x, bias: {"a bias for each column": (bias.shape, x.shape[-1:])},
    )
    outcome = fuse_with(kernel, model_of(UNARY + "{ s = Add(b, x) y = Relu(s) }", b=vector(6)))
    assert list(outcome.plugin.input) == ["x", "b"]


SCALED = """(a) => (y) {
    c = Constant <value_float = VALUE> () w = Cast <to = 1> (a) k = Mul(w, c) y = CastLike(k, a)
}"""


@pytest.mark.parametrize(
    ("wanted", "given", "matches"),
    [
        ("1.702", np.float32(1.702), True),
        ("1.702", np.float32([[1.702]]), True),
        ("1.702", np.float16(1.702), True),
        ("1.702", np.float32(1.7021), False),
        ("1.702", np.float16(1.7), False),
        ("1e-12", np.float16(0), False),
    ],
)
def test_constants_are_compared_by_value(wanted, given, matches):
    signature = UNARY.replace("float", "float16") if given.dtype == np.float16 else UNARY
    model = model_of(signature + "{ y = Mul(k, x) }", k=given)
    outcome = fuse_with(kernel_of(SCALED.replace("VALUE", wanted)), model)
    assert (len(outcome.plugins), outcome.codes) == ((1, []) if matches else (0, ["operand"]))


def test_a_constant_that_is_computed_and_shared():
    body = "{ k = Sqrt(four) h = Mul(x, k) y = Add(h, k) }"
    model = model_of(UNARY + body, four=np.float32(4))
    outcome = fuse_with(kernel_of(SCALED.replace("VALUE", "2.0")), model)
    assert sorted(outcome.ops) == ["Add", "CompiledKernel", "Sqrt"]


def test_default_attributes_count():
    kernel = kernel_of("(a) => (y) { y = LeakyRelu <alpha = 0.01> (a) }")
    assert fuse_with(kernel, model_of(UNARY + "{ y = LeakyRelu(x) }")).plugins
    other = model_of(UNARY + "{ y = LeakyRelu <alpha = 0.2> (x) }")
    assert_near_miss(kernel, other, "operand", "alpha 0.2 where the kernel has 0.01")


def test_a_parameter_is_taken_from_an_attribute_and_has_one_value():
    step = "LeakyRelu <alpha: float = @slope>"
    kernel = kernel_of(f"<slope: float = 0.1> (a) => (y) {{ h = {step} (a) y = {step} (h) }}")
    body = "{ h = LeakyRelu <alpha = 0.25> (x) y = LeakyRelu <alpha = LAST> (h) }"
    outcome = fuse_with(kernel, model_of(UNARY + body.replace("LAST", "0.25")))
    assert attributes_of(outcome.plugin) == {"slope": 0.25}
    assert_near_miss(kernel, model_of(UNARY + body.replace("LAST", "0.5")), "operand", "alpha")


def test_a_parameter_whose_default_is_two_is_no_square():
    power = "p = Constant <value_float: float = @power> () y = Pow(a, p)"
    kernel = kernel_of(f"<power: float = 2.0> (a) => (y) {{ {power} }}")
    cube = fuse_with(kernel, model_of(UNARY + "{ y = Pow(x, k) }", k=np.int64(3)))
    assert attributes_of(cube.plugin) == {"power": 3.0}


def test_softmax_changed_its_meaning_in_opset_13():
    kernel = kernel_of("(a) => (y) { y = Softmax <axis = 1> (a) }")
    text = "(float[2,3,4] x) => (float[2,3,4] y) { y = Softmax <axis = -2> (x) }"
    assert fuse_with(kernel, model_of(text, 13)).plugins
    assert_near_miss(kernel, model_of(text, 12), "axis", "axis [1,2] where the kernel has 1")


def test_a_rounding_that_the_definition_asks_for_must_be_there():
    kernel = kernel_of("(a) => (y) { h = Cast <to = 10> (a) f = Cast <to = 1> (h) y = Exp(f) }")
    rounded = model_of(UNARY + "{ h = Cast <to = 10> (x) f = Cast <to = 1> (h) y = Exp(f) }")
    assert fuse_with(kernel, rounded).ops == ["CompiledKernel"]
    assert not fuse_with(kernel, model_of(UNARY + "{ y = Exp(x) }")).plugins


def test_integer_division_does_not_pass_for_that_of_floats():
    body = "p = Cast <to = 1> (a) q = Cast <to = 1> (b) r = Div(p, q) s = Mul(r, q)"
    kernel = kernel_of(f"(a, b) => (y) {{ {body} y = CastLike(s, a) }}", dtypes=["int32"])
    model = model_of("(int32[4] a, int32[4] b) => (int32[4] y) { r = Div(a, b) y = Mul(r, b) }")
    assert_near_miss(kernel, model, "dtype", "INT32 where the kernel has FLOAT")


def test_a_truncation_is_not_passed_over():
    kernel = kernel_of("(a) => (y) { e = Exp(a) y = Neg(e) }")
    body = "{ e = Exp(x) i = Cast <to = 6> (e) f = Cast <to = 1> (i) y = Neg(f) }"
    assert not fuse_with(kernel, model_of(UNARY + body)).plugins


def test_a_pattern_is_another_spelling_of_the_definition():
    pattern = "(v) => (w) { k = Constant <value_float: float = @slope> () w = PRelu(v, k) }"
    kernel = kernel_of(
        "<slope: float = 0.1> (a) => (y) { y = LeakyRelu <alpha: float = @slope> (a) }",
        patterns=[function_text(pattern)],
    )
    model = model_of(UNARY + "{ h = PRelu(x, half) y = LeakyRelu <alpha = 0.25> (h) }")
    outcome = fuse_with(kernel, model)
    assert [attributes_of(node)["slope"] for node in outcome.plugins] == [0.5, 0.25]


def test_a_definition_that_the_models_opset_cannot_hold():
    pattern = function_text("(a) => (y) { s = Softplus(a) t = Tanh(s) y = Mul(a, t) }")
    kernel = kernel_of("(a) => (y) { y = Mish(a) }", patterns=[pattern])
    text = UNARY + "{ s = Softplus(x) t = Tanh(s) y = Mul(t, x) }"
    assert fuse_with(kernel, model_of(text, 18)).plugins
    assert_near_miss(kernel, model_of(text, 17), "opset", "Mish")


BOTH = {"outputs": lambda a, *_: [a.shape, a.shape], "requires": lambda *_: {}}
TWO_RESULTS = "(float[n,6] x, float[n,6] z) => (float[n,6] y, float[n,6] s)"


def test_an_output_on_the_way_to_another():
    kernel = kernel_of("(a, b) => (sum, y) { sum = Add(a, b) y = Tanh(sum) }", **BOTH)
    outcome = fuse_with(kernel, model_of(TWO_RESULTS + "{ s = Add(x, z) y = Tanh(s) }"))
    assert (outcome.ops, list(outcome.plugin.output)) == (["CompiledKernel"], ["s", "y"])


def test_outputs_side_by_side():
    kernel = kernel_of("(a) => (sine, cosine) { sine = Sin(a) cosine = Cos(a) }", **BOTH)
    outcome = fuse_with(kernel, model_of(TWO_RESULTS + "{ y = Cos(x) o = Sin(z) s = Sin(x) }"))
    assert list(outcome.plugin.output) == ["s", "y"]


def test_an_input_that_depends_on_an_output():
    kernel = kernel_of("(a, b) => (e, y) { e = Exp(a) y = Sub(e, b) }", **BOTH)
    model = model_of(TWO_RESULTS + "{ s = Exp(x) t = Tanh(s) y = Sub(s, t) }")
    assert_near_miss(kernel, model, "cycle", "'t' may depend on its own results")


def test_a_site_in_a_branch():
    branch = f"then_branch = a () => (float[n,8] y) {{ {LLAMA_NORM} }}"
    other = "else_branch = b () => (float[n,8] o) { o = Neg(x) }"
    text = f"(float[n,8] x, bool c) => (float[n,8] r) {{ r = If <{branch}, {other}> (c) }}"
    assert len(fuse_with(rms_norm(), model_of(text, w=vector(8))).plugins) == 1


def test_the_definition_may_be_a_function_proto():
    function = onnx.parser.parse_function(function_text("(a) => (y) { y = Erf(a) }"))
    kernel = trt_fuse.Kernel(
        "mine", source="{}", definition=function, outputs=lambda a: [a.shape], blocks=1
    )
    assert fuse_with(kernel, model_of(UNARY + "{ y = Erf(x) }")).ops == ["CompiledKernel"]


def test_wider_integer_arithmetic_does_not_pass_for_the_kernels():
    kernel = kernel_of("(a) => (y) { r = Mul(a, a) y = Cast <to = 1> (r) }", dtypes=["int32"])
    body = "{ p = Cast <to = TYPE> (a) r = Mul(p, p) y = Cast <to = 1> (r) }"
    text = "(int32[4] a) => (float[4] y)" + body
    assert fuse_with(kernel, model_of(text.replace("TYPE", "6"))).plugins
    wide = model_of(text.replace("TYPE", "7"))
    assert_near_miss(kernel, wide, "dtype", "'r' is INT64 where the kernel has INT32")


def test_a_split_in_more_parts():
    rest = "= Split <axis = 1> (x) p = Mul(a, b) y = ReduceMax <axes = [1]> (p)"
    kernel = kernel_of(f"(x) => (y) {{ a, b {rest} }}", 13, outputs=lambda x: [(x.shape[0], 1)])
    model = model_of(f"(float[n,d] x) => (float[n,1] y) {{ a, b, c {rest} }}", 13)
    assert_near_miss(kernel, model, "operand", "3 parts where the kernel has 2")
