"""The operator `linear_cross_entropy`."""

import torch
from torch import Tensor

from trt_fuse.plugins.ops.linear_cross_entropy.spec import SPEC
from trt_fuse.torch.call import INDICES, OpCall, TensorType
from trt_fuse.torch.ops.softmax_cross_entropy import TORCH_IGNORE_INDEX
from trt_fuse.torch.registration import register


@register
class LinearCrossEntropy(OpCall):
    spec = SPEC

    x: Tensor
    weight: Tensor
    labels: Tensor
    bias: Tensor | None = None
    reduction: str = SPEC.defaults["reduction"]
    ignore_index: int = TORCH_IGNORE_INDEX

    def check_operands(self) -> None:
        *rows, hidden = self.x.shape
        classes = self.weight.shape[:1]
        self.require_operand(
            "weight", [self.x.dtype], (*classes, hidden), "shape (classes, hidden)"
        )
        self.require_operand("labels", INDICES, rows, "x's shape less its last axis")
        self.require_operand("bias", [self.x.dtype], classes, "one value a class")
        self.require(classes[0] > 0, "at least one class")

    def results(self) -> list[TensorType]:
        return [TensorType(() if self.has_scalar_loss() else self.x.shape[:-1], torch.float32)]

    def has_scalar_loss(self) -> bool:
        return self.reduction != "none"
