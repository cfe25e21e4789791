"""The operators `add_layernorm` and `add_layernorm_with_sum`."""

from torch import Tensor

from trt_fuse.plugins.ops.add_layernorm.spec import SPEC
from trt_fuse.torch.call import OpCall, TensorType
from trt_fuse.torch.normalization import check_parameters
from trt_fuse.torch.registration import register
from trt_fuse.torch.rows import broadcast_type, check_broadcast


@register
class AddLayerNorm(OpCall):
    spec = SPEC

    x: Tensor
    residual: Tensor
    gamma: Tensor
    beta: Tensor
    bias: Tensor | None = None
    epsilon: float = SPEC.defaults["epsilon"]

    def check_operands(self) -> None:
        self.require_tensor("residual", [self.x.dtype], 1)
        check_broadcast(self, "residual")
        self.require_operand("bias", [self.x.dtype], self.x.shape[-1:], "one value a channel")
        check_parameters(self, self.x.shape[-1])

    def results(self) -> list[TensorType]:
        return [broadcast_type(self, "residual")] * self.output_count


@register
class AddLayerNormWithSum(AddLayerNorm):
    name = "add_layernorm_with_sum"
    output_count = 2
