from support.kernels import FP16, FP32, add_layer_norm_inputs
from support.op_cases import OpCases, layer_norm
from trt_fuse.plugins.host import TensorSpec


def add_layer_norm(residual=(2, 5, 12), dtype=FP16):
    return [TensorSpec((2, 5, 12), FP16), TensorSpec(residual, dtype), *layer_norm()[1:]]


CASES = OpCases(
    attributes={"output_sum": 1},
    make_inputs=add_layer_norm_inputs,
    stored_fields={"epsilon": 0.5, "with_bias": 0, "output_sum": 1, "format_version": 1},
    stored_inputs=add_layer_norm(),
    large=[({"output_sum": 1}, (128, 1024), {0, 1})],
    outputs=[({}, add_layer_norm((3, 1, 1, 12)), TensorSpec((3, 2, 5, 12), FP16))],
    declined=[add_layer_norm(dtype=FP32)],
    refused=[
        ({}, add_layer_norm((2, 5, 1)), "the same last axis"),
        ({"with_bias": 1}, [*add_layer_norm(), TensorSpec((5,), FP16)], "the bias must"),
    ],
)
