import numpy as np

from support.kernels import FP16, layer_norm_inputs
from support.op_cases import OpCases, layer_norm
from trt_fuse.plugins.host import Format, TensorSpec

CASES = OpCases(
    attributes={"activation": "silu"},
    make_inputs=layer_norm_inputs,
    stored_fields={
        "groups": 3,
        "epsilon": np.float32(1e-06),
        "activation": "silu",
        "with_addend": 0,
        "format_version": 1,
    },
    stored_inputs=layer_norm(),
    large=[({}, (128, 32, 32), {0})],
    declined=[layer_norm((1, 4128, 2, 2), layout=Format.HWC8)],
    refused=[
        ({"groups": 0}, layer_norm(), "at least 1"),
        ({"groups": 5}, layer_norm(), "must divide"),
        ({"groups": 1}, layer_norm((1, 12, 2**14, 2**14)), "at most 2.30 values"),
        (
            {"groups": 3, "with_addend": 1},
            [*layer_norm(), TensorSpec((3, 12), FP16)],
            "addend must be",
        ),
    ],
)
