"""Writes a sample of each stored format, with whichever trt-fuse is installed.

python tests/compatibility/write_samples.py FOLDER

Run it once for a release, and never change what it wrote. 0.1.0 is from commit 748f0d1.
"""

import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnx.parser

import trt_fuse

EVERY_OP = """
<ir_version: 10, opset_import: ["" : 21]>
every_op (float[n,8,2,3] image, float[n,8] rows, float[n,8] residual, int64[n] labels)
=> (float[n,2,3,8] pixels, float[n,8,2,3] grouped, float[n,4] gated, float loss) {
    last = Transpose<perm=[0,2,3,1]>(image)
    pixels = LayerNormalization(last, gamma, beta)
    normed = GroupNormalization<num_groups=2, epsilon=0.001>(image, gamma, beta)
    sigmoid = Sigmoid(normed)
    grouped = Mul(normed, sigmoid)
    sum = Add(rows, residual)
    logits = LayerNormalization<epsilon=0.01>(sum, gamma, beta)
    value, gate = Split<axis=-1, num_outputs=2>(logits)
    gelu = Gelu(gate)
    gated = Mul(value, gelu)
    loss = SoftmaxCrossEntropyLoss<ignore_index=3>(logits, labels)
}
"""


def write_samples(folder: Path) -> None:
    model = onnx.parser.parse_model(EVERY_OP)
    for name, low in (("gamma", 0.5), ("beta", -1)):
        values = np.linspace(low, 1.5, 8, dtype=np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    original = folder / "original.onnx"
    onnx.save(model, original)
    trt_fuse.fuse(original, folder / "fused.onnx")
    with tempfile.TemporaryDirectory() as scratch:
        shapes = {"min_shapes": "labels:1", "opt_shapes": "labels:2", "max_shapes": "labels:4"}
        engine = Path(scratch, "model.engine")
        trt_fuse.build(original, engine, backend="rtx", precision="fp16", **shapes)
        shutil.copyfile(f"{engine}.json", folder / "record.json")


if __name__ == "__main__":
    write_samples(Path(sys.argv[1]))
