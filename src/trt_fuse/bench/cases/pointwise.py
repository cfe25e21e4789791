"""The benchmark cases and peers of pointwise groups."""

import numpy as np
import onnx.parser
from numpy.typing import DTypeLike

from trt_fuse.bench.case import FP16, FP32, Case, Function, Shape, normal
from trt_fuse.bench.compiled import CompiledCase
from trt_fuse.graph_passes.fusions.compiled_node import OP
from trt_fuse.plugins.spec import Array

_GROUPS = {
    "swiglu": "(gate, up) => (y) { s = Sigmoid(gate) silu = Mul(gate, s) y = Mul(silu, up) }",
    "gated residual": "(x, gate, skip) => (y) { t = Tanh(gate) m = Mul(x, t) y = Add(m, skip) }",
    "bias silu": "(x, bias) => (y) { h = Add(x, bias) s = Sigmoid(h) y = Mul(h, s) }",
    # TensorRT's parser has no bitwise op.
    "bit mask": """(x, flags) => (y) {
        one = Constant <value = int32 {1}> ()
        bit = BitwiseAnd(flags, one)
        keep = CastLike(bit, x)
        y = Mul(x, keep)
    }""",
}


class PointwiseCase(CompiledCase):
    def eager(self) -> Function:
        from torch.nn import functional

        groups: dict[str, Function] = {
            "swiglu": lambda gate, up: [functional.silu(gate) * up],
            "gated residual": lambda x, gate, skip: [x * gate.tanh() + skip],
            "bias silu": lambda x, bias: [functional.silu(x + bias)],
            "bit mask": lambda x, flags: [x * (flags & 1)],
        }
        return groups[self.mode]


def pointwise(mode: str, shape: Shape, dtype: DTypeLike) -> Case:
    function = onnx.parser.parse_function(f'<opset_import: ["" : 18]> Group {_GROUPS[mode]}')

    def make_inputs(shape: Shape, random: np.random.Generator) -> list[Array]:
        return [
            random.integers(0, 256, shape, np.int32)
            if name == "flags"
            else normal(random, shape[-1:] if name == "bias" else shape, dtype)
            for name in function.input
        ]

    batched = sum(name != "bias" for name in function.input)
    return PointwiseCase(
        "pointwise", OP, {}, shape, dtype, make_inputs, batched, mode=mode, function=function
    )


CASES = [
    pointwise("swiglu", (8192, 4096), FP16),
    pointwise("gated residual", (4096, 4096), FP32),
    pointwise("bias silu", (16, 1024, 4096), FP16),
    pointwise("bit mask", (4096, 4096), FP32),
    pointwise("swiglu", (256, 4096), FP16),
]
