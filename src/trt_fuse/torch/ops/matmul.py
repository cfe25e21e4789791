"""The operator `matmul`."""

from torch import Tensor

from trt_fuse.plugins.ops.matmul.spec import SPEC
from trt_fuse.torch.call import OpCall, Shape, TensorType
from trt_fuse.torch.registration import register


@register
class MatMul(OpCall):
    spec = SPEC

    a: Tensor
    b: Tensor
    transpose_b: bool = bool(SPEC.defaults["transpose_b"])

    def check_operands(self) -> None:
        self._check_b((), "")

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
