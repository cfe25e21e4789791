import numpy as np

from support.kernels import BF16, FP32, layer_norm_inputs
from support.op_cases import INT32, OpCases, layer_norm
from trt_fuse.plugins.host import Format

CASES = OpCases(
    attributes={"output_transposed": 1},
    make_inputs=layer_norm_inputs,
    stored_fields={"epsilon": np.float32(1e-06), "output_transposed": 1, "format_version": 1},
    stored_inputs=layer_norm(),
    large=[({"output_transposed": 1}, (128, 32, 32), {0})],
    declined=[
        layer_norm(dtype=INT32),
        layer_norm(dtype=FP32, layout=Format.HWC8),
        layer_norm((2, 12, 5), layout=Format.HWC8),
        layer_norm((2, 12, 5, 5, 5), layout=Format.HWC8),
        layer_norm(gamma=BF16, beta=BF16),
        layer_norm(gamma=FP32),
    ],
    refused=[
        ({"epsilon": -1.0}, layer_norm(), "epsilon must be"),
        ({"epsilon": np.nan}, layer_norm(), "epsilon must be"),
        ({"epsilon": 1}, layer_norm(), "'epsilon' must be a float"),
        ({"epsilon": [1.0, 2.0]}, layer_norm(), "must be a single value"),
        ({"output_transposed": 2}, layer_norm(), "must be 0 or 1"),
        ({"eps": 1.0}, layer_norm(), "'eps' is unknown"),
        ({}, layer_norm()[:2], "inputs don't match"),
        ({}, layer_norm((2, 12)), "at least 3 axes"),
        ({}, layer_norm()[:1] + layer_norm((2, 11))[1:], "one value for each channel"),
        ({}, layer_norm((1, 2**30 + 1, 1)), "at most 2.30 channels"),
    ],
)
