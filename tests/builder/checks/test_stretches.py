import numpy as np
import onnx
import pytest

from support.builder_models import numpy_type, parse
from trt_fuse.builder.checks import reference, spill, stretches
from trt_fuse.builder.checks.baseline import run_baseline
from trt_fuse.builder.checks.cases import NoBaseline
from trt_fuse.builder.checks.reference import EvaluationError, Evaluator
from trt_fuse.graph_passes.io.model_io import Model, load_model

SIDE = 32
X = np.random.default_rng(0).standard_normal((3, SIDE), np.float32)


@pytest.fixture
def loads(monkeypatch):
    """Makes every model large, with one matrix to a stretch. Lists what ONNX Runtime is given."""
    monkeypatch.setattr(stretches, "LARGE_MODEL", 0)
    monkeypatch.setattr(stretches, "STRETCH", SIDE * SIDE)
    monkeypatch.setattr(spill, "_IN_MEMORY_BYTES", 16)
    loaded, load = [], reference._load
    monkeypatch.setattr(reference, "_load", lambda m, *a, **k: loaded.append(m) or load(m, *a, **k))
    return loaded


def with_weights(folder, body, dtype="float"):
    proto = parse(f"({dtype}[3,{SIDE}] x) => ({dtype}[3,{SIDE}] y) {{ {body} }}")
    rng = np.random.default_rng(1)
    weights = [(rng.standard_normal((SIDE, SIDE)) / 6).astype(numpy_type(dtype)) for _ in "uvw"]
    proto.graph.initializer.extend(map(onnx.numpy_helper.from_array, weights, "uvw"))
    onnx.save(proto, folder / "m.onnx", save_as_external_data=True)
    return load_model(folder / "m.onnx"), [weight.astype(np.float32) for weight in weights]


@pytest.mark.parametrize("dtype", ["float", "bfloat16"])
def test_each_stretch_loads_only_its_own_weights(tmp_path, loads, dtype):
    body = """t = Transpose(u)  a = MatMul(x, t)  b = MatMul(a, v)  c = MatMul(b, w)
              d = MatMul(c, t)  y = Add(d, a)"""
    model, (u, v, w) = with_weights(tmp_path, body, dtype)
    results = Evaluator(model, ["b", "x"])({"x": X})
    assert list(map(stretches.weight_count, loads)) == [SIDE * SIDE] * 4
    np.testing.assert_allclose(results["b"], X @ u.T @ v, atol=1e-5)
    np.testing.assert_allclose(results["y"], X @ u.T @ v @ w @ u.T + X @ u.T, atol=1e-5)
    np.testing.assert_array_equal(results["x"], X)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("s = SequenceConstruct(a)", "i = Constant<value_int=0>()  z = SequenceAt(s, i)"),
        ("s = Cast<to=16>(a)", "z = Cast<to=1>(s)"),
        (
            "flag = Constant<value = bool {1}>()",
            """z = If(flag) <then_branch = t () => (float[3,32] p) { p = MatMul(a, w) },
                             else_branch = e () => (float[3,32] q) { q = Neg(a) }>""",
        ),
    ],
)
def test_stretches_give_what_the_whole_model_does(tmp_path, request, before, after):
    body = f"a = MatMul(x, u)  {before}  b = MatMul(a, v)  {after}  y = Add(b, z)"
    model, _ = with_weights(tmp_path, body)
    rounded = {"b": onnx.TensorProto.BFLOAT16}
    whole = Evaluator(model, rounded=rounded)({"x": X})["y"]
    loads = request.getfixturevalue("loads")
    np.testing.assert_allclose(Evaluator(model, rounded=rounded)({"x": X})["y"], whole, atol=1e-6)
    assert len(loads) > 1


def test_asking_for_an_early_tensor_runs_no_later_node(tmp_path, loads):
    model, (u, _, _) = with_weights(tmp_path, "a = MatMul(x, u)  y = MatMul(a, v)")
    results = Evaluator(model, ["a"])({"x": X}, only=["a"])
    assert list(results) == ["a"] and len(loads) == 1
    np.testing.assert_allclose(results["a"], X @ u, atol=1e-5)


def test_a_late_stretch_that_cannot_load_is_not_blamed_on_the_inputs(tmp_path, loads):
    model, _ = with_weights(tmp_path, "a = MatMul(x, u)  b = MatMul(a, v)  y = NoSuchOp(b)")
    with pytest.raises(NoBaseline, match="ONNX Runtime can't load the original model"):
        run_baseline(model, [], [{"x": X}], [])


def test_a_tensor_that_nothing_computes_is_an_error(tmp_path, loads):
    model = Model(parse("(float[1] x) => (float[1] y) { y = Neg(x) }"), tmp_path)
    with pytest.raises(EvaluationError, match="nothing gives 'lost'"):
        Evaluator(model, ["lost"])({"x": np.float32([1])})
