"""The operators `add_rmsnorm` and `add_rmsnorm_with_sum`."""

from dataclasses import dataclass

import torch
from torch import Tensor

from trt_fuse.plugins.ops.add_rmsnorm.spec import SPEC
from trt_fuse.torch.call import OpCall, TensorType
from trt_fuse.torch.registration import register
from trt_fuse.torch.rows import broadcast_type, check_broadcast


@register
@dataclass
class AddRmsNorm(OpCall):
    spec = SPEC

    x: Tensor
    residual: Tensor
    gamma: Tensor
    epsilon: float = SPEC.defaults["epsilon"]

    @property
    def output_sum(self) -> bool:
        return self.output_count == 2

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
