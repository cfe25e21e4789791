import numpy as np

from support.graphs import model_of
from support.kernels import BF16, softmax_inputs
from support.op_cases import INT32, OpCases, layer_norm, tensors
from trt_fuse.plugins.host import Format, TensorSpec


def unfused():
    return [model_of("(float16[n,3,4] x) => (float16[n,3,4] y) { y = LogSoftmax<axis = 1>(x) }")]


CASES = OpCases(
    attributes={"axis": 1, "log": 1},
    make_inputs=softmax_inputs,
    stored_fields={"axis": -2, "log": 1, "scale": 0.125, "format_version": 1},
    stored_inputs=tensors((2, 5, 8)),
    large=[
        ({"log": 1}, (131072,), {0}),
        ({"log": 1}, (1703, 77), {0}),
        ({"axis": 1, "log": 1}, (32, 4096), {0}),
    ],
    outputs=[({"axis": 0}, tensors((4, 7), dtype=BF16), TensorSpec((4, 7), BF16))],
    declined=[tensors((2, 8), dtype=INT32), layer_norm(layout=Format.HWC8)[:1]],
    refused=[
        ({"axis": -3}, tensors((2, 7)), "beyond the input's rank"),
        ({"scale": np.inf}, tensors((2, 7)), "scale must be finite"),
        ({}, tensors((1, 2**30 + 1)), "at most 2.30 values"),
    ],
    unfused=unfused,
)
