import numpy as np
import onnx
import pytest
from onnx import TensorProto
from onnx.reference import ReferenceEvaluator

from support.graphs import model_of, ops_of, run
from support.repaired import assert_left_alone, assert_rtx_builds, repaired_unrun

KIND = "small_integers"
# Each computes `r` from `u`, in the type under test. `k` and `table` are constants of that type.
BODIES = {
    "there and back": "r = Identity(u)",
    "sum": "r = Add(u, k)",
    "difference": "r = Sub(k, u)",
    "products": "p = Mul(u, u) q = Mul(p, p) r = Div(q, k)",
    "remainder": "p = Add(u, u) r = Mod(p, k)",
    "comparison": "p = Add(u, k) c = Less(p, u) r = Where(c, u, k)",
    "limits": "p = Mul(u, k) q = Max(p, u) r = Clip(q, k)",
    "movement": """t = Transpose<perm=[0,1,3,2]>(u) a, b = Split<axis=2, num_outputs=2>(t)
        c = Concat<axis=2>(b, a) s = Shape(u) r = Reshape(c, s)""",
    "lookup": "i = Cast<to=7>(u) j = Mod(i, hundred) r = Gather(table, j)",
    "from a bool": "c = Greater(u, k) r = CastLike(c, u)",
    "from INT64": "i = Cast<to=7>(u) j = Mul(i, large) r = CastLike(j, u)",
    "unused results": "a = Add(u, k) b = Mul(a, a) r, c = Split<axis=2, num_outputs=2>(a)",
    "inverted": "r = BitwiseNot(u)",
    "in a branch": """m = ReduceMax<keepdims=0>(x) c = Greater(m, zero) r = If(c) <
        then_branch = t () => (TYPE[N,1,4,4] p) { p = Add(u, k) },
        else_branch = e () => (TYPE[N,1,4,4] q) { q = Mul(u, k) }>""",
    "scanned": """total, r = Scan(k, u) <num_scan_inputs=1,
        body = b (TYPE s, TYPE[1,4,4] v) => (TYPE t, TYPE[1,4,4] w) {
            t = Add(s, k) w = Mul(v, s) }>""",
    "in a loop": """r = Loop(three, yes, u) <
        body = b (int64 i, bool c, TYPE[N,1,4,4] v) => (bool d, TYPE[N,1,4,4] w) {
            d = Identity(c) w = Mul(v, k) }>""",
}
UINT8_BODIES = {
    "shifts": """a = BitShift<direction="LEFT">(u, shift)
        r = BitShift<direction="RIGHT">(a, shift)""",
    "pool": "r = MaxPool<kernel_shape=[2,2]>(u)",
    "nearest": 'r = Resize(u, "", scales)',
    "filled": "s = Shape(u) f = ConstantOfShape<value=uint8[1] {200}>(s) r = Add(u, f)",
    "largest": "a = ReduceMax(u, last) r, i = TopK<axis=2>(a, second)",
}
CONSTANTS = {
    "hundred": np.int64(100),
    "large": np.int64(2**31 + 7),
    "three": np.int64(3),
    "yes": np.True_,
    "shift": np.uint8([0, 1, 3, 7]),
    "scales": np.float32([1, 1, 2, 2]),
}
IMAGE = np.linspace(0, 255.9, 48, dtype=np.float32).reshape(3, 1, 4, 4)


def model(body, kind="uint8"):
    code = TensorProto.DataType.Value(kind.upper())
    text = f"""(float[N,1,4,4] x) => (double[?,?,?,?] y) {{
        u = Cast<to={code}>(x) {body.replace("TYPE", kind)} y = Cast<to=11>(r) }}"""
    k, table = np.array(201, kind), np.arange(100, 200).astype(kind)
    return model_of(text, 18, k=k, table=table, **CONSTANTS)


def assert_matches(original, feed):
    """ONNX Runtime lacks many ops for these types, so ONNX's reference runs the original."""
    result = repaired_unrun(original, KIND).model
    wanted = ReferenceEvaluator(original.proto).run(None, feed)
    for got, want in zip(run(result, feed), wanted, strict=True):
        np.testing.assert_array_equal(got, want, strict=True)
    return result


@pytest.mark.parametrize("kind", ["uint8", "int16", "uint16", "uint32"])
@pytest.mark.parametrize("name", BODIES)
def test_values_wrap_around_as_before(name, kind):
    assert_matches(model(BODIES[name], kind), {"x": IMAGE})


@pytest.mark.parametrize("name", UINT8_BODIES)
def test_image_operations(name):
    assert_matches(model(UINT8_BODIES[name]), {"x": IMAGE})


def int8_model(body):
    text = f"(int8[4] x) => (float[4] y) {{ {body} y = Cast<to=1>(r) }}"
    return model_of(text, k=np.int8([-128, -3, 100, 127]))


def test_int8_is_widened_only_for_its_constants():
    feed = {"x": np.int8([-128, 127, 100, -7])}
    assert_matches(int8_model("s = Add(x, k) p = Mul(s, k) r = Abs(p)"), feed)
    assert_left_alone(int8_model("r = Add(x, x)"))


def test_quantized_tensors_stay():
    text = """(int64[2] i) => (float[2] y) {
        q = Gather(table, i) y = DequantizeLinear(q, half, point) }"""
    assert_left_alone(model_of(text, table=np.int8([1, 2, 3]), point=np.int8(0)))


def image_model():
    text = """(uint8[N,1,4,4] x) => (uint8[4,4,1,N] t, uint8[4,4,1,N] y, float[4,4,1,N] f) {
        t = Transpose(x) y = Add(t, t) f = Cast<to=1>(y) }"""
    return model_of(text)


def test_inputs_and_outputs_keep_their_type():
    original = image_model()
    result = assert_matches(original, {"x": IMAGE.astype(np.uint8)})
    assert result.proto.graph.output == original.proto.graph.output


def test_a_comparison_in_a_local_function():
    functions = """<domain: "local", opset_import: ["" : 17]>
        Wraps(u) => (c) { s = Add(u, u) c = Less(s, u) }"""
    original = model_of("(uint8[2] x) => (bool[2] y) { y = local.Wraps(x) }", functions=functions)
    assert "Mod" in ops_of(assert_matches(original, {"x": np.uint8([100, 200])}))


@pytest.mark.parametrize(
    "text",
    [
        "(uint8[4] x) => (uint8[4] y) { f = Cast<to=1>(x) g = Sqrt(f) y = Cast<to=2>(g) }",
        "(float[4] x) => (uint8[4] u, float[4] y) { u = Cast<to=2>(x) y = Cast<to=1>(u) }",
        "(float[4] x) => (float[4] y) { f = Cast<to=1>(shift) y = Add(x, f) }",
    ],
)
def test_casts_at_the_boundary_stay(text):
    assert_left_alone(model_of(text, **CONSTANTS))


def test_interpolation_is_not_guessed_at():
    assert_left_alone(model('r = Resize<mode="linear">(u, "", scales)'), because="in float")


@pytest.mark.rtx
def test_tensorrt_builds_them():
    models = {name: model(body) for name, body in (BODIES | UINT8_BODIES).items()}
    models |= {kind: model(BODIES["products"], kind) for kind in ("int16", "uint16", "uint32")}
    assert_rtx_builds(models | {"image": image_model(), "int8": int8_model("r = Add(x, k)")})


def test_a_signed_shift_to_the_right_rounds_down():
    text = """(int8[4] x) => (int8[4] y) { y = BitShift<direction="RIGHT">(x, by) }"""
    signed = model_of(text, onnx.defs.onnx_opset_version(), by=np.int8([1, 1, 3, 7]))
    result = repaired_unrun(signed, KIND).model
    (y,) = ReferenceEvaluator(result.proto).run(None, {"x": np.int8([-1, -5, 77, -128])})
    np.testing.assert_array_equal(y, np.int8([-1, -3, 9, -1]), strict=True)
