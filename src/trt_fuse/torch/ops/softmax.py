"""The operator `softmax`."""

from torch import Tensor

from trt_fuse.plugins.ops.softmax.spec import SPEC
from trt_fuse.torch.call import OpCall, TensorType
from trt_fuse.torch.registration import register


@register
class Softmax(OpCall):
    spec = SPEC

    x: Tensor
    axis: int = SPEC.defaults["axis"]
    log: bool = bool(SPEC.defaults["log"])
    scale: float = SPEC.defaults["scale"]

    def check_operands(self) -> None:
        self.require_axis(self.axis, self.x.ndim)

    def results(self) -> list[TensorType]:
        return [TensorType(self.x.shape, self.x.dtype)]
