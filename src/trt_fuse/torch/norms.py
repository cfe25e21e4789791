"""The operators `transpose_layernorm`, `groupnorm` and `add_layernorm`."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from trt_fuse.plugins.host import Attributes
from trt_fuse.torch.call import FLOATS, Call, TensorType
from trt_fuse.torch.registration import register

_MOST_HWC8_GROUPNORM_CHANNELS = 4096  # kMaxChannelsLastGroupNorm, in plugins/groupnorm/kernel.h


def is_hwc8(x: Tensor) -> bool:
    """Whether its memory is in TensorRT's kHWC8 format, and not in kLINEAR as well."""
    return bool(
        x.dtype == torch.float16
        and x.ndim == 4
        and x.is_contiguous(memory_format=torch.channels_last)
        and not x.is_contiguous()
        and x.shape[1] % 8 == 0
    )


@register
@dataclass
class TransposeLayerNorm(Call):
    name = "transpose_layernorm"
    plugin = "TransposeLayerNorm"

    x: Tensor
    gamma: Tensor
    beta: Tensor
    epsilon: float = 1e-5

    def check(self) -> None:
        self.require_tensor("x", FLOATS, 3)
        _check_parameters(self, self.x.shape[1])

    def attributes(self) -> Attributes:
        return {"epsilon": self.epsilon, "output_transposed": self.output_count - 1}

    def results(self) -> list[TensorType]:
        images, channels, *pixels = self.x.shape
        return [TensorType((images, *pixels, channels), self.x.dtype)] * self.output_count

    def reads_hwc8(self) -> bool:
        return is_hwc8(self.x)


@register
class TransposeLayerNormWithTransposed(TransposeLayerNorm):
    name = "transpose_layernorm_with_transposed"
    output_count = 2


@register
@dataclass
class GroupNorm(Call):
    name = "groupnorm"
    plugin = "GroupNorm"

    x: Tensor
    gamma: Tensor
    beta: Tensor
    addend: Tensor | None = None
    groups: int = 32
    epsilon: float = 1e-5
    activation: str = "none"

    def check(self) -> None:
        self.require_tensor("x", FLOATS, 3)
        images, channels = self.x.shape[:2]
        _check_parameters(self, channels)
        need = f"a number of groups that divides the channels, unlike {self.groups}"
        self.require(self.groups > 0 and channels % self.groups == 0, need)
        self.require_choice("activation", "none", "silu")
        if self.addend is not None:
            rows = 1 if self.addend.shape[:1] == (1,) else images
            self.require_operand("addend", [self.x.dtype], (rows, channels), "shape (N,C) or (1,C)")

    def attributes(self) -> Attributes:
        return {
            "groups": self.groups,
            "epsilon": self.epsilon,
            "activation": self.activation,
            "with_addend": int(self.addend is not None),
        }

    def results(self) -> list[TensorType]:
        return [TensorType(self.x.shape, self.x.dtype)]

    def reads_hwc8(self) -> bool:
        return is_hwc8(self.x) and bool(self.x.shape[1] <= _MOST_HWC8_GROUPNORM_CHANNELS)

    def writes_hwc8(self) -> bool:
        return self.reads_hwc8()


@register
@dataclass
class AddLayerNorm(Call):
    name = "add_layernorm"
    plugin = "AddLayerNorm"

    x: Tensor
    residual: Tensor
    gamma: Tensor
    beta: Tensor
    bias: Tensor | None = None
    epsilon: float = 1e-5

    def check(self) -> None:
        self.require_tensor("x", FLOATS, 2)
        self.require_operand("residual", [self.x.dtype], self.x.shape, "x's shape")
        self.require_operand("bias", [self.x.dtype], self.x.shape[-1:], "one value a channel")
        _check_parameters(self, self.x.shape[-1])

    def attributes(self) -> Attributes:
        return {
            "epsilon": self.epsilon,
            "with_bias": int(self.bias is not None),
            "output_sum": self.output_count - 1,
        }

    def results(self) -> list[TensorType]:
        return [TensorType(self.x.shape, self.x.dtype)] * self.output_count


@register
class AddLayerNormWithSum(AddLayerNorm):
    name = "add_layernorm_with_sum"
    output_count = 2


def _check_parameters(call: TransposeLayerNorm | GroupNorm | AddLayerNorm, channels: int) -> None:
    call.require_operand("gamma", [call.x.dtype, torch.float32], [channels], "one value a channel")
    call.require_operand("beta", [call.gamma.dtype], [channels], "one value a channel")
    call.require(0 <= call.epsilon < math.inf, "an epsilon that is finite and not negative")
