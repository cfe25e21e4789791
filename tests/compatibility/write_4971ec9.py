"""Wrote the folder 4971ec9, with that commit installed, and PyTorch. Never change what it wrote.

PYTHONPATH=tests python tests/compatibility/write_4971ec9.py FOLDER

FOLDER must hold kernels.py. For a later release, copy this script and add what is new.
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import torch

import trt_fuse
from support import public_api
from support.builder_models import parse
from trt_fuse.models.diffusion.fingerprint import fingerprint_of
from trt_fuse.models.diffusion.manifest import manifest_text
from trt_fuse.models.diffusion.sizes import Sizes
from trt_fuse.plugins.host import Layer, TensorSpec

EVERY_OP = """
(float[n,8,2,3] image, float[n,8] rows, float[n,8] residual, int64[n] labels, float16[n,8,8] half)
=> (float[n,2,3,8] pixels, float[n,8,2,3] grouped, float[n,4] gated, float loss, float head_loss,
    float[n,8] chances, float16[n,8,8] dense, float16[n,8,8] batched, float[n,3,2,8] turned,
    float[n,8] chain, float[n,8] own) {
    last = Transpose<perm=[0,2,3,1]>(image)
    pixels = LayerNormalization(last, gamma, beta)
    normed = GroupNormalization<num_groups=2, epsilon=0.001>(image, gamma, beta)
    sigmoid = Sigmoid(normed)
    grouped = Mul(normed, sigmoid)
    sum = Add(rows, residual)
    logits = LayerNormalization<epsilon=0.01>(sum, gamma, beta)
    value, gate = Split<axis=-1, num_outputs=2>(logits)
    gelu = Gelu<approximate="tanh">(gate)
    gated = Mul(value, gelu)
    loss = SoftmaxCrossEntropyLoss<ignore_index=3>(logits, labels)
    half_rows = Cast<to=10>(rows)
    scores = Gemm<transB=1>(half_rows, head)
    wide_scores = Cast<to=1>(scores)
    head_loss = SoftmaxCrossEntropyLoss<reduction="sum">(wide_scores, labels)
    chances = LogSoftmax(residual)
    dense = MatMul(half, weight)
    batched = MatMul(half, half)
    turned = Transpose<perm=[0,3,2,1]>(image)
    product = Mul(rows, gamma)
    shifted = Sub(product, residual)
    chain = Tanh(shifted)
    soft = Softsign(rows)
    own = Mul(soft, residual)
}"""
SMALL = """(float[n,8] x, float[n,8] skip) => (float[n,8] y, float[n,8] h) {
    h = MatMul(x, weight) sum = Add(h, skip) y = LayerNormalization(sum, gamma, beta)
}"""
FUSIONS = "all,softmax,matmul,bmm,transpose,pointwise"
RNG = np.random.default_rng(0)
NORM = {
    "gamma": np.linspace(0.5, 1.5, 8, dtype=np.float32),
    "beta": np.linspace(-1, 1.5, 8, dtype=np.float32),
}


def write_json(name, content):
    """One entry a line, which keeps the listings short."""
    lines = (f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in content.items())
    Path(name).write_text("{\n" + ",\n".join(lines) + "\n}\n")


def write_listings():
    write_json("names.json", public_api.names(public_api.MODULES))
    torch_names = public_api.names(public_api.TORCH_MODULES) | public_api.torch_operators()
    write_json("torch_names.json", torch_names)
    lists = public_api.commands() | public_api.returned_fields() | public_api.installed_files()
    write_json("lists.json", lists)


def write_fused_model():
    head, weight = (RNG.standard_normal((rows, 8)).astype(np.float16) for rows in (64, 8))
    onnx.save(parse(EVERY_OP, 21, head=head, weight=weight, **NORM), "original.onnx")
    options = {"fusions": FUSIONS, "kernels": ["kernels.py"], "cache": False}
    trt_fuse.fuse("original.onnx", "fused.onnx", report="report.json", **options)


def write_plugin_fields():
    """What TensorRT stores in an engine for each plugin layer, with the layer's tensors."""
    fused = onnx.shape_inference.infer_shapes(onnx.load("fused.onnx"))
    plain = onnx.shape_inference.infer_shapes(onnx.load("original.onnx")).graph
    specs = {t.name: (t.data_type, list(t.dims)) for t in fused.graph.initializer}
    for value in (*fused.graph.value_info, *plain.input, *plain.value_info, *plain.output):
        tensor = value.type.tensor_type
        specs[value.name] = tensor.elem_type, [dim.dim_value or 4 for dim in tensor.shape.dim]
    layers = {}
    for node in (node for node in fused.graph.node if node.domain == "trt_fuse"):
        values = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
        fields = {
            name: value.decode() if isinstance(value, bytes) else value
            for name, value in values.items()
            if name not in ("plugin_namespace", "plugin_version", "fusion", "definition")
        }
        inputs = [
            TensorSpec(tuple(shape), onnx.helper.tensor_dtype_to_np_dtype(dtype))
            for dtype, shape in map(specs.get, node.input)
        ]
        layer = Layer(node.op_type, fields, inputs)
        layers[node.name] = {
            "op": node.op_type,
            "inputs": [(spec.shape, spec.dtype.name) for spec in inputs],
            "outputs": [(spec.shape, spec.dtype.name) for spec in layer.outputs],
            "fields": {
                name: value if isinstance(value, str) else (value.item(), value.dtype.name)
                for name, value in layer.serialized_fields.items()
            },
        }
    write_json("plugin_fields.json", layers)


def write_engine_and_cache():
    weight = RNG.standard_normal((8, 8), np.float32)
    onnx.save(parse(SMALL, weight=weight, **NORM), "small.onnx")
    shapes = {"min_shapes": "x:1x8", "opt_shapes": "x:2x8", "max_shapes": "x:4x8"}
    with tempfile.TemporaryDirectory() as home:
        os.environ["XDG_CACHE_HOME"] = home
        options = {"backend": "rtx", "precision": "fp16", "outputs": "y"}
        trt_fuse.build("small.onnx", "small.plan", **options, **shapes)
        for entry in Path(home, "trt-fuse").glob("*/entry.json"):
            shutil.copytree(entry.parent, Path("cache", entry.parent.name))


def write_pipeline_manifest():
    torch.manual_seed(0)
    parts = ("text_encoder", "unet", "vae_decoder")
    weights = {part: fingerprint_of(torch.nn.Linear(4, 3)) for part in parts}
    sizes = Sizes((1, 2, 3), (256, 512, 768), (512, 512, 512))
    Path("pipeline.json").write_text(manifest_text("sd", sizes, weights))


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    write_listings()
    write_fused_model()
    write_plugin_fields()
    write_engine_and_cache()
    write_pipeline_manifest()
