from support.graphs import model_of
from support.kernels import BF16, FP16
from support.op_cases import OpCases, tensors
from support.ops.matmul import matmul_inputs
from trt_fuse.plugins.host import TensorSpec


def bmm_inputs(shape, dtype, seed=0):
    return matmul_inputs(shape, dtype, seed, batch=shape[:-2])


def unfused():
    return [
        model_of("""(float16[n,3,4] x) => (float16[n,3,3] y) {
        swapped = Transpose<perm = [0,2,1]>(x)
        y = MatMul(x, swapped)
    }""")
    ]


CASES = OpCases(
    attributes={},
    make_inputs=bmm_inputs,
    stored_fields={"transpose_b": 1, "format_version": 1},
    stored_inputs=tensors((2, 5, 8), (2, 3, 8)),
    large=[({}, (2048, 64), {0, 1})],
    outputs=[({"transpose_b": 1}, tensors((2, 5, 8), (2, 3, 8)), TensorSpec((2, 5, 3), FP16))],
    declined=[[TensorSpec((2, 5, 8), FP16), TensorSpec((2, 8, 3), BF16)]],
    refused=[({}, tensors((2, 5, 8), (1, 8, 3)), "batch extents differ")],
    unfused=unfused,
)
