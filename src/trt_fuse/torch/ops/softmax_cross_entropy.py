"""The operators `softmax_cross_entropy` and `softmax_cross_entropy_with_softmax`."""

import torch
from torch import Tensor

from trt_fuse.plugins.ops.softmax_cross_entropy.spec import SPEC
from trt_fuse.torch.call import INDICES, OpCall, Shape, TensorType
from trt_fuse.torch.registration import register

TORCH_IGNORE_INDEX = -100  # PyTorch's default; the plugin's is to ignore no label


@register
class SoftmaxCrossEntropy(OpCall):
    spec = SPEC

    logits: Tensor
    labels: Tensor
    weights: Tensor | None = None
    axis: int = SPEC.defaults["axis"]
    reduction: str = SPEC.defaults["reduction"]
    ignore_index: int = TORCH_IGNORE_INDEX
    label_smoothing: float = SPEC.defaults["label_smoothing"]
    from_probabilities: bool = bool(SPEC.defaults["from_probabilities"])

    @property
    def weighted(self) -> bool:
        return self.weights is not None

    @property
    def extra_output(self) -> str:
        return "none"

    def check_operands(self) -> None:
        self.require_axis(self.axis, self.logits.ndim)
        classes, floats = self.logits.shape[self.axis], [self.logits.dtype, torch.float32]
        self.require(classes > 0, "at least one class")
        if self.labels.is_floating_point():
            self.require_operand("labels", floats, self.logits.shape, "the logits' shape, if soft")
        else:
            self.require_operand("labels", INDICES, self._rows(), "the logits' shape less `axis`")
        self.require_operand("weights", floats, [classes], "one value a class")

    def results(self) -> list[TensorType]:
        return [TensorType(() if self.has_scalar_loss() else self._rows(), torch.float32)]

    def has_scalar_loss(self) -> bool:
        return self.reduction != "none"

    def _rows(self) -> Shape:
        rows = list(self.logits.shape)
        del rows[self.axis]
        return rows


@register
class SoftmaxCrossEntropyWithSoftmax(SoftmaxCrossEntropy):
    name = "softmax_cross_entropy_with_softmax"
    output_count = 2

    log: bool = False

    @property
    def extra_output(self) -> str:
        return "log_softmax" if self.log else "softmax"

    def check_operands(self) -> None:
        super().check_operands()
        self.require(not self.from_probabilities, "logits, not probabilities")

    def results(self) -> list[TensorType]:
        return [*super().results(), TensorType(self.logits.shape, self.logits.dtype)]
