"""Models of a few nodes, and ways to damage their rewrite, for the builder and CLI tests."""

import numpy as np
import onnx
import onnx.parser
import pytest

from trt_fuse import graph_passes
from trt_fuse.graph_passes.io.model_io import Model

each_backend = pytest.mark.parametrize(
    "backend",
    [
        pytest.param("rtx", marks=pytest.mark.rtx),
        pytest.param("tensorrt", marks=pytest.mark.tensorrt),
    ],
)


def parse(graph, opset=17, **weights):
    """`graph` is ONNX text without its header. Each node is named after its first output."""
    header = f'<ir_version: 8, opset_import: ["" : {opset}, "custom" : 1]>'
    model = onnx.parser.parse_model(f"{header} model {graph}")
    for node in model.graph.node:
        node.name = f"{node.output[0]}_node"
    for name, values in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(values), name))
    return model


def numpy_type(onnx_name):
    elem_type = onnx.TensorProto.DataType.Value(onnx_name.upper())
    return onnx.helper.tensor_dtype_to_np_dtype(elem_type)


def layer_norm(dtype="float", batch="2", channels=12, branch_scale=1.0):
    """One transpose-LayerNorm site, in a residual block."""
    rng = np.random.default_rng(0)
    gamma, beta = rng.uniform(0.5, 1.5, (2, channels)).astype(numpy_type(dtype))
    return parse(
        f"""({dtype}[{batch},{channels},3,5] x) => ({dtype}[{batch},3,5,{channels}] y) {{
            rows = Transpose<perm=[0,2,3,1]>(x)
            normed = LayerNormalization<axis=-1, epsilon=1e-5>(rows, gamma, beta)
            branch = Mul(normed, scale)
            y = Add(branch, rows)
        }}""",
        gamma=gamma,
        beta=beta,
        scale=np.array(branch_scale, numpy_type(dtype)),
    )


def loss(dtype="float", labels="int64", batch="10"):
    """One softmax cross-entropy site, over 7 classes."""
    return parse(
        f"""({dtype}[{batch},7] logits, {labels}[{batch}] labels) => ({dtype} loss) {{
            loss = SoftmaxCrossEntropyLoss<ignore_index=-100, reduction="mean">(logits, labels)
        }}"""
    )


def saved(model, folder, name="model.onnx"):
    onnx.save(model, folder / name)
    return folder / name


def contents(folder):
    """Every file below `folder`, hidden ones too, to show that a failure changed nothing."""
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def damage_the_rewrite(monkeypatch, damage):
    """Makes the passes wrong: `damage(graph, plugin_node)` edits what they return."""
    real_fuse = graph_passes.fuse

    def fuse(model, fusions):
        fused, report = real_fuse(model, fusions)
        proto = onnx.ModelProto.FromString(fused.proto.SerializeToString())
        damage(proto.graph, next(n for n in proto.graph.node if n.domain == graph_passes.DOMAIN))
        return Model(proto, fused.folder), report

    monkeypatch.setattr(graph_passes, "fuse", fuse)


def with_attribute(name, value):
    def damage(graph, node):
        (attribute,) = (a for a in node.attribute if a.name == name)
        attribute.CopyFrom(onnx.helper.make_attribute(name, value))

    return damage
