"""The operator `groupnorm`."""

from torch import Tensor

from trt_fuse.plugins.ops.groupnorm.spec import MAX_HWC8_CHANNELS, SPEC
from trt_fuse.torch.call import OpCall, TensorType
from trt_fuse.torch.normalization import check_parameters, is_hwc8
from trt_fuse.torch.registration import register


@register
class GroupNorm(OpCall):
    spec = SPEC

    x: Tensor
    gamma: Tensor
    beta: Tensor
    addend: Tensor | None = None
    groups: int = SPEC.defaults["groups"]
    epsilon: float = SPEC.defaults["epsilon"]
    activation: str = SPEC.defaults["activation"]

    def check_operands(self) -> None:
        images, channels = self.x.shape[:2]
        check_parameters(self, channels)
        need = f"a number of groups that divides the channels, unlike {self.groups}"
        self.require(channels % self.groups == 0, need)
        if self.addend is not None:
            rows = 1 if self.addend.shape[:1] == (1,) else images
            self.require_operand("addend", [self.x.dtype], (rows, channels), "shape (N,C) or (1,C)")

    def results(self) -> list[TensorType]:
        return [TensorType(self.x.shape, self.x.dtype)]

    def reads_hwc8(self) -> bool:
        return is_hwc8(self.x) and bool(self.x.shape[1] <= MAX_HWC8_CHANNELS)

    def writes_hwc8(self) -> bool:
        return self.reads_hwc8()
