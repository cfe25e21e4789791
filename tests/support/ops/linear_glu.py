from support.graphs import model_of
from support.kernels import FP16, FP32, normal
from support.op_cases import INT32, OpCases, tensors
from trt_fuse.plugins.host import TensorSpec


def linear_glu_inputs(shape, dtype, seed=0):
    """The result has the shape of x."""
    depth = shape[-1]
    weight = normal((depth, 2 * depth), dtype, seed + 1, depth**-0.5 / 4)
    return [normal(shape, dtype, seed), weight]


def unfused():
    return [
        model_of("""(float16[n,3,4] x, float16[4,5] u, float16[4,5] w) => (float16[n,3,5] y) {
        value = MatMul(x, u)
        gate = MatMul(x, w)
        sigmoid = Sigmoid(gate)
        silu = Mul(gate, sigmoid)
        y = Mul(silu, value)
    }""")
    ]


CASES = OpCases(
    attributes={},
    make_inputs=linear_glu_inputs,
    stored_fields={
        "activation": "silu",
        "weights": 2,
        "gate_first": 1,
        "transpose_weight": 1,
        "with_bias": 1,
        "format_version": 1,
    },
    stored_inputs=tensors((5, 8), (3, 8), (3, 8), (3,), (3,)),
    # The second has unaligned rows, and so takes the portable kernel.
    large=[({}, (2048, 64), {0}), ({}, (2081, 63), {0})],
    outputs=[
        ({}, tensors((2, 5, 8), (8, 6)), TensorSpec((2, 5, 3), FP16)),
        ({"weights": 2}, tensors((8,), (8, 3), (8, 3)), TensorSpec((3,), FP16)),
    ],
    declined=[tensors((2, 8), (8, 6), dtype=INT32), tensors((2, 8)) + tensors((8, 6), dtype=FP32)],
    refused=[
        ({}, tensors((2, 8), (7, 6)), "inner extents differ"),
        ({}, tensors((2, 8), (8, 5)), "even number of columns"),
        ({"weights": 2}, tensors((2, 8), (8, 6), (8, 4)), "one shape"),
        ({"with_bias": 1}, tensors((2, 8), (8, 6), (3,)), "a bias must have"),
    ],
    unfused=unfused,
)
