"""What is timed."""

import enum
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike, NDArray

from trt_fuse.plugins.harness import accuracy
from trt_fuse.plugins.host import Attributes, Format, TensorSpec
from trt_fuse.plugins.ops import evaluate

Shape = tuple[int, ...]
Array = NDArray[Any]

FP32, FP16, BF16 = np.float32, np.float16, ml_dtypes.bfloat16

# A larger batch repeats its first items, so that float64 on the CPU can check it.
DISTINCT_ELEMENTS = 2**22


class Yardstick(enum.StrEnum):
    """What a case's speed is held to: the memory floor, or the peer of that name."""

    FLOOR = "floor"
    CUBLAS = "cuBLAS"
    COMPILE = "torch.compile"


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
    # From `shape`, or from that of its first items. The first `batched` inputs have its first axis.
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

    @property
    def held_to(self) -> Yardstick:
        return Yardstick.FLOOR

    @property
    def item_size(self) -> int:
        """How many elements a tensor has, at most, for each step along the first axis."""
        return math.prod(self.shape[1:])

    def whole(self, sample: Sequence[TensorSpec]) -> list[TensorSpec]:
        """The inputs that repeating those of `make_inputs` fills."""
        return [
            replace(spec, shape=(self.shape[0], *spec.shape[1:])) if index < self.batched else spec
            for index, spec in enumerate(sample)
        ]

    def plugin(self, inputs: Sequence[TensorSpec]) -> Plugin:
        return Plugin(self.attributes, range(len(inputs)))

    def expected(self, inputs: Sequence[Array]) -> list[Array]:
        """The last items of each output."""
        return evaluate(self.op, self.attributes, inputs)

    def disagreement(self, actual: Array, expected: Array) -> str | None:
        return accuracy.disagreement(actual, expected)


@dataclass(frozen=True)
class TransposeCase(Case):
    def expected(self, inputs: Sequence[Array]) -> list[Array]:
        (x,) = inputs
        axis = int(self.attributes["perm"].partition(",")[0])
        count = max(DISTINCT_ELEMENTS * x.shape[axis] // x.size, 1)
        return super().expected([x.take(range(x.shape[axis])[-count:], axis)])


def normal(random: np.random.Generator, shape: Shape, dtype: DTypeLike, scale: float = 1) -> Array:
    return (scale * random.standard_normal(shape, np.float32)).astype(dtype)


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


def softmax(
    shape: Shape, dtype: DTypeLike, axis: int = -1, log: bool = False, scale: float = 1.0
) -> Case:
    def make_inputs(shape: Shape, random: np.random.Generator) -> list[Array]:
        # Spread out, or every probability of a long row would be below the check's tolerance.
        return [normal(random, shape, dtype, 3 / scale)]

    attributes = {"axis": axis, "log": int(log), "scale": scale}
    words = {f"axis={axis}": axis != -1, "log": log, "scaled": scale != 1}
    mode = " ".join(word for word, applies in words.items() if applies)
    return Case("softmax", "AxisSoftmax", attributes, shape, dtype, make_inputs, mode=mode)


def transpose(shape: Shape, dtype: DTypeLike, perm: Shape = (1, 0)) -> Case:
    def make_inputs(shape: Shape, random: np.random.Generator) -> list[Array]:
        period = 2**19 - 1  # a prime, so that no two rows or columns are alike
        return [np.resize(normal(random, (period,), dtype), shape)]

    axes = list(map(str, perm))
    attributes, mode = {"perm": ",".join(axes)}, f"perm={''.join(axes)}"
    batched = int(perm[0] == 0)
    return TransposeCase(
        "transpose", "Permute", attributes, shape, dtype, make_inputs, batched, mode=mode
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
    softmax((32768, 1024), FP16),
    softmax((4096, 128256), FP16),
    softmax((8192, 50257), FP16),
    softmax((16, 4096, 77), FP16),
    softmax((2, 12, 1024, 1024), FP16, scale=0.125),
    softmax((8, 19, 512, 1024), FP16, axis=1),
    softmax((4096, 32000), FP32, log=True),
    softmax((1024, 1000), FP16),
    transpose((8192, 8192), FP16),
    transpose((16, 320, 128, 128), FP16, (0, 2, 3, 1)),
    transpose((8, 1024, 16, 64), FP16, (0, 2, 1, 3)),
    transpose((4097, 4099), FP16),
    transpose((4096, 4096), FP32),
    transpose((1024, 1024), FP16),
]
