"""The base class of the kernel benchmark's cases."""

import enum
import importlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from trt_fuse.plugins.harness import accuracy
from trt_fuse.plugins.host import Attributes, Format, TensorSpec
from trt_fuse.plugins.ops import evaluate
from trt_fuse.plugins.spec import Array

Shape = tuple[int, ...]
Function = Callable[..., list[Any]]  # from PyTorch tensors to the same outputs as the plugin's

FP32, FP16, BF16 = np.float32, np.float16, ml_dtypes.bfloat16

# A larger batch repeats its first items, so that float64 on the CPU can check it.
DISTINCT_ELEMENTS = 2**22


class Baseline(enum.StrEnum):
    """What a case's speed is compared with: the memory floor, or the peer of that name."""

    FLOOR = "floor"
    CUBLAS = "cuBLAS"
    COMPILE = "torch.compile"
    CUDNN = "cuDNN"
    FLASH = "FlashAttention"

    @property
    def is_library(self) -> bool:
        """Whether it is a library's kernel, which is then the only peer."""
        return self not in (Baseline.FLOOR, Baseline.COMPILE)


@dataclass(frozen=True)
class Plugin:
    fields: Attributes
    order: Sequence[int]  # for each of the plugin's inputs, the index of the case's input


@dataclass(frozen=True)
class Peer:
    function: Function
    capturable: bool = True  # False if it waits for the GPU, which a CUDA graph can't hold


@dataclass(frozen=True)
class Case:
    """One op at one shape. Each op's subclass adds its peers, and sets its targets."""

    baseline: ClassVar[Baseline] = Baseline.FLOOR
    # Against the floor: the share of its speed to reach below 100 MB, and from there on.
    small_target: ClassVar[float] = 0.75
    large_target: ClassVar[float] = 0.90
    # Relative speed: against a library for each case, against torch.compile as a geometric mean.
    baseline_target: ClassVar[float] = 1.0
    mean_target: ClassVar[float | None] = None  # against a library, as a geometric mean
    max_workspace_share: ClassVar[float] = math.inf

    fusion: str
    op: str
    attributes: Attributes
    shape: Shape
    dtype: DTypeLike
    # Makes the inputs for `shape`, or for `shape` with a shorter first axis.
    make_inputs: Callable[[Shape, np.random.Generator], list[Array]] = field(repr=False)
    batched: int = 1  # how many inputs, from the first, have that axis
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
        """False for a user's kernel, which has neither peers nor a target."""
        return True

    @property
    def item_size(self) -> int:
        """How many elements a tensor has, at most, for each step along the first axis."""
        return math.prod(self.shape[1:])

    @property
    def flops(self) -> int:
        """Reported for the cases that arithmetic limits, whose shape is a matmul's extents."""
        return 2 * math.prod(self.shape)

    def full_inputs(self, sample: Sequence[TensorSpec]) -> list[TensorSpec]:
        """Describes the full-size inputs, which are filled by repeating the sample."""
        return [
            replace(spec, shape=(self.shape[0], *spec.shape[1:])) if index < self.batched else spec
            for index, spec in enumerate(sample)
        ]

    def plugin(self, inputs: Sequence[TensorSpec]) -> Plugin:
        return Plugin(self.attributes, range(len(inputs)))

    def expected(self, inputs: Sequence[Array]) -> list[Array]:
        """Computes the last items of each output, from the sample."""
        return evaluate(self.op, self.attributes, inputs)

    def disagreement(self, actual: Array, expected: Array) -> str | None:
        return accuracy.disagreement(actual, expected)

    def workspace_share(self, workspace_bytes: int) -> float | None:
        """The workspace as a share of the logits that the op avoids writing, if it does."""
        return None

    def eager(self) -> Function:
        """The op as a PyTorch user would write it. Import PyTorch here: it is optional."""
        raise NotImplementedError

    def liger(self) -> Peer | None:
        """Liger's kernel for this case, if it has one. Only called if Liger is installed."""
        return None


def liger_functions() -> Any:
    return importlib.import_module("liger_kernel.transformers.functional")


def normal(random: np.random.Generator, shape: Shape, dtype: DTypeLike, scale: float = 1) -> Array:
    return (scale * random.standard_normal(shape, np.float32)).astype(dtype)
