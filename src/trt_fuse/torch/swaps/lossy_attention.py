"""Decides which attention layers, and which of their calls, run in 8 bits."""

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from trt_fuse.plugins.ops.attention_8bit.spec import FEWEST_KEYS, HEAD_SIZES, OLDEST_ARCH
from trt_fuse.torch.swaps.swap import Fusions


def is_8bit_layer(fusions: Fusions, head_size: int) -> bool:
    return "attention_8bit" in fusions and head_size in HEAD_SIZES


def is_8bit_call(x: Tensor, keys: int, mask: Tensor | None = None) -> bool:
    """Whether the GPU has the kernel, the keys are enough to gain, and any mask only drops keys."""
    if x.is_cuda and 10 * torch.cuda.get_device_properties(x.device).major < OLDEST_ARCH:
        return False
    if mask is not None and (mask.dtype != torch.bool or mask.shape[1:] != (1, 1, keys)):
        return False
    are_few: bool | torch.SymBool = keys < FEWEST_KEYS
    # Deciding on a dynamic length would bound it in an export.
    return not (statically_known_true(are_few) if isinstance(are_few, torch.SymBool) else are_few)
