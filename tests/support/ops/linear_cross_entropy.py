import numpy as np

from support.heads import LOSS, head
from support.kernels import FP16, FP32, normal
from support.op_cases import INT64, OpCases, tensors
from trt_fuse.plugins.host import TensorSpec


def linear_loss_inputs(shape, dtype, seed=0):
    classes = 300
    labels = np.random.default_rng(seed).integers(0, classes, shape[:-1])
    return [normal(shape, dtype, seed), normal((classes, shape[-1]), dtype, seed + 1, 0.1), labels]


def linear_loss(x=(2, 5, 8), weight=(11, 8), labels=(2, 5), label_dtype=INT64):
    return [*tensors(x, weight), TensorSpec(labels, label_dtype)]


def unfused():
    return [
        head(f"p = MatMul(x, w) logits = {step} {LOSS}") for step in ("Add(p, bias)", "Identity(p)")
    ]


CASES = OpCases(
    attributes={"reduction": "mean"},
    make_inputs=linear_loss_inputs,
    stored_fields={"with_bias": 1, "reduction": "sum", "ignore_index": -100, "format_version": 1},
    stored_inputs=[*linear_loss(), *tensors((11,))],
    large=[({"reduction": "none"}, (2048, 64), {0, 2})],
    outputs=[
        ({}, linear_loss(), TensorSpec((1,), FP32)),
        ({"reduction": "none"}, linear_loss(), TensorSpec((2, 5), FP32)),
    ],
    declined=[linear_loss(label_dtype=FP16)],
    refused=[
        ({}, linear_loss(weight=(8, 11)), "the weight .classes, hidden"),
        ({}, linear_loss(labels=(2, 4)), "labels must have"),
    ],
    unfused=unfused,
)
