"""Helpers for (N,C,H,W) tensors that save a channels_last model a copy or a kernel."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from trt_fuse.torch.compiled import make_operator
from trt_fuse.torch.swaps.layers import is_eligible
from trt_fuse.torch.swaps.swap import Fusions, Swapper, is_plain

_add_with_bias = make_operator(
    "(x, residual, bias) => (y) { biased = Add(x, bias) y = Add(biased, residual) }",
    "add_with_bias",
)
# PyTorch's own kernels broadcast one value at a time. The prefix leaves plain names to users.
_add_bias = make_operator("(x, bias) => (y) { y = Add(x, bias) }", "swaps_add_bias")
_multiply = make_operator("(x, factor) => (y) { y = Mul(x, factor) }", "swaps_multiply")


def has_channels_last(image: Tensor) -> bool:
    return bool(image.is_contiguous(memory_format=torch.channels_last))


def as_pixels(image: Tensor) -> Tensor:
    return image.permute(0, 2, 3, 1)


def as_image(pixels: Tensor) -> Tensor:
    return pixels.permute(0, 3, 1, 2)


def project(conv: Any, image: Tensor) -> Tensor:
    """Computes `conv(image)`. A 1x1 convolution becomes a matmul, which adds the bias too."""
    is_product = (
        is_plain(conv, nn.Conv2d)
        and (conv.kernel_size, conv.stride, conv.padding, conv.groups)
        == ((1, 1), (1, 1), (0, 0), 1)
        and has_channels_last(image)
    )
    if not is_product:
        return conv(image)
    return as_image(functional.linear(as_pixels(image), conv.weight.flatten(1), conv.bias))


def add_with_bias(image: Tensor, residual: Tensor, bias: Tensor) -> Tensor:
    if has_channels_last(image):
        return as_image(_add_with_bias(as_pixels(image), as_pixels(residual), bias))
    return _add_with_bias(image, residual, bias[:, None, None])


def upsample_twice(image: Tensor) -> Tensor:
    """Repeats each pixel of a channels_last image 2x2 times, by broadcasting it against ones."""
    batch, channels, height, width = image.shape
    repeated = _multiply(as_pixels(image)[:, :, None, :, None], image.new_ones(2, 1, 2, 1))
    return as_image(repeated.reshape(batch, 2 * height, 2 * width, channels))


def is_convolution(conv: Any) -> bool:
    return is_plain(conv, nn.Conv2d) and _has_separable_bias(conv)


def _has_separable_bias(conv: Any) -> bool:
    return (
        conv.bias is not None and conv.padding_mode == "zeros" and "_conv_forward" not in vars(conv)
    )


def without_bias(conv: nn.Conv2d, x: Tensor) -> Tensor:
    """Convolves without the bias, which PyTorch would add in a separate kernel."""
    return functional.conv2d(
        x, conv.weight, None, conv.stride, conv.padding, conv.dilation, conv.groups
    )


def _convolution_forward(conv: Any, _: Fusions, input: Tensor) -> Tensor:
    if not (_has_separable_bias(conv) and is_eligible(input, 4)):
        return nn.Conv2d.forward(conv, input)
    image = without_bias(conv, input)
    if has_channels_last(image):
        return as_image(_add_bias(as_pixels(image), conv.bias))
    return _add_bias(image, conv.bias[:, None, None])


def swap_convolutions(parent: nn.Module, swapper: Swapper) -> None:
    """Swaps the convolutions directly in `parent`, for which no later kernel can add the bias."""
    for child in parent.children():
        if is_convolution(child):
            swapper.swap(child, _convolution_forward, ["pointwise"])
