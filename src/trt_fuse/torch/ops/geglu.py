"""The operator `geglu`."""

from torch import Tensor

from trt_fuse.plugins.ops.geglu.spec import SPEC
from trt_fuse.torch.call import OpCall, TensorType
from trt_fuse.torch.registration import register


@register
class GeGlu(OpCall):
    spec = SPEC

    x: Tensor
    approximate: str = SPEC.defaults["approximate"]
    gate_first: bool = bool(SPEC.defaults["gate_first"])

    def check_operands(self) -> None:
        self.require(self.x.shape[-1] % 2 == 0, "a last axis of even length")

    def results(self) -> list[TensorType]:
        *rows, width = self.x.shape
        return [TensorType((*rows, width // 2), self.x.dtype)]
