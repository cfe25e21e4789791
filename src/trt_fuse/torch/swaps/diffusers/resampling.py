"""The layers of diffusers' UNets and VAEs that double or halve an image."""

from typing import Any

from diffusers.models.downsampling import Downsample2D
from diffusers.models.upsampling import Upsample2D
from torch import Tensor
from torch.nn import functional

from trt_fuse.torch.swaps.images import (
    has_channels_last,
    is_convolution,
    swap_convolutions,
    upsample_twice,
)
from trt_fuse.torch.swaps.layers import is_eligible
from trt_fuse.torch.swaps.swap import Fusions, Rule, Swapper, is_plain


def _repeats_then_convolves(layer: Any) -> bool:
    return (
        layer.norm is None
        and layer.interpolate
        and layer.use_conv
        and not layer.use_conv_transpose
        and layer.name == "conv"
    )


def _upsample_forward(
    layer: Any,
    _: Fusions,
    hidden_states: Tensor,
    output_size: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    x = hidden_states
    is_doubled = output_size is None and not (args or kwargs) and _repeats_then_convolves(layer)
    if is_doubled and is_eligible(x, 4) and has_channels_last(x):
        return layer.conv(upsample_twice(x))
    return Upsample2D.forward(layer, x, output_size, *args, **kwargs)


def _swap_upsample(layer: Any, swapper: Swapper) -> None:
    if is_plain(layer, Upsample2D):
        swap_convolutions(layer, swapper)
        if _repeats_then_convolves(layer):
            swapper.swap(layer, _upsample_forward, ["pointwise"])


def _pads_far_edges(layer: Any) -> bool:
    conv = layer.conv
    return (
        layer.norm is None
        and layer.use_conv
        and layer.padding == 0
        and is_convolution(conv)
        and (conv.kernel_size, conv.stride, conv.padding, conv.dilation, conv.groups)
        == ((3, 3), (2, 2), (0, 0), (1, 1), 1)
    )


def _downsample_forward(
    layer: Any, _: Fusions, hidden_states: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    """Avoids the copy that pads the bottom and right edges.

    The convolution pads every edge by its stride, and adding the bias drops the extra results.
    """
    x = hidden_states
    if args or kwargs or not (_pads_far_edges(layer) and is_eligible(x, 4)):
        return Downsample2D.forward(layer, x, *args, **kwargs)
    y = functional.conv2d(x, layer.conv.weight, stride=2, padding=2)
    return (
        y[:, :, 1 : 1 + x.shape[2] // 2, 1 : 1 + x.shape[3] // 2] + layer.conv.bias[:, None, None]
    )


def _swap_downsample(layer: Any, swapper: Swapper) -> None:
    if is_plain(layer, Downsample2D):
        if _pads_far_edges(layer):
            swapper.swap(layer, _downsample_forward, ["pointwise"], [layer.conv])
        else:
            swap_convolutions(layer, swapper)


RULES: tuple[Rule, ...] = (_swap_upsample, _swap_downsample)
