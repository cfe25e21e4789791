"""The branches compute what merged weights do, in each spelling of a linear layer."""

import numpy as np
import onnx
import pytest

from support.graphs import feed_for, model_of, run
from trt_fuse import InputError
from trt_fuse.builder.common.lora_inputs import layout_of
from trt_fuse.graph_passes import FUSIONS, fuse
from trt_fuse.graph_passes.io.model_io import load_model
from trt_fuse.graph_passes.lora.branches import add_branches
from trt_fuse.graph_passes.lora.layout import lay_out
from trt_fuse.graph_passes.lora.packing import pack

IN, OUT = 6, 10
X, Y = f"(float[n,{IN}] x)", f"(float[n,{OUT}] y)"


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def factors(rank, seed=1):
    return normal(rank, IN, seed=seed), normal(OUT, rank, seed=seed)


def branched(model, *patterns):
    result = add_branches(model, 12, patterns).model
    onnx.checker.check_model(result.proto, full_check=True)
    return result, layout_of(result.proto)


SPELLINGS = {
    "MatMul": f"(float[n,2,{IN}] x) => (float[n,2,{OUT}] y) {{ y = MatMul(x, wt) }}",
    "a vector": f"(float[{IN}] x) => (float[{OUT}] y) {{ y = MatMul(x, wt) }}",
    "Transpose": f"{X} => {Y} {{ t = Transpose(w)  y = MatMul(x, t) }}",
    "Gemm": f"{X} => {Y} {{ y = Gemm<transB=1, alpha=0.5, beta=2.0>(x, w, bias) }}",
    "transA": f"(float[{IN},n] x) => {Y} {{ y = Gemm<transA=1>(x, wt, bias) }}",
    "a function": f"{X} => {Y} {{ y = local.Linear(x, wt) }}",
    "both branches of an If": f"""(float[n,{IN}] x, bool c) => {Y} {{ y = If<
        then_branch = a () => (float[n,{OUT}] p) {{ p = MatMul(x, wt) }},
        else_branch = b () => (float[n,{OUT}] q) {{ m = Neg(x)  q = MatMul(m, wt) }}>(c) }}""",
}
LINEAR = '<domain: "local", opset_import: ["" : 17]> Linear (a, b) => (c) { c = MatMul(a, b) }'


@pytest.mark.parametrize(
    ("spelling", "opset"), [*((name, 17) for name in SPELLINGS), ("Gemm", 9)], ids=str
)
def test_a_branch_equals_a_merged_weight(spelling, opset):
    def model(weight):
        functions = LINEAR * (spelling == "a function")
        weights = {"w": weight, "wt": weight.T.copy(), "bias": normal(OUT)}
        return model_of(SPELLINGS[spelling], opset, functions=functions, **weights)

    weight, loras = normal(OUT, IN), [factors(3), factors(7, seed=2)]
    original = model(weight)
    result, layout = branched(original)
    (layer,) = layout.layers
    assert (layer.in_features, layer.out_features) == (IN, OUT)
    for feed in (feed_for(original, c=True), feed_for(original, c=False)):
        np.testing.assert_array_equal(run(result, feed | pack(layout)), run(original, feed))
        actual = run(result, feed | pack(layout, [{layer.name: lora} for lora in loras]))
        merged = model(weight + sum(b @ a for a, b in loras))
        np.testing.assert_allclose(actual, run(merged, feed), rtol=1e-4, atol=1e-4)


def test_a_branch_of_a_quantized_layer_reads_the_unrounded_input():
    original = model_of(
        f"""{X} => {Y} {{
            q = QuantizeLinear(x, half, offset)  rounded = DequantizeLinear(q, half, offset)
            weight = DequantizeLinear(w, half, offset)  y = MatMul(rounded, weight) }}""",
        w=(4 * normal(IN, OUT)).astype(np.int8),
        offset=np.int8(0),
    )
    result, layout = branched(original)
    feed, (a, b) = feed_for(original), factors(2)
    (actual,) = run(result, feed | pack(layout, [{"w": (a, b)}]))
    np.testing.assert_allclose(actual - run(original, feed)[0], feed["x"] @ a.T @ b.T, atol=1e-4)


@pytest.mark.parametrize(
    "dynamo", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["TorchScript", "dynamo"]
)
def test_layers_have_pytorchs_names(tmp_path, dynamo):
    torch = pytest.importorskip("torch")
    if dynamo:
        pytest.importorskip("onnxscript")
    nn = torch.nn

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.to_q, self.to_q_1, self.twice = (nn.Linear(8, 8, bias=False) for _ in range(3))
            self.mlp = nn.Sequential(nn.Linear(8, 40, bias=False), nn.ReLU(), nn.Linear(40, 8))

        def forward(self, x):
            scores = self.to_q(x) @ self.to_q_1(x).transpose(1, 2)
            return self.twice(self.mlp(self.twice(scores @ x)))

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.blocks = nn.Embedding(5, 8), nn.ModuleList([Block(), Block()])
            self.head = nn.Linear(8, 5, bias=False)
            self.head.weight = self.embed.weight

        def forward(self, ids):
            return self.head(self.blocks[1](self.blocks[0](self.embed(ids))))

    model, path = Model().eval(), tmp_path / "model.onnx"
    torch.onnx.export(model, (torch.zeros(2, 3, dtype=torch.int64),), path, dynamo=dynamo)
    layout = layout_of(add_branches(load_model(path), 4).model.proto)
    assert {each.name: (each.in_features, each.out_features) for each in layout.layers} == {
        name: (module.in_features, module.out_features)
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear)
    }


def gated_block():
    model = model_of(
        f"""(float[2,n,{IN}] x) => (float[2,n,{IN}] y) {{
            both = MatMul(x, up)  value, gate = Split<axis=-1, num_outputs=2>(both)
            active = Gelu(gate)  gated = Mul(value, active)  out = MatMul(gated, down)
            sum = Add(x, out)  y = LayerNormalization(sum, gamma, beta) }}""",
        20,
        ir_version=9,
        up=normal(IN, 16),
        down=normal(8, IN),
        gamma=normal(IN),
        beta=normal(IN, seed=1),
    )
    model.proto.graph.node[0].name = "/blocks.0/ff/up/MatMul"
    model.proto.graph.node[4].name = "/blocks.0/ff/down/MatMul"
    return model


@pytest.mark.parametrize(
    ("patterns", "chosen"),
    [
        ((), "up down"),
        (("up",), "up"),
        (("down", "blocks.*.up"), "up down"),
        (("ff.*",), "up down"),
        (("re:to_q|d.+n",), "down"),
    ],
)
def test_patterns_choose_the_layers(patterns, chosen):
    layers = branched(gated_block(), *patterns)[1].layers
    assert [layer.name for layer in layers] == [f"blocks.0.ff.{name}" for name in chosen.split()]


def test_fusions_keep_their_sites_unless_they_would_take_in_a_branched_product():
    def report(*patterns):
        return fuse(branched(gated_block(), *patterns)[0], [*FUSIONS, "linear_glu"])[1]

    assert [site.fusion for site in report("down").fused] == ["linear_glu", "add_layernorm"]
    everywhere = report()
    assert [site.fusion for site in everywhere.fused] == ["geglu", "add_layernorm"]
    (skipped,) = everywhere.skipped
    assert "'/blocks.0/ff/up/MatMul' has a LoRA branch" in skipped.reason


@pytest.mark.parametrize(
    ("make", "patterns", "message"),
    [
        (gated_block, ["up", "p"], "'p', which matches no linear layer.* blocks.0.ff.up"),
        (gated_block, ["re:("], "which is invalid"),
        (lambda: branched(gated_block())[0], [], "has LoRA branches already"),
        (lambda: fuse(gated_block())[0], [], "is fused already"),
        (lambda: model_of("(float[2,2] x) => (y) { y = MatMul(x, x) }"), [], "has no linear layer"),
    ],
)
def test_refusals(make, patterns, message):
    with pytest.raises(InputError, match=message):
        add_branches(make(), 4, patterns)


def test_inputs_hold_one_type_and_stay_under_2_gib():
    layers = [(f"layer{i}", 3072, 12288, "bfloat16") for i in range(400)]
    layout = lay_out([layers[0], ("head", 8, 8, "float32"), *layers[1:]], 256)
    assert [each.dtype for each in layout.inputs] == ["bfloat16", "float32", "bfloat16"]
    for each in layout.inputs:
        assert each.rows * 256 * np.dtype(each.dtype).itemsize < 2**31
        own = [layer for layer in layout.layers if layer.input == each.name]
        assert [layer.offset for layer in own] == [0, *(layer.b_rows.stop for layer in own[:-1])]
        assert own[-1].b_rows.stop == each.rows
    with pytest.raises(InputError, match="'layer0' are too large"):
        lay_out(layers, 2**17)


@pytest.mark.parametrize(
    ("loras", "message"),
    [
        ([{"q": factors(13)}], "of q have rank 13, and the engine takes up to 12"),
        ([{"q": factors(8)}, {"q": factors(5)}], "of q together have rank 13"),
        ([{"q": factors(1), "v": factors(1)}], "no LoRA branch for v"),
        ([{"q": factors(2)[::-1]}], r"of q have the shapes \(10, 2\) and \(2, 6\)"),
    ],
)
def test_factors_that_do_not_fit_are_refused(loras, message):
    with pytest.raises(InputError, match=message):
        pack(lay_out([("q", IN, OUT, "float32")], 12), loras)


@pytest.mark.filterwarnings("ignore:overflow", "ignore:invalid")
@pytest.mark.parametrize(
    ("dtype", "scale"), [("float16", 1e6), ("bfloat16", np.nan), ("float32", -np.inf)]
)
def test_factors_that_are_not_finite_in_the_engines_type_are_refused(dtype, scale):
    a, b = factors(2)
    b[3, 1] = scale
    with pytest.raises(InputError, match="factors of k hold NaN, or values too large"):
        pack(lay_out([(name, IN, OUT, dtype) for name in "qk"], 4), [{"k": (a, b)}])


def test_loras_of_different_layers_share_their_columns():
    layout = lay_out([(name, IN, OUT, "float16") for name in "qk"], 12)
    (packed,) = pack(layout, [{"q": factors(7)}, {"k": factors(6)}]).values()
    assert (packed.shape, packed.dtype) == ((2 * (IN + OUT), 8), np.float16)
