"""The operators `add_rmsnorm` and `add_rmsnorm_with_sum`."""

import torch
from torch import Tensor

from trt_fuse.plugins.ops.add_rmsnorm.spec import SPEC
from trt_fuse.torch.call import OpCall, TensorType
from trt_fuse.torch.registration import register
from trt_fuse.torch.rows import broadcast_type, check_broadcast


@register
class AddRmsNorm(OpCall):
    spec = SPEC

    x: Tensor
    residual: Tensor
    gamma: Tensor
    epsilon: float = SPEC.defaults["epsilon"]

    def check_operands(self) -> None:
        self.require_tensor("residual", [self.x.dtype], 1)
        check_broadcast(self, "residual")
        dtypes = [self.x.dtype, torch.float32]
        self.require_operand("gamma", dtypes, self.x.shape[-1:], "one value a channel")

    def results(self) -> list[TensorType]:
        return [broadcast_type(self, "residual")] * self.output_count


@register
class AddRmsNormWithSum(AddRmsNorm):
    name = "add_rmsnorm_with_sum"
    output_count = 2
