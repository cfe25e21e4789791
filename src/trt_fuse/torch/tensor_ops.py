"""The operators `geglu`, `softmax`, `transpose`, `matmul` and `bmm`."""

import math
from dataclasses import dataclass

from torch import Tensor

from trt_fuse.plugins.host import Attributes
from trt_fuse.torch.call import FLOATS, INDICES, Call, Shape, TensorType
from trt_fuse.torch.registration import register


@register
@dataclass
class GeGlu(Call):
    name = "geglu"
    plugin = "GeGLU"

    x: Tensor
    approximate: str = "none"
    gate_first: bool = False

    def check(self) -> None:
        self.require_tensor("x", FLOATS, 1)
        self.require(self.x.shape[-1] % 2 == 0, "a last axis of even length")
        self.require_choice("approximate", "none", "tanh")

    def attributes(self) -> Attributes:
        return {"approximate": self.approximate, "gate_first": int(self.gate_first)}

    def results(self) -> list[TensorType]:
        *rows, width = self.x.shape
        return [TensorType((*rows, width // 2), self.x.dtype)]


@register
@dataclass
class Softmax(Call):
    name = "softmax"
    plugin = "AxisSoftmax"

    x: Tensor
    axis: int = -1
    log: bool = False
    scale: float = 1.0

    def check(self) -> None:
        self.require_tensor("x", FLOATS, 1)
        self.require_axis(self.axis, self.x.ndim)
        self.require(math.isfinite(self.scale), "a finite scale")

    def attributes(self) -> Attributes:
        return {"axis": self.axis, "log": int(self.log), "scale": self.scale}

    def results(self) -> list[TensorType]:
        return [TensorType(self.x.shape, self.x.dtype)]


@register
@dataclass
class Transpose(Call):
    name = "transpose"
    plugin = "Permute"

    x: Tensor
    perm: list[int]

    def check(self) -> None:
        self.require_tensor("x", (*FLOATS, *INDICES), 1)
        is_permutation = sorted(self._axes()) == list(range(self.x.ndim))
        self.require(is_permutation, f"a perm that has each axis once, unlike {self.perm}")

    def attributes(self) -> Attributes:
        return {"perm": ",".join(map(str, self._axes()))}

    def results(self) -> list[TensorType]:
        return [TensorType([self.x.shape[axis] for axis in self.perm], self.x.dtype)]

    def _axes(self) -> list[int]:
        return [axis + len(self.perm) if axis < 0 else axis for axis in self.perm]


@register
@dataclass
class MatMul(Call):
    name = "matmul"
    plugin = "DenseMatMul"

    a: Tensor
    b: Tensor
    transpose_b: bool = False

    def check(self) -> None:
        self.require_tensor("a", FLOATS, 2)
        self._check_b((), "")

    def attributes(self) -> Attributes:
        return {"transpose_b": int(self.transpose_b)}

    def results(self) -> list[TensorType]:
        return [TensorType((*self.a.shape[:-1], self._columns()), self.a.dtype)]

    def _columns(self) -> int:
        columns: int = self.b.shape[-2 if self.transpose_b else -1]
        return columns

    def _check_b(self, batch: Shape, batch_in_words: str) -> None:
        self.require_tensor("b", [self.a.dtype], 2)
        depth, columns = self.a.shape[-1], self._columns()
        matrix, words = ((columns, depth), "N,K") if self.transpose_b else ((depth, columns), "K,N")
        shape = f"shape ({batch_in_words}{words}), for a of ({batch_in_words or '...,'}M,K)"
        self.require_operand("b", [self.a.dtype], (*batch, *matrix), shape)


@register
class BatchedMatMul(MatMul):
    name = "bmm"
    plugin = "BatchedMatMul"

    def check(self) -> None:
        self.require_tensor("a", FLOATS, 3)
        self._check_b(self.a.shape[:-2], "B...,")
