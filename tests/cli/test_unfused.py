"""When little is fused, the summary says what the model holds and why it was left."""

import onnx
import pytest

from support.graphs import model_of, vector

BLOCK = """(float[2,4,8] x) => (float[2,4,8] y) {
    normed = RMSNormalization(x, gamma)
    q = MatMul(normed, weight)
    keys = Transpose <perm = [0, 2, 1]> (q)
    scores = MatMul(q, keys)
    shares = Softmax(scores)
    y = MatMul(shares, q)
}"""
SUMMARY = (
    "Fused: nothing\n"
    "Left to TensorRT: 1 attention, 1 RMSNorm, 1 matrix product. It has tuned kernels for such "
    "layers, and fuses their neighbours into them.\n"
    "Opt-in: 1 matmul. To fuse them, pass --fusions all,matmul\n"
)
ADD_AND_NORM = "total = Add(x, x)  t0 = LayerNormalization(total, gamma, gamma)"


@pytest.fixture
def save(tmp_path):
    def write(text, **options):
        weights = {"gamma": vector(8), "weight": vector(8, 8)}
        model = model_of(text, 23, ir_version=10, **options, **weights)
        onnx.save(model.proto, tmp_path / "model.onnx")
        return "model.onnx"

    return write


def chain(products):
    body = " ".join(f"t{i + 1} = MatMul(t{i}, weight)" for i in range(products))
    return f"(float[4,8] x) => (float[4,8] t{products}) {{ {ADD_AND_NORM} {body} }}"


def test_fuse_counts_the_layers_and_its_advice_works(cli, save):
    out = cli("fuse", save(BLOCK), "-o", "f.onnx").out
    assert out.startswith(SUMMARY)
    advised = cli("fuse", "model.onnx", "-o", "f.onnx", "--fusions", "all,matmul").out
    assert advised.startswith("Fused: 1 matmul\n")


@pytest.mark.rtx
def test_build_says_the_same_from_the_cache_too(cli, save):
    model = save(BLOCK)
    first, second = (cli("build", model, "--backend=rtx", "--no-check").out for _ in range(2))
    assert first.startswith(SUMMARY)
    assert second.startswith(SUMMARY)
    assert "from the cache" in second


def test_layers_in_functions_count_once_for_each_call(cli, save):
    layer = """<domain: "local", opset_import: ["" : 23]>
        Norm (a, g) => (b) { b = RMSNormalization(a, g) }"""
    text = "(float[4,8] x) => (float[4,8] y) { h = local.Norm(x, gamma) y = local.Norm(h, gamma) }"
    assert "TensorRT: 2 RMSNorms." in cli("fuse", save(text, functions=layer), "-o", "f.onnx").out


def test_a_model_without_layers_has_its_ops_named(cli, save):
    text = "(float[4,8] x) => (float[4,8] y) { a = Relu(x) b = Relu(a) y = Neg(b) }"
    assert "TensorRT: 2 Relu, 1 Neg. No chosen" in cli("fuse", save(text), "-o", "f.onnx").out


def test_one_site_is_little_only_in_a_large_model(cli, save):
    assert (
        cli("fuse", save(chain(2)), "-o", "f.onnx").out == "Fused: 1 add_layernorm\nWrote f.onnx\n"
    )
    assert "TensorRT: 60 matrix products." in cli("fuse", save(chain(60)), "-o", "f.onnx").out


def test_a_choice_without_sites_is_told_which_fusions_have_some(cli, save):
    out = cli("fuse", save(chain(1)), "-o", "f.onnx", "--fusions", "geglu").out
    assert "Not asked for: 1 add_layernorm, 1 matmul. " in out
    assert "--fusions geglu,add_layernorm,matmul\n" in out
    out = cli("fuse", "model.onnx", "-o", "f.onnx", "--fusions", "none").out
    assert out == "Fused: nothing\nWrote f.onnx\n"
