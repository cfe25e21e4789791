"""What the normalization operators share."""

import torch
from torch import Tensor

from trt_fuse.torch.call import Call


def is_hwc8(x: Tensor) -> bool:
    """Whether the tensor's memory is in TensorRT's kHWC8 format, and not in kLINEAR as well."""
    return bool(
        x.dtype in (torch.float16, torch.bfloat16)
        and x.ndim == 4
        and x.is_contiguous(memory_format=torch.channels_last)
        and not x.is_contiguous()
        and x.shape[1] % 8 == 0
    )


def check_parameters(call: Call, channels: int) -> None:
    """Requires the call's `gamma` and `beta` to be vectors, both in FP32 or in the type of `x`."""
    x, gamma = call.tensors()["x"], call.tensors()["gamma"]
    call.require_operand("gamma", [x.dtype, torch.float32], [channels], "one value a channel")
    call.require_operand("beta", [gamma.dtype], [channels], "one value a channel")
