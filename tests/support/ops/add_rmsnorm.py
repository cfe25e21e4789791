from support.graphs import model_of, vector
from support.kernels import FP16, FP32, add_layer_norm_inputs
from support.op_cases import OpCases, tensors
from trt_fuse.plugins.host import TensorSpec

ROWS = (2, 5, 12)


def add_rms_norm_inputs(shape, dtype, parameter_dtype=None, seed=0):
    return add_layer_norm_inputs(shape, dtype, parameter_dtype, seed)[:3]


def unfused():
    text = """(float[N,3,4] x, float[N,3,4] r) => (float[N,3,4] y, float[N,3,4] s) {
        s = Add(x, r) y = RMSNormalization(s, g) }"""
    return [model_of(text, 23, g=vector(4))]


CASES = OpCases(
    attributes={"output_sum": 1},
    make_inputs=add_rms_norm_inputs,
    stored_fields={"epsilon": 0.5, "output_sum": 1, "format_version": 1},
    stored_inputs=tensors(ROWS, ROWS, (12,)),
    large=[({"output_sum": 1}, (128, 1024), {0, 1})],
    outputs=[({}, tensors((5, 12), (2, 1, 12), (12,)), TensorSpec(ROWS, FP16))],
    declined=[[*tensors(ROWS), *tensors(ROWS, (12,), dtype=FP32)]],
    refused=[
        ({}, tensors(ROWS, (2, 5, 1), (12,)), "the same last axis"),
        ({}, tensors(ROWS, (3, 5, 12), (12,)), "broadcast along the others"),
        ({}, tensors(ROWS, ROWS, (5,)), "gamma must"),
    ],
    unfused=unfused,
)
