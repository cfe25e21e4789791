import numpy as np

from support.kernels import BF16, FP16, FP32, loss_inputs
from support.op_cases import INT32, INT64, OpCases
from trt_fuse.plugins.host import Format, TensorSpec


def loss(logits=(4, 7, 3), labels=(4, 3), dtype=FP16, label_dtype=INT64):
    return [TensorSpec(logits, dtype), TensorSpec(labels, label_dtype)]


CASES = OpCases(
    attributes={"reduction": "mean", "extra_output": "softmax"},
    make_inputs=loss_inputs,
    stored_fields={
        "axis": -2,
        "weighted": 1,
        "reduction": "sum",
        "ignore_index": -100,
        "label_smoothing": np.float32(0.1),
        "from_probabilities": 0,
        "extra_output": "log_softmax",
        "format_version": 1,
    },
    stored_inputs=[*loss(), TensorSpec((7,), FP32)],
    large=[
        ({"reduction": "none", "extra_output": "log_softmax"}, (131072,), {0, 1}),
        ({"reduction": "none", "extra_output": "log_softmax"}, (32, 4096), {0, 1}),
    ],
    declined=[
        loss(dtype=INT32),
        loss(label_dtype=FP16),
        loss(labels=(4, 7, 3)),
        loss(labels=(4, 7, 3), label_dtype=BF16),
        [TensorSpec((4, 7, 3), FP16, Format.HWC8), loss()[1]],
    ],
    refused=[
        ({"reduction": "max"}, loss(), "one of none, sum, mean"),
        ({"reduction": 1}, loss(), "must be a string"),
        ({"ignore_index": 2**40 + 5}, loss(), "must fit in 32 bits"),
        ({"label_smoothing": 1.5}, loss(), "from 0 to 1"),
        ({"from_probabilities": 1, "extra_output": "softmax"}, loss(), "rules out"),
        ({"axis": 3}, loss(), "beyond the input's rank"),
        ({"weighted": 1}, loss(), "inputs don't match"),
        ({"weighted": 1}, [*loss(), TensorSpec((6,), FP32)], "one value for each class"),
        ({}, loss(labels=(4, 7)), "labels must have"),
        ({}, loss((4, 0), (4,)), "1 to 2.30 classes"),
    ],
)
