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


class ModelMatMulCase(MatMulCase):
    """A linear layer of a real model, whose shape may fill the GPU poorly."""

    baseline_target = 0.85


def operand_scale(output_scale: float, depth: int) -> float:
    """The standard deviation of two operands whose product has that of `output_scale`."""
    return math.sqrt(output_scale / math.sqrt(depth))


def matmul(
    shape: Shape, dtype: DTypeLike, transpose_b: bool = False, kind: type[Case] = MatMulCase
) -> Case:
    def make_inputs(shape: Shape, random: np.random.Generator) -> list[Array]:
        *batches, rows, depth, columns = shape
        b = (columns, depth) if transpose_b else (depth, columns)
        scale = operand_scale(_OUTPUT_SCALE, depth)
        return [normal(random, (*batches, *matrix), dtype, scale) for matrix in [(rows, depth), b]]

    attributes = {"transpose_b": int(transpose_b)}
    mode = "transpose_b" if transpose_b else ""
    return kind(SPEC.name, SPEC.plugin, attributes, shape, dtype, make_inputs, mode=mode)


_LINEAR_LAYERS = [
    ((2048, 1280, 1280), FP16),  # SDXL's attention
    ((8192, 1280, 320), FP16),  # Stable Diffusion 1.5's feed-forward
    ((512, 5120, 1280), FP16),  # the same at 16x16
    ((4608, 2560, 640), FP16),  # the same at 48x48
    ((333, 6144, 1536), BF16),  # SD3's, on its text
    ((300, 2048, 8192), BF16),  # Llama 3.2 1B's, for a short prompt
    ((8, 4096, 4096), FP16),  # Llama 3 8B, decoding
    ((2048, 4096, 1024), BF16),  # its keys, for a prompt
    ((2048, 14336, 4096), BF16),  # its feed-forward
    ((1, 3072, 18432), BF16),  # FLUX.1's modulation
    ((512, 3072, 3072), BF16),  # its text stream's attention
    ((4608, 3072, 12288), BF16),  # its single-stream feed-forward
    ((4608, 12288, 3072), BF16),  # the product after it
    ((4608, 15360, 3072), BF16),  # the same, together with attention's projection
    ((32760, 1536, 1536), BF16),  # Wan 1.3B's attention
]

CASES = [
    matmul((4096, 4096, 4096), FP16),
    matmul((4096, 4096, 4096), FP16, transpose_b=True),
    matmul((4096, 4096, 4096), BF16),
    matmul((512, 1280, 1280), FP16),
    matmul((2048, 2560, 640), FP16, kind=ModelMatMulCase),  # as ONNX stores a weight
    *(matmul(shape, dtype, True, ModelMatMulCase) for shape, dtype in _LINEAR_LAYERS),
]
