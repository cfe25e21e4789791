"""The benchmark cases, peers and targets of `matmul`."""

import math

import numpy as np
from numpy.typing import DTypeLike

from trt_fuse.bench.case import (
    BF16,
    FP16,
    Baseline,
    Case,
    Function,
    Shape,
    normal,
)
from trt_fuse.plugins.ops.matmul.spec import SPEC
from trt_fuse.plugins.spec import Array

# A tensor core's sum of 4096 terms is off by about 2e-5 of the outputs' scale. At this scale
# that is well within what the check allows, which is 1e-5 beside the result's own rounding.
_OUTPUT_SCALE = 1 / 32


class MatMulCase(Case):
    """Its shape is (batches..., rows, depth, columns)."""

    baseline = Baseline.CUBLAS
    baseline_target = 0.90

    @property
    def item_size(self) -> int:
        *_, depth, columns = self.shape
        return math.prod(self.shape[1:-2]) * max(depth, columns)

    def eager(self) -> Function:
        transpose_b = self.attributes["transpose_b"]
        return lambda a, b: [a @ (b.mT if transpose_b else b)]


def operand_scale(output_scale: float, depth: int) -> float:
    """The standard deviation of two operands whose product has that of `output_scale`."""
    return math.sqrt(output_scale / math.sqrt(depth))


def matmul(shape: Shape, dtype: DTypeLike, transpose_b: bool = False) -> Case:
    def make_inputs(shape: Shape, random: np.random.Generator) -> list[Array]:
        *batches, rows, depth, columns = shape
        b = (columns, depth) if transpose_b else (depth, columns)
        scale = operand_scale(_OUTPUT_SCALE, depth)
        return [normal(random, (*batches, *matrix), dtype, scale) for matrix in [(rows, depth), b]]

    attributes = {"transpose_b": int(transpose_b)}
    mode = "transpose_b" if transpose_b else ""
    return MatMulCase(SPEC.name, SPEC.plugin, attributes, shape, dtype, make_inputs, mode=mode)


CASES = [
    matmul((4096, 4096, 4096), FP16),
    matmul((4096, 4096, 4096), FP16, transpose_b=True),
    matmul((4096, 4096, 4096), BF16),
    matmul((512, 1280, 1280), FP16),
]
