"""The encoder and the decoder of diffusers' VAEs, whose last GroupNorm takes the SiLU after it."""

from typing import Any

import torch
from diffusers.models.autoencoders.vae import Decoder, Encoder
from torch import Tensor, nn

from trt_fuse.torch.swaps.images import swap_convolutions
from trt_fuse.torch.swaps.layers import group_norm, is_eligible, is_group_norm
from trt_fuse.torch.swaps.swap import Fusions, Rule, Swapper, is_plain


def _ends_in_norm_and_silu(coder: Any) -> bool:
    return is_group_norm(coder.conv_norm_out) and is_plain(coder.conv_act, nn.SiLU)


def _forward(coder: Any, _: Fusions, sample: Tensor, *args: Any, **options: Any) -> Tensor:
    has_extras = any(given is not None for given in (*args, *options.values()))
    is_checkpointed = coder.gradient_checkpointing and torch.is_grad_enabled()
    if (
        has_extras
        or is_checkpointed
        or not (_ends_in_norm_and_silu(coder) and is_eligible(sample, 4))
    ):
        return type(coder).forward(coder, sample, *args, **options)
    x = coder.conv_in(sample)
    if isinstance(coder, Encoder):
        for block in (*coder.down_blocks, coder.mid_block):
            x = block(x)
    else:
        for block in (coder.mid_block, *coder.up_blocks):
            x = block(x, None)  # wrappers of these blocks expect the time embedding
    return coder.conv_out(group_norm(coder.conv_norm_out, x, None, "silu"))


def _swap_coder(coder: Any, swapper: Swapper) -> None:
    if is_plain(coder, Encoder) or is_plain(coder, Decoder):
        swap_convolutions(coder, swapper)
        if _ends_in_norm_and_silu(coder):
            swapper.swap(coder, _forward, ["groupnorm"], [coder.conv_norm_out])


RULES: tuple[Rule, ...] = (_swap_coder,)
