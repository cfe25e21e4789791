import ml_dtypes
import numpy as np
import onnx
import pytest

from support.graphs import Outcome, assert_declined, fuse_checked, model_of, vector
from trt_fuse.graph_passes import DOMAIN, expand, fuse

TO_LAST = "t = Transpose<perm=[0,2,3,1]>(x)"
NORM = "y = LayerNormalization<epsilon=1e-3>(t, g, b)"
CENTRED = "m = ReduceMean<axes=[-1]>(t) d = Sub(t, m)"
PADDED = f"{CENTRED} q = Pow(d, two) v = ReduceMean<axes=[-1]>(q) p = Add(v, eps)"
CHAIN = f"{PADDED} s = Sqrt(p) n = Div(d, s)"


def image(body, opset=17, *, x="float[N,4,H,W]", outputs="float[?,?,?,?] y", **constants):
    constants = {"g": vector(4), "b": vector(4, seed=2)} | constants
    return model_of(f"({x} x) => ({outputs}) {{ {body} }}", opset, **constants)


SPELLINGS = {
    "node": NORM,
    "no beta": "y = LayerNormalization<epsilon=1e-3, axis=3>(t, g)",
    "shared weights": "h = Identity(g) y = LayerNormalization<epsilon=1e-3>(t, h, g)",
    "chain": f"{CHAIN} a = Mul(n, g) y = Add(a, b)",
    "swapped operands": f"{CHAIN} a = Mul(g, n) y = Add(b, a)",
    "no affine": f"{PADDED} s = Sqrt(p) y = Div(d, s)",
    "beta alone": f"{CHAIN} y = Add(n, b)",
    "reciprocal": f"{PADDED} s = Sqrt(p) r = Reciprocal(s) y = Mul(r, d)",
    "one over": f"{PADDED} s = Pow(p, half) r = Div(one, s) y = Mul(d, r)",
    "mean of squares": f"""{CENTRED} q = Mul(t, t) e = ReduceMean<axes=[3]>(q) mm = Mul(m, m)
        v = Sub(e, mm) p = Add(eps, v) s = Sqrt(p) y = Div(d, s)""",
    "through double": f"""{CENTRED} w = Cast<to=11>(d) q = Pow(w, two)
        v = ReduceMean<axes=[-1]>(q) e = Cast<to=11>(eps) p = Add(v, e) s = Sqrt(p) n = Div(w, s)
        c = Cast<to=1>(n) y = Mul(c, g)""",
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_each_spelling_becomes_the_plugin_alone(spelling):
    outcome = fuse_checked(image(f"{TO_LAST} {SPELLINGS[spelling]}"), {"H": 5})
    assert set(outcome.ops) <= {"TransposeLayerNorm", "Constant"}
    assert outcome.attributes == {
        "epsilon": pytest.approx(1e-3),
        "output_transposed": 0,
        "plugin_namespace": DOMAIN,
        "plugin_version": "1",
    }


def test_axes_as_an_input():
    chain = CHAIN.replace("<axes=[-1]>(t)", "(t, last)").replace("<axes=[-1]>(q)", "(q, last)")
    assert fuse_checked(image(f"{TO_LAST} {chain} y = Mul(n, g)", 18)).plugin.input[1] == "g"


@pytest.mark.parametrize(
    "target",
    [
        "to = Constant<value_ints=[0,-1,4]>()",
        """s = Shape(u) n = Slice(s, first, second) c = Gather(s, last)
        to = Concat<axis=0>(n, last, c)""",
        """n = Shape<end=1>(x) c = Shape<start=1, end=2>(x) h = Shape<start=2, end=3>(x)
        w = Shape<start=3>(x) hw = Mul(h, w) to = Concat<axis=0>(n, hw, c)""",
    ],
    ids=["constant", "shape of the transposed tensor", "shape of the input"],
)
@pytest.mark.parametrize("residual", [False, True])
def test_stable_diffusion_block(target, residual):
    body = f"""u = Transpose<perm=[0,2,3,1]>(x) {target} t = Reshape(u, to) {NORM}
        z = Add(y, {"t" if residual else "y"})"""
    outcome = fuse_checked(image(body, outputs="float[?,?,?] z"), {"H": 5})
    assert outcome.attributes["output_transposed"] == residual
    assert "Transpose" not in outcome.ops


@pytest.mark.parametrize(("name", "dtype"), [("float", np.float32), ("float16", np.float16)])
def test_flatten_then_transpose_keeps_rank_4_for_half_precision(name, dtype):
    body = f"f = Reshape(x, to) t = Transpose<perm=[0,2,1]>(f) {NORM}"
    weights = {"g": vector(4, dtype=dtype), "b": vector(4, dtype=dtype), "to": [0, 4, -1]}
    model = image(body, x=f"{name}[N,4,H,W]", outputs=f"{name}[?,?,?] y", **weights)
    assert fuse_checked(model).plugin.input[0] == ("x" if dtype == np.float16 else "f")


@pytest.mark.parametrize("norm", ["n = LayerNormalization(t, g, b)", CHAIN])
def test_mixed_precision_stays_in_half(norm):
    body = f"u = Transpose<perm=[0,2,3,1]>(x) t = Cast<to=1>(u) {norm} y = Cast<to=10>(n)"
    outcome = fuse_checked(image(body, x="float16[2,4,3,5]", outputs="float16[2,3,5,4] y"))
    assert "Cast" not in outcome.ops
    assert outcome.attributes["output_transposed"] == 0


def test_a_wider_result_is_not_rounded_to_the_input_type():
    body = f"u = Transpose<perm=[0,2,3,1]>(x) t = Cast<to=1>(u) {NORM}"
    outcome = fuse_checked(image(body, x="float16[2,4,3,5]"))
    assert outcome.ops == ["Cast", "TransposeLayerNorm"]


def test_bf16_keeps_rank_4_too():
    weights = dict.fromkeys("gb", vector(4, dtype=ml_dtypes.bfloat16))
    body = f"f = Reshape(x, to) t = Transpose<perm=[0,2,1]>(f) {NORM}"
    model = image(
        body, x="bfloat16[2,4,3,5]", outputs="bfloat16[2,15,4] y", to=[0, 4, -1], **weights
    )
    assert Outcome(*fuse(model)).plugin.input[0] == "x"


def test_bf16_weights_reach_the_plugin_unconverted():
    weights = dict.fromkeys("gb", vector(4, dtype=ml_dtypes.bfloat16))
    body = f"{TO_LAST} {NORM}"
    model = image(body, x="bfloat16[2,4,3,5]", outputs="bfloat16[2,3,5,4] y", **weights)
    outcome = Outcome(*fuse(model))
    assert outcome.plugin.input == ["x", "g", "b"]
    onnx.checker.check_model(expand(outcome.fused).proto, full_check=True)


def test_channels_first():
    chain = CHAIN.replace("[-1]", "[1]").replace("(t", "(x")
    model = image(f"{chain} a = Mul(g, n) y = Add(a, b)", g=vector(4, 1, 1), b=vector(1, 4, 1, 1))
    assert fuse_checked(model, {"H": 4, "W": 4}).ops[-2:] == ["TransposeLayerNorm", "Transpose"]


def test_a_scale_along_another_axis_is_not_gamma():
    model = image(f"{TO_LAST} {CHAIN} y = Mul(n, g)", x="float[2,4,4,4]", g=vector(4, 1))
    assert fuse_checked(model).ops[-1] == "Mul"


def test_two_transposes_that_add_up_to_channels_last():
    body = f"u = Transpose<perm=[0,2,1,3]>(x) t = Transpose<perm=[0,1,3,2]>(u) {NORM}"
    assert fuse_checked(image(body)).ops == ["TransposeLayerNorm"]


def test_gamma_sized_by_the_transposed_tensor_makes_no_cycle():
    body = f"{TO_LAST} c = Shape<start=3>(t) h = Expand(two, c) y = LayerNormalization(t, h)"
    assert len(fuse_checked(image(body)).plugins) == 1


NEAR_MISSES = {
    "swapped pixels": (f"t = Transpose<perm=[0,3,2,1]>(x) {NORM}", "permutation", "[0, 3, 2, 1]"),
    "two axes": (f"{TO_LAST} y = LayerNormalization<axis=2>(t, square)", "axis", "[2, 3]"),
    "rows of two pixels": (
        "u = Transpose<perm=[0,2,3,1]>(x) t = Reshape(u, pairs) y = LayerNormalization(t, long)",
        "shape",
        "[2,4,2,8]",
    ),
    "gamma for each pixel": (f"{TO_LAST} y = LayerNormalization(t, square)", "operand", "[4,4]"),
    "rounded on the way": (
        f"u = Transpose<perm=[0,2,3,1]>(x) h = Cast<to=10>(u) t = Cast<to=1>(h) {NORM}",
        "dtype",
        "rounded",
    ),
    "centred values read": (f"{TO_LAST} {CHAIN} y = Add(n, d)", "outside_reader", "'d'"),
    "mean read": (
        f"{TO_LAST} n, m = LayerNormalization(t, g) y = Add(n, m)",
        "outside_reader",
        "'m'",
    ),
}


@pytest.mark.parametrize("case", NEAR_MISSES)
def test_near_miss_with_all_sizes_equal(case):
    body, code, words = NEAR_MISSES[case]
    constants = {"square": vector(4, 4), "long": vector(8), "pairs": [2, 4, 2, 8]}
    assert_declined(image(body, x="float[2,4,4,4]", **constants), code, words)


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("Pow(d, two)", "Pow(d, zero)"),
        ("Pow(d, two)", "Pow(t, two)"),
        ("Sub(t, m)", "Sub(m, t)"),
        ("Div(d, s)", "Div(t, s)"),
        ("<axes=[-1]>(q)", "<axes=[2]>(q)"),
        ("<axes=[-1]>(t)", "<axes=[2]>(t)"),
        ("<axes=[-1]>(t)", "<axes=[-1], keepdims=0>(t)"),
    ],
)
def test_a_chain_that_is_no_layer_norm_is_left_alone(right, wrong):
    model = image(f"{TO_LAST} {CHAIN.replace(right, wrong)} y = Mul(n, g)", x="float[4,4,4,4]")
    assert fuse_checked(model).fused.proto == model.proto


def test_double_precision_is_declined():
    wide = dict.fromkeys("gb", vector(4, dtype=np.float64))
    model = image(f"{TO_LAST} {NORM}", x="double[2,4,3,5]", outputs="double[2,3,5,4] y", **wide)
    assert_declined(model, "dtype", "DOUBLE")


def test_window_partition_is_declined():
    """NVIDIA/TensorRT#2707. Axis 1 does go last, but the windows are reordered too."""
    body = f"t = Transpose<perm=[0,2,4,3,5,1]>(x) {NORM}"
    half = dict.fromkeys("gb", vector(256, dtype=np.float16))
    types = {"x": "float16[2,256,4,16,4,16]", "outputs": "float16[2,4,4,16,16,256] y"}
    assert_declined(image(body, **types, **half), "permutation", "[0, 2, 4, 3, 5, 1]")


@pytest.mark.parametrize("norm", [NORM, f"{CHAIN} y = Mul(n, g)"], ids=["node", "chain"])
def test_an_input_of_unknown_rank_is_declined(norm):
    model = image(f"{TO_LAST} {norm}", x="float[]")
    fused, report = fuse(model)
    assert fused == model
    assert [site.reason for site in report.skipped] == ["the rank of 'x' is unknown"]
