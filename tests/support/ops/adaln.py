from support.graphs import model_of, vector
from support.kernels import FP16, normal
from support.op_cases import INT32, OpCases, tensors
from trt_fuse.plugins.host import TensorSpec
from trt_fuse.plugins.ops.adaln.spec import OPERANDS

ROWS, SAMPLES = (2, 5, 12), (2, 1, 12)


def flags(*operands):
    return {f"with_{name}": int(name in operands) for name in OPERANDS}


GATED = flags("branch", "gate", "scale") | {"output_sum": 1}


def adaln_inputs(shape, dtype, seed=0):
    """The inputs for GATED, with a gate and a scale for each sample."""
    samples = [1 if 0 < axis < len(shape) - 1 else size for axis, size in enumerate(shape)]
    return [*normal((2, *shape), dtype, seed), *normal((2, *samples), dtype, seed + 1)]


def unfused():
    text = """(float[N,3,4] x, float[N,3,4] h, float[N,1,4] e) => (float[N,3,4] y) {
        p = Mul(e, h) s = Add(x, p) n = LayerNormalization(s, g) f = Add(e, one) y = Mul(n, f) }"""
    return [model_of(text, g=vector(4))]


CASES = OpCases(
    attributes=GATED,
    required_attributes=lambda rank: flags("branch", "scale", "shift"),
    make_inputs=adaln_inputs,
    stored_fields={"norm": "rms", "epsilon": 0.5, **GATED, "fp8_scale": 0.0, "format_version": 1},
    stored_inputs=tensors(ROWS, ROWS, SAMPLES, SAMPLES),
    large=[(GATED, (128, 1024), {0, 1, 2, 3})],
    outputs=[(flags("scale"), tensors((5, 12), SAMPLES), TensorSpec(ROWS, FP16))],
    declined=[tensors(ROWS, dtype=INT32)],
    refused=[
        (flags("scale"), tensors(ROWS, (2, 5, 1)), "the same last axis"),
        (flags("shift"), tensors(ROWS, (2, 4, 12)), "broadcast along the others"),
        (flags("gamma"), tensors(ROWS, (5,)), "gamma and beta must"),
        (flags("gate"), tensors(ROWS, SAMPLES), "need with_branch"),
    ],
    unfused=unfused,
)
