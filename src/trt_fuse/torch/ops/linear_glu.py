"""The operator `linear_glu`."""

from torch import Tensor

from trt_fuse.plugins.ops.linear_glu.spec import SPEC
from trt_fuse.torch.call import OpCall, TensorType
from trt_fuse.torch.registration import register


@register
class LinearGlu(OpCall):
    spec = SPEC

    x: Tensor
    weight: Tensor
    weight2: Tensor | None = None
    bias: Tensor | None = None
    bias2: Tensor | None = None
    activation: str = SPEC.defaults["activation"]
    gate_first: bool = bool(SPEC.defaults["gate_first"])
    transpose_weight: bool = bool(SPEC.defaults["transpose_weight"])

    @property
    def weights(self) -> int:
        return 1 if self.weight2 is None else 2

    def check_operands(self) -> None:
        dtypes, depth = [self.x.dtype], self.x.shape[-1]
        self.require_tensor("weight", dtypes, 2)
        columns = self._columns()
        shape, words = (
            ((columns, depth), "N,K") if self.transpose_weight else ((depth, columns), "K,N")
        )
        self.require_operand("weight", dtypes, shape, f"shape ({words}), for x of (...,K)")
        self.require_operand("weight2", dtypes, shape, "weight's shape")
        if self.weights == 1:
            self.require(columns % 2 == 0, "a second weight, or one with an even N")
        needs_bias2 = self.bias is not None and self.weights == 2
        self.require((self.bias2 is not None) == needs_bias2, "a bias for each weight, or none")
        for name in ("bias", "bias2"):
            self.require_operand(name, dtypes, [columns], "shape (N)")

    def results(self) -> list[TensorType]:
        return [TensorType((*self.x.shape[:-1], self._columns() * self.weights // 2), self.x.dtype)]

    def _columns(self) -> int:
        columns: int = self.weight.shape[0 if self.transpose_weight else 1]
        return columns
