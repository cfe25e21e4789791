"""What is timed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike, NDArray

from trt_fuse.plugins import reference
from trt_fuse.plugins.host import Attributes, Format, TensorSpec

Shape = tuple[int, ...]
Array = NDArray[Any]

FP32, FP16, BF16 = np.float32, np.float16, ml_dtypes.bfloat16


@dataclass(frozen=True)
class Plugin:
    fields: Attributes
    order: Sequence[int]  # which of the case's inputs each of its own is


@dataclass(frozen=True)
class Case:
    fusion: str
    op: str
    attributes: Attributes
    shape: Shape
    dtype: DTypeLike
    # From the shape of the first input. The first `batched` inputs share its first axis.
    make_inputs: Callable[[Shape, np.random.Generator], list[Array]] = field(repr=False)
    batched: int = 1
    format: Format = Format.LINEAR
    mode: str = ""

    @property
    def label(self) -> str:
        layout = self.format.name if self.format != Format.LINEAR else ""
        shape = "x".join(map(str, self.shape))
        words = [self.fusion, shape, np.dtype(self.dtype).name, layout, self.mode]
        return " ".join(filter(None, words))

    @property
    def is_ours(self) -> bool:
        """A user's kernel has neither peers nor a target."""
        return True

    def plugin(self, inputs: Sequence[TensorSpec]) -> Plugin:
        return Plugin(self.attributes, range(len(inputs)))

    def expected(self, inputs: Sequence[Array]) -> list[Array]:
        return reference.evaluate(self.op, self.attributes, inputs)

    def disagreement(self, actual: Array, expected: Array) -> str | None:
        return reference.disagreement(actual, expected)


def normal(random: np.random.Generator, shape: Shape, dtype: DTypeLike) -> Array:
    return random.standard_normal(shape, np.float32).astype(dtype)


def transpose_layernorm(shape: Shape, dtype: DTypeLike, layout: Format = Format.LINEAR) -> Case:
    def make_inputs(shape: Shape, random: np.random.Generator) -> list[Array]:
        return [normal(random, shape, dtype), *normal(random, (2, shape[1]), dtype)]

    attributes = {"epsilon": 1e-5, "output_transposed": 1}
    op = "TransposeLayerNorm"
    return Case("transpose_layernorm", op, attributes, shape, dtype, make_inputs, format=layout)


def cross_entropy(
    shape: Shape, dtype: DTypeLike, soft: bool = False, reduction: str = "none", extra: str = "none"
) -> Case:
    def make_inputs(shape: Shape, random: np.random.Generator) -> list[Array]:
        if soft:
            labels = (random.random(shape, np.float32) * (2 / shape[1])).astype(dtype)
        else:
            labels = random.integers(0, shape[1], (shape[0], *shape[2:]))
        return [normal(random, shape, dtype), labels]

    attributes = {"axis": 1, "reduction": reduction, "extra_output": extra}
    words = ["soft" if soft else "hard", reduction, extra]
    mode = " ".join(word for word in words if word != "none")
    op = "SoftmaxCrossEntropy"
    return Case("softmax_cross_entropy", op, attributes, shape, dtype, make_inputs, 2, mode=mode)


def groupnorm(shape: Shape, layout: Format, mode: str = "silu") -> Case:
    with_addend = "add" in mode

    def make_inputs(shape: Shape, random: np.random.Generator) -> list[Array]:
        gamma, beta, addend = normal(random, (3, shape[1]), FP16)
        return [normal(random, shape, FP16), gamma, beta, addend[None]][: 3 + with_addend]

    activation = "silu" if "silu" in mode else "none"
    attributes = {
        "groups": 32,
        "epsilon": 1e-5,
        "activation": activation,
        "with_addend": int(with_addend),
    }
    return Case("groupnorm", "GroupNorm", attributes, shape, FP16, make_inputs, 1, layout, mode)


def add_layernorm(shape: Shape, with_bias: bool = False) -> Case:
    def make_inputs(shape: Shape, random: np.random.Generator) -> list[Array]:
        vectors = normal(random, (2 + with_bias, shape[-1]), FP16)
        return [*normal(random, (2, *shape), FP16), *vectors]

    attributes = {"epsilon": 1e-5, "with_bias": int(with_bias), "output_sum": 1}
    mode = "bias" if with_bias else ""
    return Case("add_layernorm", "AddLayerNorm", attributes, shape, FP16, make_inputs, 2, mode=mode)


def geglu(shape: Shape) -> Case:
    return Case(
        "geglu", "GeGLU", {}, shape, FP16, lambda shape, random: [normal(random, shape, FP16)]
    )


# Stable Diffusion 1.5's three sites, a large batch of the first, and ConvNeXt's first stage.
_FEATURE_MAPS = [
    (2, 320, 64, 64),
    (2, 640, 32, 32),
    (2, 1280, 16, 16),
    (16, 320, 128, 128),
    (64, 96, 56, 56),
]

# From the UNets of Stable Diffusion 1.5 and XL, and the VAE.
_GROUP_NORMS = [
    ((2, 320, 64, 64), "silu"),
    ((2, 640, 32, 32), "add silu"),
    ((2, 1280, 16, 16), "silu"),
    ((2, 2560, 8, 8), "silu"),
    ((2, 960, 64, 64), "silu"),
    ((2, 960, 128, 128), "silu"),
    ((1, 128, 512, 512), "silu"),
]

CASES = [
    *(transpose_layernorm(shape, FP16, layout) for layout in Format for shape in _FEATURE_MAPS),
    transpose_layernorm((2, 1280, 8, 8), FP16),
    transpose_layernorm((2, 320, 64, 64), BF16),
    transpose_layernorm((64, 96, 56, 56), FP32),
    *(transpose_layernorm((8, channels, 128, 128), FP16) for channels in (10, 21, 100)),
    transpose_layernorm((16, 96, 57, 57), FP16),
    cross_entropy((8192, 50257), FP16),
    cross_entropy((4096, 128256), FP16),
    cross_entropy((256, 1000), FP32),
    cross_entropy((8, 19, 512, 1024), FP16),
    cross_entropy((65536, 1000), FP32, soft=True),
    cross_entropy((4096, 32000), FP16, soft=True),
    cross_entropy((4096, 32000), BF16),
    cross_entropy((1, 128256), FP16),
    cross_entropy((1048576, 2), FP32),
    cross_entropy((1048576, 19), FP16),
    cross_entropy((8192, 50257), FP16, reduction="mean"),
    cross_entropy((4096, 32000), FP16, extra="softmax"),
    *(groupnorm(shape, layout, mode) for layout in Format for shape, mode in _GROUP_NORMS),
    add_layernorm((2, 4096, 320)),
    add_layernorm((2, 256, 1280)),
    add_layernorm((2, 4096, 640), with_bias=True),
    add_layernorm((2, 1024, 1280)),
    add_layernorm((16, 1024, 1280)),
    geglu((2, 4096, 2560)),
    geglu((2, 256, 10240)),
    geglu((2, 1024, 10240)),
    geglu((4, 4096, 5120)),
]
