"""The operators `adaln` and `adaln_with_sum`."""

import torch
from torch import Tensor

from trt_fuse.plugins.ops.adaln.spec import AFFINE, MODULATION, SPEC
from trt_fuse.torch.call import OpCall, TensorType
from trt_fuse.torch.registration import register
from trt_fuse.torch.rows import broadcast_type, check_broadcast


@register
class AdaLn(OpCall):
    spec = SPEC
    fp8_scale = 0.0  # only the fusion asks for an FP8 result

    x: Tensor
    branch: Tensor | None = None
    gate: Tensor | None = None
    gamma: Tensor | None = None
    beta: Tensor | None = None
    scale: Tensor | None = None
    shift: Tensor | None = None
    norm: str = SPEC.defaults["norm"]
    epsilon: float = SPEC.defaults["epsilon"]

    def check_operands(self) -> None:
        x, given = self.x, self.tensors()
        if self.branch is None:
            self.require(self.gate is None, "a branch for the gate to multiply")
            self.require(self.output_count == 1, "a branch to add to x")
        else:
            self.require_tensor("branch", [x.dtype], 1)
        for group in (AFFINE, MODULATION):
            dtypes = [x.dtype, torch.float32]
            for name in filter(given.__contains__, group):
                self.require_tensor(name, dtypes, 1)
                dtypes = [given[name].dtype]  # the first of a group sets the type of the rest
        for name in AFFINE:
            self.require_operand(name, self.dtypes, x.shape[-1:], "one value a channel")
        check_broadcast(self, "branch", *MODULATION)

    def results(self) -> list[TensorType]:
        modulated = broadcast_type(self, "branch", *MODULATION)
        return [modulated, broadcast_type(self, "branch", "gate")][: self.output_count]


@register
class AdaLnWithSum(AdaLn):
    name = "adaln_with_sum"
    output_count = 2
