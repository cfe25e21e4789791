"""The residual block of diffusers' UNets and VAEs."""

from typing import Any

from diffusers.models.resnet import ResnetBlock2D
from torch import Tensor, nn
from torch.nn import functional

from trt_fuse.torch.swaps.images import add_with_bias, is_convolution, project, without_bias
from trt_fuse.torch.swaps.layers import group_norm, is_eligible, is_group_norm
from trt_fuse.torch.swaps.swap import Fusions, Rule, Swapper, is_plain


def _is_supported_resnet(block: Any) -> bool:
    return (
        is_group_norm(block.norm1)
        and is_group_norm(block.norm2)
        and is_plain(block.nonlinearity, nn.SiLU)
        and block.upsample is None
        and block.downsample is None
        and block.time_embedding_norm in ("default", "group")
    )


def _ends_in_a_sum(block: Any) -> bool:
    return is_convolution(block.conv2) and block.output_scale_factor == 1


def _resnet_forward(
    block: Any,
    fusions: Fusions,
    input_tensor: Tensor,
    temb: Any,  # a tensor or None
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    x = input_tensor
    if args or kwargs or not (_is_supported_resnet(block) and is_eligible(x, 4)):
        return ResnetBlock2D.forward(block, x, temb, *args, **kwargs)

    if block.time_emb_proj is not None:
        temb = block.time_emb_proj(temb if block.skip_time_act else functional.silu(temb))
    elif temb is not None and block.time_embedding_norm == "default":  # of any shape
        return ResnetBlock2D.forward(block, x, temb)
    addend = temb if block.time_embedding_norm == "default" else None

    if "groupnorm" in fusions:
        y = group_norm(block.norm1, x, None, "silu")
        if is_convolution(block.conv1):
            y, bias = without_bias(block.conv1, y), block.conv1.bias[None]
            addend = bias if addend is None else addend + bias
        else:
            y = block.conv1(y)
        y = group_norm(block.norm2, y, addend, "silu")
    else:
        y = block.conv1(functional.silu(block.norm1(x)))
        y = functional.silu(block.norm2(y if addend is None else y + addend[:, :, None, None]))

    y, shortcut = block.dropout(y), block.conv_shortcut
    if "pointwise" in fusions and _ends_in_a_sum(block):
        x = x if shortcut is None else project(shortcut, x)
        return add_with_bias(without_bias(block.conv2, y), x, block.conv2.bias)
    return ((x if shortcut is None else shortcut(x)) + block.conv2(y)) / block.output_scale_factor


def _swap_resnet(block: Any, swapper: Swapper) -> None:
    if is_plain(block, ResnetBlock2D) and _is_supported_resnet(block):
        sites = ["groupnorm"] * 2 + ["pointwise"] * _ends_in_a_sum(block)
        swapper.swap(block, _resnet_forward, sites, [block.norm1, block.norm2])


RULES: tuple[Rule, ...] = (_swap_resnet,)
