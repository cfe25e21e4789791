from support.kernels import FP16, geglu_inputs
from support.op_cases import INT32, OpCases, tensors
from trt_fuse.plugins.host import TensorSpec

CASES = OpCases(
    attributes={},
    make_inputs=geglu_inputs,
    stored_fields={"approximate": "tanh", "gate_first": 1, "format_version": 1},
    stored_inputs=tensors((2, 5, 12)),
    large=[({}, (128, 1024), {0}), ({}, (128, 1025), {0})],
    declined=[[TensorSpec((2, 8), INT32)]],
    refused=[({}, [TensorSpec((2, 7), FP16)], "must be even")],
)
