"""diffusers' `Attention` with its default processor, over tokens or over an image's pixels."""

from collections.abc import Callable
from typing import Any

from diffusers.models.attention_processor import Attention, AttnProcessor2_0
from torch import Tensor
from torch.nn import functional

from trt_fuse.torch.swaps.branch import fork
from trt_fuse.torch.swaps.images import as_image, as_pixels
from trt_fuse.torch.swaps.layers import group_norm, is_eligible, is_group_norm
from trt_fuse.torch.swaps.linears import linears_of_one
from trt_fuse.torch.swaps.swap import Fusions, Rule, Swapper, is_plain


def _is_supported(attention: Any) -> bool:
    return (
        type(attention.processor) is AttnProcessor2_0
        and attention.spatial_norm is None
        and attention.norm_cross is None
        and attention.norm_q is None
        and attention.norm_k is None
        and attention.rescale_output_factor == 1
    )


def is_token_attention(attention: Any) -> bool:
    """Whether calling `attention` on tokens computes what `start_attention` does."""
    return (
        is_plain(attention, Attention)
        and _is_supported(attention)
        and attention.group_norm is None
        and not attention.residual_connection
    )


def start_attention(attention: Any, context: Tensor | None) -> Callable[[Tensor], Tensor]:
    """Returns the attention as a function of the tokens, and starts projecting the context."""
    if context is None:
        layers = (attention.to_q, attention.to_k, attention.to_v)
        return lambda x: _attend(attention, *linears_of_one(layers, x))
    join = fork(lambda tokens: (attention.to_k(tokens), attention.to_v(tokens)), context)
    return lambda x: _attend(attention, attention.to_q(x), *join())


def _attend(attention: Any, *projected: Tensor) -> Tensor:
    """Computes attention as the stock processor does, but skips its division by 1."""
    query, key, value = (
        x.reshape(*x.shape[:2], attention.heads, -1).transpose(1, 2) for x in projected
    )
    mixed = functional.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)
    return attention.to_out[1](attention.to_out[0](mixed))


def _is_image_attention(attention: Any) -> bool:
    return (
        _is_supported(attention)
        and is_group_norm(attention.group_norm)
        and attention.residual_connection
    )


def _image_forward(
    attention: Any, _: Fusions, hidden_states: Tensor, *args: Any, **options: Any
) -> Tensor:
    """Normalizes the image as it lies. The stock code flattens it first, which hides its layout."""
    image = hidden_states
    # Only a spatial norm reads the time embedding.
    has_extras = args or any(options[name] is not None for name in options if name != "temb")
    if has_extras or not (
        _is_image_attention(attention) and image.ndim == 4 and is_eligible(image, 4)
    ):
        return Attention.forward(attention, image, *args, **options)
    pixels = as_pixels(group_norm(attention.group_norm, image)).contiguous()
    attend = start_attention(attention, None)
    return as_image(attend(pixels.flatten(1, 2)).reshape(pixels.shape)) + image


def _swap_image_attention(attention: Any, swapper: Swapper) -> None:
    if is_plain(attention, Attention) and _is_image_attention(attention):
        swapper.swap(attention, _image_forward, ["groupnorm"], [attention.group_norm])


RULES: tuple[Rule, ...] = (_swap_image_attention,)
