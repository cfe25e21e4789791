from support.graphs import model_of
from support.kernels import FP16, normal
from support.op_cases import INT32, OpCases, tensors
from trt_fuse.plugins.host import TensorSpec


def matmul_inputs(shape, dtype, seed=0, batch=()):
    """The product is twice as wide as `shape` is deep."""
    depth = shape[-1]
    return [normal(shape, dtype, seed), normal((*batch, depth, 2 * depth), dtype, seed + 1, 0.1)]


def unfused():
    return [
        model_of("""(float16[n,3,4] x, float16[5,4] w) => (float16[n,3,5] y) {
        columns = Transpose(w)
        y = MatMul(x, columns)
    }""")
    ]


CASES = OpCases(
    attributes={},
    make_inputs=matmul_inputs,
    stored_fields={"transpose_b": 1, "format_version": 1},
    stored_inputs=tensors((5, 8), (3, 8)),
    large=[({}, (2048, 64), {0})],
    outputs=[({}, tensors((2, 5, 8), (8, 3)), TensorSpec((2, 5, 3), FP16))],
    declined=[tensors((2, 8), (8, 3), dtype=INT32)],
    refused=[
        ({}, tensors((2, 8), (7, 3)), "inner extents differ"),
        ({}, tensors((2, 8), (1, 8, 3)), "the second 2"),
    ],
    unfused=unfused,
)
