"""Models that end in a projection and its loss."""

import numpy as np

from support.graphs import model_of, vector

HIDDEN, CLASSES = 8, 5
LOSS = """
    flat = Reshape(logits, rows_of_classes)
    targets = Reshape(labels, last)
    loss = SoftmaxCrossEntropyLoss<ignore_index = -100>(flat, targets)
"""


def head(body, outputs="float loss", opset=17, inputs="", dtype="float", **constants):
    """`body` may read x (b,t,HIDDEN), labels (b,t), w (HIDDEN,CLASSES), table and bias."""
    weights = {"w": (HIDDEN, CLASSES), "table": (CLASSES, HIDDEN), "bias": (CLASSES,)}
    stored = np.float16 if dtype == "float16" else np.dtype({"float": "f4", "double": "f8"}[dtype])
    given = {name: vector(*shape, dtype=stored) - 1 for name, shape in weights.items()}
    given |= {"rows_of_classes": [-1, CLASSES], "rows_of_hidden": [-1, HIDDEN], "end": [2**62]}
    signature = f"({dtype}[b,t,{HIDDEN}] x, int64[b,t] labels {inputs}) => ({outputs})"
    return model_of(f"{signature} {{ {body} }}", opset, **given | constants)


def loss_and_logits():
    body = f"logits = MatMul(x, w) {LOSS}"
    return head(body, f"float loss, float[b,t,{CLASSES}] logits")
