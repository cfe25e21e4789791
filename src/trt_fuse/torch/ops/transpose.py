"""The operator `transpose`."""

from torch import Tensor

from trt_fuse.plugins.host import Attributes
from trt_fuse.plugins.ops.transpose.spec import SPEC
from trt_fuse.torch.call import FLOATS, INDICES, OpCall, TensorType
from trt_fuse.torch.registration import register


@register
class Transpose(OpCall):
    spec = SPEC
    dtypes = (*FLOATS, *INDICES)

    x: Tensor
    perm: list[int]

    def check_operands(self) -> None:
        is_permutation = sorted(self._axes()) == list(range(self.x.ndim))
        self.require(is_permutation, f"a perm that has each axis once, unlike {self.perm}")

    def attributes(self) -> Attributes:
        return {"perm": ",".join(map(str, self._axes()))}

    def results(self) -> list[TensorType]:
        return [TensorType([self.x.shape[axis] for axis in self.perm], self.x.dtype)]

    def _axes(self) -> list[int]:
        return [axis + len(self.perm) if axis < 0 else axis for axis in self.perm]
