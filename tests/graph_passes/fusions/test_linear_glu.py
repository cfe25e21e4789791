import math

import numpy as np
import onnx
import pytest

import trt_fuse
from support.builder_models import saved
from support.graphs import Outcome, feed_for, fuse_checked, model_of, run, vector
from support.prepared import prepare
from trt_fuse.builder.checks import checker
from trt_fuse.builder.checks.sites import PluginRunner
from trt_fuse.builder.selection.space import search_space
from trt_fuse.errors import InputError
from trt_fuse.graph_passes import FUSIONS, expand, fuse
from trt_fuse.plugins.harness.numpy_run import accepted_formats
from trt_fuse.plugins.ops import evaluate

NAMED = ["linear_glu"]
ONE = "m = MatMul(x, both) p = Add(bias, m) v, g = Split<axis=-1>(p, halves)"
TWO = "v = MatMul(x, up) g = MatMul(x, gate)"
BIASED = "a = MatMul(x, up) v = Add(a, b1) b = MatMul(x, gate) g = Add(b2, b)"
SILU = "s = Sigmoid(g) u = Mul(g, s) y = Mul(u, v)"
GELU = "d = Div(g, root) e = Erf(d) q = Add(e, one) t = Mul(g, q) u = Mul(t, half) y = Mul(v, u)"
T5 = """c = Pow(g, three) k = Mul(c, cubic) s = Add(g, k) d = Mul(s, slope) e = Tanh(d)
    q = Add(e, one) h = Mul(g, half) u = Mul(h, q) y = Mul(u, v)"""
NUMBERS = {
    "root": math.sqrt(2),
    "slope": math.sqrt(2 / math.pi),
    "cubic": 0.044715,
    "three": 3,
    "one": 1,
    "half": 0.5,
}
SHAPES = {
    **{"both": (6, 8), "both_t": (8, 6), "bias": (8,), "row": (1, 1, 8), "wide": (6, 12)},
    **{"up": (6, 4), "gate": (6, 4), "up_t": (4, 6), "gate_t": (4, 6), "b1": (4,), "b2": (4,)},
    **{"narrow": (6, 1), "stack": (1, 6, 4)},
}
INTEGERS = {"halves": [4, 4], "thirds": [4, 8], "middle": [4], "end": [99], "flat": [-1, 6]}


def gated(body, opset=17, *, x="float[N,T,6] x", y="float[?,?,?] y", kind=np.float32, **more):
    constants = {name: np.asarray(number, kind) for name, number in NUMBERS.items()}
    for seed, (name, shape) in enumerate(SHAPES.items()):
        constants[name] = vector(*shape, dtype=kind, seed=seed) - kind(1)
    text = f"({x}) => ({y}) {{ {body} }}"
    return model_of(text, opset, ir_version=10, **constants | INTEGERS | more)


def fused(model, **sizes):
    return fuse_checked(model, sizes, fusions=NAMED)


ACTIVATIONS = {
    "erf": (GELU, "gelu"),
    "node": ('u = Gelu<approximate="tanh">(g) y = Mul(v, u)', "gelu_tanh"),
    "tanh": (T5, "gelu_tanh"),
    "sigmoid": (SILU, "silu"),
    "value first": ("s = Sigmoid(g) u = Mul(s, v) y = Mul(g, u)", "silu"),
    "exp": ("n = Neg(g) e = Exp(n) d = Add(one, e) u = Div(g, d) y = Mul(u, v)", "silu"),
    "reciprocal": (
        "n = Neg(g) e = Exp(n) d = Add(e, one) r = Reciprocal(d) u = Mul(g, r) y = Mul(u, v)",
        "silu",
    ),
}
PROJECTIONS = {
    "one": (ONE, ["both", "bias"]),
    "two": (TWO, ["up", "gate"]),
    "biased": (BIASED, ["up", "gate", "b1", "b2"]),
}


@pytest.mark.parametrize(("body", "activation"), ACTIVATIONS.values(), ids=ACTIVATIONS)
@pytest.mark.parametrize(("products", "parameters"), PROJECTIONS.values(), ids=PROJECTIONS)
def test_each_spelling_becomes_the_plugin_alone(products, parameters, body, activation):
    outcome = fused(gated(f"{products} {body}", 20))
    assert outcome.ops == ["LinearGLU"]
    assert outcome.plugin.input == ["x", *parameters]
    assert (outcome.attributes["activation"], outcome.codes) == (activation, [])


@pytest.mark.parametrize(("alpha", "ops"), [(1.0, ["LinearGLU"]), (1.702, [])])
def test_swish_is_silu_only_with_an_alpha_of_one(alpha, ops):
    model = gated(f"{TWO} u = Swish<alpha={alpha}>(g) y = Mul(u, v)", 24)
    assert [node.op_type for node in Outcome(*fuse(model, NAMED)).plugins] == ops


def test_the_gate_may_be_the_first_of_two_slices():
    cuts = "p = MatMul(x, both) g = Slice(p, first, middle, last) v = Slice(p, middle, end, last)"
    outcome = fused(gated(f"{cuts} {SILU}", 11))
    assert (outcome.ops, outcome.attributes["gate_first"]) == (["LinearGLU"], 1)


@pytest.mark.parametrize(
    ("products", "transposed", "others"),
    [
        ("v = Gemm<transB=1>(x, up_t, b1) w = Transpose(gate_t) g = Gemm(x, w, b2)", 1, []),
        ("v = Gemm<transB=1>(x, up_t) g = MatMul(x, gate)", 0, ["Transpose"]),
        ("v = MatMul(x, up) g = Gemm(x, gate, b2)", 0, ["Constant"]),
    ],
    ids=["transposed", "one transposed", "one bias"],
)
def test_gemms(products, transposed, others):
    outcome = fused(gated(f"{products} {SILU}", x="float[N,6] x", y="float[N,4] y"))
    assert outcome.ops == [*others, "LinearGLU"]
    assert outcome.attributes["transpose_weight"] == transposed


def test_a_vector_and_weights_that_are_inputs():
    inputs = "float[6] x, float[6,4] w1, float[6,4] w2"
    model = gated(f"v = MatMul(x, w1) g = MatMul(x, w2) {SILU}", x=inputs, y="float[4] y")
    assert fused(model).plugin.input == ["x", "w1", "w2"]


def test_a_bias_with_leading_axes_of_one():
    assert fused(gated(f"{ONE.replace('bias', 'row')} {GELU}")).attributes["with_bias"] == 1


def test_rows_that_were_flattened_for_gemms_stay_as_they_are():
    body = """sizes = Shape<end=2>(x) to = Concat<axis=0>(sizes, middle)
        x1 = Reshape(x, flat) a = Gemm<transB=1>(x1, up_t, b1) v = Reshape(a, to)
        x2 = Reshape(x, flat) b = Gemm<transB=1>(x2, gate_t, b2) g = Reshape(b, to)"""
    assert fused(gated(f"{body} {SILU}"), N=2, T=5).ops == ["LinearGLU"]


def test_rows_that_are_regrouped_after_the_product():
    body = f"m = MatMul(x, both) p = Reshape(m, to) v, g = Split<axis=-1>(p, halves) {GELU}"
    outcome = fused(gated(body, x="float[N,6] x", to=[-1, 2, 8]), N=4)
    assert (outcome.ops[-1], "MatMul" in outcome.ops) == ("Reshape", False)


@pytest.mark.parametrize("tensor", ["m", "p", "v", "s"])
def test_a_shape_reader_keeps_no_product_alive(tensor):
    model = gated(f"{ONE} {SILU} z = Shape({tensor})", y="float[?,?,?] y, int64[3] z")
    outcome = fused(model, N=2, T=5)
    assert (len(outcome.plugins), "MatMul" in outcome.ops) == (1, False)


WIDENED = """a = MatMul(x, up) b = MatMul(x, gate) v = Cast<to=1>(a) g = Cast<to=1>(b)
    s = Sigmoid(g) u = Mul(g, s)"""
HALF = {"x": "float16[N,T,6] x", "kind": np.float16}


def test_an_activation_in_fp32_between_casts():
    model = gated(f"{WIDENED} r = Mul(u, v) y = Cast<to=10>(r)", y="float16[?,?,?] y", **HALF)
    assert fused(model).ops == ["LinearGLU"]


NEAR_MISSES = {
    "relu": (gated(f"{TWO} u = Relu(g) y = Mul(u, v)"), "operand", "activation is Relu"),
    "sigmoid": (gated(f"{ONE} u = Sigmoid(g) y = Mul(v, u)"), "operand", "activation is Sigmoid"),
    "two inputs": (
        gated(f"z = Neg(x) v = MatMul(x, up) g = MatMul(z, gate) {SILU}"),
        "operand",
        "read both 'x' and 'z'",
    ),
    "a rounded input": (
        gated(f"r = Cast<to=10>(x) z = Cast<to=1>(r) v = MatMul(x, up) g = MatMul(z, gate) {SILU}"),
        "operand",
        "read both",
    ),
    "lora": (
        gated(f"v = MatMul(x, up) a = MatMul(x, gate) b = MatMul(x, up) g = Add(a, b) {SILU}"),
        "operand",
        "'b' is added to the product",
    ),
    "two biases": (
        gated(f"v = MatMul(x, up) a = MatMul(x, gate) b = Add(a, b1) g = Add(b, b2) {SILU}"),
        "operand",
        "'b2' is added to the product",
    ),
    "alpha": (
        gated(
            f"v = Gemm(x, up) g = Gemm<alpha=2.0>(x, gate) {SILU}",
            x="float[N,6] x",
            y="float[?,?] y",
        ),
        "operand",
        "alpha is 2",
    ),
    "a broadcast gate": (
        gated(f"v = MatMul(x, up) g = MatMul(x, narrow) {SILU}"),
        "shape",
        "the value and the gate have the shapes",
    ),
    "batched": (gated(f"v = MatMul(x, up) g = MatMul(x, stack) {SILU}"), "shape", "one matrix"),
    "a part of a product": (
        gated(f"""m = MatMul(x, wide) q, p = Split<axis=-1>(m, thirds)
            v, g = Split<axis=-1>(p, halves) {SILU}"""),
        "shape",
        "takes only a part of the product",
    ),
    "quantized": (
        gated(
            f"w = DequantizeLinear(q, half) v = MatMul(x, up) g = MatMul(x, w) {SILU}",
            q=np.ones((6, 4), np.int8),
        ),
        "dtype",
        "quantized",
    ),
    "a wider result": (gated(f"{WIDENED} y = Mul(u, v)", **HALF), "dtype", "rounded to FLOAT16"),
    "an outside reader": (
        gated(f"{TWO} {SILU}", y="float[?,?,?] y, float[?,?,?] g"),
        "outside_reader",
        "'g' is also read",
    ),
}


@pytest.mark.parametrize(("model", "code", "words"), NEAR_MISSES.values(), ids=NEAR_MISSES)
def test_a_near_miss_is_left_with_its_reason(model, code, words):
    outcome = fused(model)
    assert (outcome.fused.proto, outcome.codes) == (model.proto, [code])
    assert words in outcome.report.skipped[0].reason


@pytest.mark.parametrize(
    "body",
    [
        "g = MatMul(x, gate) s = Sigmoid(g) y = Mul(g, s)",
        f"{TWO} k = Mul(g, root) s = Sigmoid(k) u = Mul(g, s) y = Mul(u, v)",
        f"{TWO} s = Sigmoid(g) u = Mul(g, s) y = Add(u, v)",
    ],
    ids=["no value", "another slope", "a sum"],
)
def test_other_formulas_are_no_sites(body):
    outcome = fused(gated(body))
    assert (outcome.plugins, outcome.codes) == ([], [])


def test_it_is_opt_in_and_then_takes_the_sites_of_smaller_fusions():
    model = gated(f"{ONE} {GELU}")
    assert [node.op_type for node in fuse_checked(model).plugins] == ["GeGLU"]
    outcome = fuse_checked(model, fusions=[*FUSIONS, "matmul", "pointwise", *NAMED])
    assert (outcome.ops, outcome.codes) == (["LinearGLU"], [])


def test_selection_can_choose_it_or_what_it_supersedes():
    model = gated(f"{ONE} {GELU}", x="float[2,3,6] x")
    space = search_space(prepare(model, FUSIONS))
    assert (space.start, {"linear_glu", "matmul"} <= set(space.kinds)) == (("geglu",), True)
    assert "geglu" in search_space(prepare(model, (*FUSIONS, *NAMED))).kinds


def plugin_call(inputs, x="float[N,6] x", y="float[?,?] y", opset=17, **attributes):
    attributes = {"activation": "gelu", "weights": 1, "gate_first": 0} | attributes
    attributes = {"transpose_weight": 0, "with_bias": 0} | attributes
    spelled = ", ".join(f"{name}={value!r}".replace("'", '"') for name, value in attributes.items())
    return gated(f"y = trt_fuse.LinearGLU<{spelled}>(x, {inputs})", opset, x=x, y=y)


@pytest.mark.parametrize("opset", [11, 23])
@pytest.mark.parametrize(
    ("inputs", "attributes"),
    [
        ("both", {}),
        ("both_t, bias", {"transpose_weight": 1, "with_bias": 1, "gate_first": 1}),
        ("up, gate, b1, b2", {"weights": 2, "with_bias": 1, "activation": "gelu_tanh"}),
        ("up, gate", {"weights": 2, "gate_first": 1, "activation": "silu"}),
    ],
)
def test_the_definition_agrees_with_the_reference(opset, inputs, attributes):
    model = plugin_call(inputs, opset=opset, **attributes)
    feed = feed_for(model)
    stored = {t.name: onnx.numpy_helper.to_array(t) for t in model.proto.graph.initializer}
    expected = evaluate("LinearGLU", attributes, [feed["x"], *map(stored.get, inputs.split(", "))])
    np.testing.assert_allclose(run(expand(model), feed), expected, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (plugin_call("both, bias"), "that many weights"),
        (plugin_call("both_t"), "equal inner extents"),
        (plugin_call("narrow"), "even columns"),
        (plugin_call("stack"), "rank 2"),
        (plugin_call("up, both", weights=2), "one shape"),
        (plugin_call("both, b1", with_bias=1), "a bias for each column"),
        (plugin_call("both", x="float16[N,6] x"), "of X's type"),
        (plugin_call("both", activation="relu"), "not 'relu'"),
    ],
)
def test_a_node_that_the_plugin_would_refuse_is_refused(model, words):
    with pytest.raises(InputError, match=words):
        expand(model)


def feed_forward(body, folder):
    text = body.replace("y =", "r =") + " y = MatMul(r, up_t)"
    return saved(gated(text, x="float[2,3,6] x", y="float[2,3,6] y").proto, folder)


BLOCKS = {"geglu": f"{ONE} {GELU}", "swiglu": f"{BIASED} {SILU}", "t5": f"{TWO} {T5}"}


@pytest.fixture(params=["numpy", pytest.param("gpu", marks=pytest.mark.gpu)])
def plugins(request, monkeypatch):
    def run_plugin(op, attributes, inputs, input_format):
        return [y.astype(inputs[0].dtype) for y in evaluate(op, attributes, inputs)]

    if request.param == "numpy":
        runner = PluginRunner(accepted_formats, run_plugin)
        monkeypatch.setattr(checker, "gpu_plugin_runner", lambda: runner)


@pytest.mark.usefixtures("plugins")
@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize("block", BLOCKS)
def test_a_converted_model_fuses_and_passes_its_checks(tmp_path, block, precision):
    model = feed_forward(BLOCKS[block], tmp_path)
    checks = {c.name: c for c in trt_fuse.check(model, fusions=NAMED, precision=precision).checks}
    assert (checks["graph"].status, checks["sites"].status) == ("passed", "passed")
    assert checks["sites"].detail.startswith("1 site ")


@pytest.mark.rtx
@pytest.mark.slow
def test_tensorrt_rtx_builds_the_definition(tmp_path):
    model, engine = feed_forward(BLOCKS["geglu"], tmp_path), tmp_path / "model.engine"
    result = trt_fuse.build(model, engine, backend="rtx", fusions=NAMED, precision="bf16")
    assert [site.fusion for site in result.report.fused] == NAMED
    assert engine.stat().st_size
