"""The residual block of diffusers' UNets and VAEs."""

from typing import Any

from diffusers.models.resnet import ResnetBlock2D
from torch import Tensor, nn
from torch.nn import functional

from trt_fuse.torch.swaps.branch import fork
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


def _time_addend(block: Any, temb: Tensor, bias: Tensor | None) -> Tensor:
    addend = block.time_emb_proj(temb if block.skip_time_act else functional.silu(temb))
    return addend if bias is None else addend + bias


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

    if block.time_embedding_norm != "default":
        temb = None
    elif (temb is None) != (block.time_emb_proj is None):  # of any shape, or missing
        return ResnetBlock2D.forward(block, x, temb)

    bias = block.conv1.bias if "groupnorm" in fusions and is_convolution(block.conv1) else None
    join = None if temb is None else fork(lambda t: _time_addend(block, t, bias), temb)
    if "groupnorm" in fusions:
        y = group_norm(block.norm1, x, None, "silu")
        y = block.conv1(y) if bias is None else without_bias(block.conv1, y)
        addend = join() if join else None if bias is None else bias[None]
        y = group_norm(block.norm2, y, addend, "silu")
    else:
        y = block.conv1(functional.silu(block.norm1(x)))
        addend = join() if join else None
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
