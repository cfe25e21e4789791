"""Helpers for (N,C,H,W) tensors that save a channels_last model a copy or a kernel."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from trt_fuse.torch.compiled import make_operator
from trt_fuse.torch.swaps.swap import is_plain

_add_with_bias = make_operator(
    "(x, residual, bias) => (y) { biased = Add(x, bias) y = Add(biased, residual) }",
    "add_with_bias",
)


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
