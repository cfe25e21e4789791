"""The cases that arithmetic limits, not memory. A shape is (batches..., rows, depth, columns)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import DTypeLike

from trt_fuse.bench.cases import BF16, FP16, Array, Case, Shape, Yardstick, normal
from trt_fuse.plugins.host import TensorSpec
from trt_fuse.plugins.ops import evaluate

# A tensor core's sum of 4096 terms is off by about 2e-5 of the outputs' scale. At these scales
# that is well within what the check allows, which is 1e-5 beside the result's own rounding.
_PRODUCT_SCALE = 1 / 32
_LOGIT_SCALE = 1 / 2
_DISTINCT_CLASSES = 1021  # a prime, so that no two tiles of the weight are alike


@dataclass(frozen=True)
class ProductCase(Case):
    @property
    def held_to(self) -> Yardstick:
        return Yardstick.CUBLAS

    @property
    def item_size(self) -> int:
        *_, depth, columns = self.shape
        return math.prod(self.shape[1:-2]) * max(depth, columns)


@dataclass(frozen=True)
class HeadCase(Case):
    """Its inputs are x, the weight's first rows, which the rest repeat, and the labels."""

    @property
    def held_to(self) -> Yardstick:
        return Yardstick.COMPILE

    @property
    def item_size(self) -> int:
        return max(self.shape[1], _DISTINCT_CLASSES)

    def whole(self, sample: Sequence[TensorSpec]) -> list[TensorSpec]:
        tokens, hidden, classes = self.shape
        shapes = [(tokens, hidden), (classes, hidden), (tokens,)]
        return [replace(spec, shape=shape) for spec, shape in zip(sample, shapes, strict=True)]

    def expected(self, inputs: Sequence[Array]) -> list[Array]:
        x, weight, labels = inputs
        # In a softmax's sum, a class that occurs n times is one class with a bias of log(n).
        bias = np.log(np.bincount(np.arange(self.shape[-1]) % len(weight)))
        labels = labels % len(weight)
        attributes = {**self.attributes, "with_bias": 1}
        (loss,) = evaluate(self.op, attributes, [x, weight, labels, bias])
        return [loss + bias[labels]]


def product(shape: Shape, dtype: DTypeLike, transpose_b: bool = False) -> Case:
    def make_inputs(shape: Shape, random: np.random.Generator) -> list[Array]:
        *batches, rows, depth, columns = shape
        b = (columns, depth) if transpose_b else (depth, columns)
        scale = _operand_scale(_PRODUCT_SCALE, depth)
        return [normal(random, (*batches, *matrix), dtype, scale) for matrix in [(rows, depth), b]]

    is_batched = len(shape) > 3
    fusion, op = ("bmm", "BatchedMatMul") if is_batched else ("matmul", "DenseMatMul")
    attributes = {"transpose_b": int(transpose_b)}
    mode = "transpose_b" if transpose_b else ""
    return ProductCase(fusion, op, attributes, shape, dtype, make_inputs, 1 + is_batched, mode=mode)


def head(shape: Shape, dtype: DTypeLike) -> Case:
    def make_inputs(shape: Shape, random: np.random.Generator) -> list[Array]:
        tokens, hidden, classes = shape
        scale = _operand_scale(_LOGIT_SCALE, hidden)
        x = normal(random, (tokens, hidden), dtype, scale)
        weight = normal(random, (min(classes, _DISTINCT_CLASSES), hidden), dtype, scale)
        return [x, weight, random.integers(0, classes, tokens)]

    op = "LinearCrossEntropy"
    return HeadCase("linear_cross_entropy", op, {"reduction": "none"}, shape, dtype, make_inputs)


def _operand_scale(output_scale: float, depth: int) -> float:
    return math.sqrt(output_scale / math.sqrt(depth))


PRODUCT_CASES = [
    product((4096, 4096, 4096), FP16),
    product((4096, 4096, 4096), FP16, transpose_b=True),
    product((4096, 4096, 4096), BF16),
    product((512, 1280, 1280), FP16),
    product((64, 512, 64, 512), FP16),
    head((8192, 768, 50257), FP16),  # GPT-2
    head((4096, 4096, 128256), FP16),  # Llama 3 8B
]
