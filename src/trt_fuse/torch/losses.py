"""The operators `softmax_cross_entropy` and `linear_cross_entropy`."""

from dataclasses import dataclass

import torch
from torch import Tensor

from trt_fuse.plugins.host import Attributes
from trt_fuse.torch.call import FLOATS, INDICES, Call, Shape, TensorType
from trt_fuse.torch.registration import register


@register
@dataclass
class SoftmaxCrossEntropy(Call):
    name = "softmax_cross_entropy"
    plugin = "SoftmaxCrossEntropy"

    logits: Tensor
    labels: Tensor
    weights: Tensor | None = None
    axis: int = 1
    reduction: str = "mean"
    ignore_index: int = -100
    label_smoothing: float = 0.0
    from_probabilities: bool = False

    def check(self) -> None:
        self.require_tensor("logits", FLOATS, 2)
        self.require_axis(self.axis, self.logits.ndim)
        classes, floats = self.logits.shape[self.axis], [self.logits.dtype, torch.float32]
        _check_loss(self, classes)
        if self.labels.is_floating_point():
            self.require_operand("labels", floats, self.logits.shape, "the logits' shape, if soft")
        else:
            self.require_operand("labels", INDICES, self._rows(), "the logits' shape less `axis`")
        self.require_operand("weights", floats, [classes], "one value a class")
        self.require(0 <= self.label_smoothing <= 1, "label_smoothing from 0 to 1")

    def attributes(self) -> Attributes:
        return {
            "axis": self.axis,
            "weighted": int(self.weights is not None),
            "reduction": self.reduction,
            "ignore_index": self.ignore_index,
            "label_smoothing": self.label_smoothing,
            "from_probabilities": int(self.from_probabilities),
            "extra_output": "none",
        }

    def results(self) -> list[TensorType]:
        return [TensorType(() if self.has_scalar_loss() else self._rows(), torch.float32)]

    def has_scalar_loss(self) -> bool:
        return self.reduction != "none"

    def _rows(self) -> Shape:
        rows = list(self.logits.shape)
        del rows[self.axis]
        return rows


@register
@dataclass
class SoftmaxCrossEntropyWithSoftmax(SoftmaxCrossEntropy):
    name = "softmax_cross_entropy_with_softmax"
    output_count = 2

    log: bool = False

    def check(self) -> None:
        super().check()
        self.require(not self.from_probabilities, "logits, not probabilities")

    def attributes(self) -> Attributes:
        return {**super().attributes(), "extra_output": "log_softmax" if self.log else "softmax"}

    def results(self) -> list[TensorType]:
        return [*super().results(), TensorType(self.logits.shape, self.logits.dtype)]


@register
@dataclass
class LinearCrossEntropy(Call):
    name = "linear_cross_entropy"
    plugin = "LinearCrossEntropy"

    x: Tensor
    weight: Tensor
    labels: Tensor
    bias: Tensor | None = None
    reduction: str = "mean"
    ignore_index: int = -100

    def check(self) -> None:
        self.require_tensor("x", FLOATS, 2)
        *rows, hidden = self.x.shape
        classes = self.weight.shape[:1]
        self.require_operand(
            "weight", [self.x.dtype], (*classes, hidden), "shape (classes, hidden)"
        )
        self.require_operand("labels", INDICES, rows, "x's shape less its last axis")
        self.require_operand("bias", [self.x.dtype], classes, "one value a class")
        _check_loss(self, classes[0])

    def attributes(self) -> Attributes:
        return {
            "with_bias": int(self.bias is not None),
            "reduction": self.reduction,
            "ignore_index": self.ignore_index,
        }

    def results(self) -> list[TensorType]:
        return [TensorType(() if self.has_scalar_loss() else self.x.shape[:-1], torch.float32)]

    def has_scalar_loss(self) -> bool:
        return self.reduction != "none"


def _check_loss(call: SoftmaxCrossEntropy | LinearCrossEntropy, classes: int) -> None:
    call.require(classes > 0, "at least one class")
    call.require_choice("reduction", "none", "sum", "mean")
    call.require(-(2**31) <= call.ignore_index < 2**31, "an ignore_index that fits 32 bits")
