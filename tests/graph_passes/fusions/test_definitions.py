"""What `expand` writes, against the ops' formulas in float64, and in TensorRT's real parser."""

import itertools

import ml_dtypes
import numpy as np
import onnx
import pytest

from support.graphs import feed_for, model_of, ops_of, run, vector
from support.ops.adaln import flags
from trt_fuse import build
from trt_fuse.errors import InputError
from trt_fuse.graph_passes import expand
from trt_fuse.plugins.ops import evaluate
from trt_fuse.plugins.ops.adaln.spec import OPERANDS

NEWEST_OPSET = onnx.defs.onnx_opset_version()
# Where ReduceMean, LayerNormalization and Cast change, and the newest that runtimes load.
RUN_OPSETS = [11, 13, 17, 18, 23]
LOSS_ATTRIBUTES = {
    "axis": 1,
    "reduction": "none",
    "ignore_index": 2,
    "label_smoothing": 0.0,
    "from_probabilities": 0,
    "extra_output": "none",
}


def spelled(attributes):
    every = {"plugin_namespace": "trt_fuse", "plugin_version": "1"} | attributes
    return ", ".join(f"{name}={value!r}".replace("'", '"') for name, value in every.items())


def norm(opset=17, dtype="float", x="N,4,3,5", gamma=None, **attributes):
    attributes = spelled({"epsilon": 0.25, "output_transposed": 1} | attributes)
    text = f"""({dtype}[{x}] x) => ({dtype}[N,3,5,4] y, {dtype}[N,3,5,4] t) {{
        y, t = trt_fuse.TransposeLayerNorm<{attributes}>(x, g, b)
    }}"""
    return model_of(text, opset, g=vector(4) if gamma is None else gamma, b=vector(4, seed=2))


def loss(opset=17, dtype="float", labels="int64[N,3]", weighted=True, **attributes):
    attributes = LOSS_ATTRIBUTES | {"weighted": int(weighted)} | attributes
    outputs = {"y": "float[N,3]" if attributes["reduction"] == "none" else "float[1]"}
    if attributes["extra_output"] != "none":
        outputs["extra"] = f"{dtype}[N,3,3]"
    declared = ", ".join(f"{kind} {name}" for name, kind in outputs.items())
    text = f"""({dtype}[N,3,3] x, {labels} k) => ({declared}) {{
        {", ".join(outputs)} =
            trt_fuse.SoftmaxCrossEntropy<{spelled(attributes)}>(x, k {", w" * weighted})
    }}"""
    return model_of(text, opset, w=vector(3))


# Each op's inputs, with the part after the type, and its outputs.
BLOCKS = {
    "GroupNorm": ({"x": "[N,6,3,5]", "g": "[6]", "b": "[6]", "t": "[N,6]"}, {"y": "[N,6,3,5]"}),
    "AddLayerNorm": (
        {"x": "[N,3,4]", "r": "[N,3,4]", "g": "[4]", "b": "[4]", "bias": "[4]"},
        {"y": "[N,3,4]", "s": "[N,3,4]"},
    ),
    "AddRMSNorm": ({"x": "[N,3,4]", "r": "[3,4]", "g": "[4]"}, {"y": "[N,3,4]", "s": "[N,3,4]"}),
    "AdaLN": (
        {"x": "[N,3,4]", "r": "[N,3,4]", "gate": "[N,1,4]", "g": "[4]", "b": "[4]"}
        | {"scale": "[N,3,4]", "shift": "[4]"},
        {"y": "[N,3,4]", "s": "[N,3,4]"},
    ),
    "GeGLU": ({"x": "[N,3,8]"}, {"y": "[N,3,4]"}),
}
BLOCK_ATTRIBUTES = {
    "GroupNorm": {"groups": 2, "epsilon": 0.25, "activation": "silu", "with_addend": 1},
    "AddLayerNorm": {"epsilon": 0.25, "with_bias": 1, "output_sum": 1},
    "AddRMSNorm": {"epsilon": 0.25, "output_sum": 1},
    "AdaLN": {
        "norm": "layer",
        "epsilon": 0.25,
        "output_sum": 1,
        "fp8_scale": 0.0,
        **flags(*OPERANDS),
    },
    "GeGLU": {"approximate": "none", "gate_first": 0},
}
BLOCK_MODES = [
    *((op, {}, {}) for op in BLOCKS),
    ("GroupNorm", {"t": "[1,6]", "x": "[N,6,5]", "y": "[N,6,5]"}, {"groups": 6}),
    ("GroupNorm", {"t": None}, {"groups": 1, "activation": "none", "with_addend": 0}),
    ("AddLayerNorm", {"bias": None, "s": None}, {"with_bias": 0, "output_sum": 0}),
    ("AdaLN", {"gate": None}, {"norm": "rms", "with_gate": 0}),
    (
        "AdaLN",
        dict.fromkeys(["r", "gate", "g", "b", "s"]),
        {"output_sum": 0, **flags("scale", "shift")},
    ),
    ("GeGLU", {}, {"approximate": "tanh", "gate_first": 1}),
]


def block(op, opset=17, dtype="float", shapes=None, **attributes):
    """`shapes` changes those of BLOCKS, and None leaves a tensor out."""
    inputs, outputs = (
        {name: new for name, old in tensors.items() if (new := (shapes or {}).get(name, old))}
        for tensors in BLOCKS[op]
    )
    declared = (", ".join(f"{dtype}{s} {name}" for name, s in t.items()) for t in (inputs, outputs))
    node = f"trt_fuse.{op}<{spelled(BLOCK_ATTRIBUTES[op] | attributes)}>({', '.join(inputs)})"
    text = "({}) => ({})".format(*declared) + f" {{ {', '.join(outputs)} = {node} }}"
    return model_of(text, opset)


def expected_loss(x, labels, weights, **attributes):
    attributes = LOSS_ATTRIBUTES | attributes
    axis, smoothing = attributes["axis"], attributes["label_smoothing"]
    x = np.moveaxis(x.astype(float), axis, -1)
    log_probs = x - np.log(np.exp(x).sum(-1, keepdims=True))
    if attributes["from_probabilities"]:
        log_probs = np.log(x)
    if labels.dtype.kind == "f":
        targets, kept = np.moveaxis(labels, axis, -1).astype(float), 1
        divisor = x[..., 0].size
    else:
        targets, kept = np.eye(3)[labels], labels != attributes["ignore_index"]
        divisor = (weights[labels] * kept).sum()
    rows = -(weights * ((1 - smoothing) * targets + smoothing / 3) * log_probs).sum(-1) * kept
    result = {"none": rows, "sum": [rows.sum()], "mean": [rows.sum() / divisor]}
    log_probs = np.moveaxis(log_probs, -1, axis)
    extra = {"none": [], "log_softmax": [log_probs], "softmax": [np.exp(log_probs)]}
    return [result[attributes["reduction"]], *extra[attributes["extra_output"]]]


@pytest.mark.parametrize("opset", RUN_OPSETS)
@pytest.mark.parametrize(("dtype", "scale"), [("float", 1), ("float16", 5000)])
def test_layer_norm(opset, dtype, scale):
    model = expand(norm(opset, dtype))
    feed = {"x": feed_for(model)["x"] * scale}  # squares of these overflow FP16
    y, transposed = run(model, feed)
    rows = np.moveaxis(feed["x"], 1, -1).astype(float)
    want = (rows - rows.mean(-1, keepdims=True)) / np.sqrt(rows.var(-1, keepdims=True) + 0.25)
    tolerance = 1e-5 if dtype == "float" else 2e-3
    np.testing.assert_allclose(y, want * vector(4) + vector(4, seed=2), tolerance, tolerance)
    np.testing.assert_array_equal(transposed, rows)


@pytest.mark.parametrize("labels", ["int32[N,3]", "int64[N,3]", "float[N,3,3]"])
@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize("weighted", [False, True])
def test_loss(labels, reduction, weighted):
    modes = [{"from_probabilities": 1}, {}, {"extra_output": "softmax"}]
    modes.append({"extra_output": "log_softmax"})
    cases = itertools.product(modes, [0.0, 0.25], [1, -1])
    for opset, (mode, smoothing, axis) in zip(itertools.cycle(RUN_OPSETS), cases):
        attributes = {"reduction": reduction, "label_smoothing": smoothing, "axis": axis, **mode}
        model = expand(loss(opset, "float", labels, weighted, **attributes))
        feed = feed_for(model, {"N": 2}, x=vector(2, 3, 3))
        weights = vector(3) if weighted else np.ones(3)
        want = expected_loss(feed["x"], feed["k"], weights, **attributes)
        for got, wanted in zip(run(model, feed), want, strict=True):
            np.testing.assert_allclose(got, wanted, 1e-5, 1e-5, err_msg=f"{opset} {attributes}")


@pytest.mark.parametrize(("op", "shapes", "attributes"), BLOCK_MODES)
@pytest.mark.parametrize(("dtype", "scale"), [("float", 1), ("float16", 200)])
def test_diffusion_blocks(op, shapes, attributes, dtype, scale):
    for opset in RUN_OPSETS:
        model = expand(block(op, opset, dtype, shapes, **attributes))
        feed = feed_for(model)
        feed["x"] *= 1 if op == "GeGLU" else scale  # squares of these overflow FP16
        want = evaluate(op, BLOCK_ATTRIBUTES[op] | attributes, list(feed.values()))
        tolerance = 2e-5 if dtype == "float" else 1e-3
        for got, wanted in zip(run(model, feed), want, strict=True):
            np.testing.assert_allclose(got, wanted, tolerance, tolerance, err_msg=f"{opset}")


def test_geglu_of_a_dynamic_width():
    model = expand(block("GeGLU", shapes={"x": "[N,3,W]", "y": "[N,3,?]"}))
    feed = feed_for(model, {"W": 10})
    want = evaluate("GeGLU", BLOCK_ATTRIBUTES["GeGLU"], [feed["x"]])
    np.testing.assert_allclose(run(model, feed), want, 2e-5, 2e-5)


def every_mode(opset, dtype):
    for op, shapes, attributes in BLOCK_MODES:
        yield block(op, opset, dtype, shapes, **attributes)
    yield norm(opset, dtype)
    yield loss(opset, dtype, reduction="mean", label_smoothing=0.1, extra_output="log_softmax")
    yield loss(opset, dtype, "int32[N,3]", False, reduction="mean", from_probabilities=1)
    soft = {"reduction": "mean", "label_smoothing": 0.1, "extra_output": "softmax"}
    yield loss(opset, dtype, f"{dtype}[N,3,3]", **soft)


@pytest.mark.parametrize("opset", range(13, NEWEST_OPSET + 1))
def test_valid_onnx_at_every_opset(opset):
    for model in every_mode(opset, "bfloat16"):
        plain = expand(model)
        assert {node.domain for node in plain.proto.graph.node} == {""}
        onnx.checker.check_model(plain.proto, full_check=True)


@pytest.mark.rtx
@pytest.mark.parametrize(
    ("opset", "dtype"), [(13, "float16"), (18, "bfloat16"), (NEWEST_OPSET, "float")]
)
def test_tensorrt_rtx_builds_them(opset, dtype, tmp_path):
    parts = [
        onnx.compose.add_prefix(model.proto, f"m{index}_")
        for index, model in enumerate(every_mode(opset, dtype))
    ]
    for part in parts[1:]:
        parts[0].graph.MergeFrom(part.graph)
    onnx.save(parts[0], tmp_path / "model.onnx")
    shapes = {
        value.name: [dim.dim_value or 2 for dim in value.type.tensor_type.shape.dim]
        for value in parts[0].graph.input
    }
    build(tmp_path / "model.onnx", tmp_path / "plan", backend="rtx", opt_shapes=shapes)
    assert (tmp_path / "plan").read_bytes().startswith(b"vtrt")


def test_a_model_without_plugins_is_returned_as_it_is():
    plain = expand(norm())
    assert "LayerNormalization" in ops_of(plain)
    assert expand(plain) is plain


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (norm(plugin_version="2"), "plugin_version is '2'"),
        (norm(epsilon=-1.0), "epsilon"),
        (norm(epsilon=1), "float attribute 'epsilon'"),
        (norm(output_transposed=0), "1 output"),
        (norm(x="N,4"), "rank"),
        (norm(dtype="double"), "FP32, FP16 or BF16"),
        (norm(gamma=vector(5)), "one element for each channel"),
        (norm(gamma=vector(4, dtype=ml_dtypes.bfloat16)), "both FP32"),
        (norm(opset=9), "opset 9"),
        (loss(axis=3), "an axis"),
        (loss(reduction="max"), "not 'max'"),
        (loss(ignore_index=2**31), "32-bit integer"),
        (loss(label_smoothing=1.5), "from 0 to 1"),
        (loss(from_probabilities=1, extra_output="softmax"), "extra_output to be none"),
        (loss(labels="int64[N,4]"), r"labels of shape \[N,3\], not \[N,4\]"),
        (loss(labels="float16[N,3,3]"), "labels in"),
        (block("GroupNorm", groups=4), "divides the channels"),
        (block("GroupNorm", groups=0), "at least 1, not 0"),
        (block("GroupNorm", activation="relu"), "not 'relu'"),
        (block("GroupNorm", with_addend=0), "the inputs X, gamma, beta"),
        (block("GroupNorm", shapes={"t": "[N,6,1,1]"}), r"\(N,C\) or \(1,C\)"),
        (block("GroupNorm", shapes={"g": "[2]"}), "one element for each channel"),
        (block("AddLayerNorm", shapes={"r": "[N,3,1]"}), "one last axis"),
        (block("AddRMSNorm", shapes={"r": "[N,2,4]"}), "others that broadcast"),
        (block("AddRMSNorm", shapes={"g": "[3]"}), "one element for each channel"),
        (block("AdaLN", shapes={"scale": "[N,3,1]"}), "one last axis"),
        (block("AdaLN", shapes={"b": "[3]"}), "one element for each channel"),
        (block("AdaLN", with_beta=0), "the inputs X, branch, gate, gamma, scale, shift"),
        (block("AdaLN", shapes={"r": None}, with_branch=0), "a branch"),
        (block("AddLayerNorm", shapes={"bias": "[1,4]"}), "the bias"),
        (block("AddLayerNorm", with_bias=2), "with_bias to be 0 or 1"),
        (block("AddLayerNorm", output_sum=0), "1 output"),
        (block("GeGLU", shapes={"x": "[N,3,7]"}), "even length"),
        (block("GeGLU", approximate="sigmoid"), "not 'sigmoid'"),
        (model_of("(float x) => (float y) { y = trt_fuse.Later(x) }"), "no such op"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_node_that_the_plugin_would_refuse_is_refused(model, words):
    with pytest.raises(InputError, match=words):
        expand(model)


def test_a_later_format_is_refused():
    model = norm()
    model.proto.opset_import[-1].version = 2
    with pytest.raises(InputError, match=r"version 2.*Upgrade trt-fuse"):
        expand(model)
