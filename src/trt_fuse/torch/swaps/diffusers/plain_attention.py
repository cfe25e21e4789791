"""diffusers' `Attention` with its default processor, over tokens or over an image's pixels."""

from collections.abc import Callable
from typing import Any

from diffusers.models.attention_processor import Attention, AttnProcessor2_0
from torch import Tensor
from torch.nn import functional

from trt_fuse.torch.swaps.branch import fork
from trt_fuse.torch.swaps.images import as_image, as_pixels
from trt_fuse.torch.swaps.layers import group_norm, is_eligible, is_group_norm, is_inference, ops
from trt_fuse.torch.swaps.linears import linears_of_one
from trt_fuse.torch.swaps.lossy_attention import is_8bit_call, is_8bit_layer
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
    return is_plain(attention, Attention) and _takes_tokens(attention)


def _takes_tokens(attention: Any) -> bool:
    has_extras = attention.group_norm is not None or attention.residual_connection
    return _is_supported(attention) and not has_extras


def _is_8bit(attention: Any, fusions: Fusions) -> bool:
    head_size = attention.inner_dim // attention.heads
    return not attention.is_cross_attention and is_8bit_layer(fusions, head_size)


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


def _self_attention(attention: Any, fusions: Fusions, x: Tensor) -> Tensor:
    is_lossy = _is_8bit(attention, fusions) and is_inference(attention, x)
    if not (is_lossy and is_8bit_call(x, x.shape[1])):
        return start_attention(attention, None)(x)
    layers = (attention.to_q, attention.to_k, attention.to_v)
    heads = [layer(x).reshape(*x.shape[:2], attention.heads, -1) for layer in layers]
    return attention.to_out[1](attention.to_out[0](ops.attention_8bit(*heads, rotation="none")))


def _has_extras(args: tuple[Any, ...], options: dict[str, Any]) -> bool:
    # Only a spatial norm reads the time embedding.
    return bool(args) or any(options[name] is not None for name in options if name != "temb")


def _token_forward(
    attention: Any, fusions: Fusions, hidden_states: Tensor, *args: Any, **options: Any
) -> Tensor:
    if _has_extras(args, options) or not _takes_tokens(attention) or hidden_states.ndim != 3:
        return Attention.forward(attention, hidden_states, *args, **options)
    return _self_attention(attention, fusions, hidden_states)


def _is_image_attention(attention: Any) -> bool:
    return (
        _is_supported(attention)
        and is_group_norm(attention.group_norm)
        and attention.residual_connection
    )


def _image_forward(
    attention: Any, fusions: Fusions, hidden_states: Tensor, *args: Any, **options: Any
) -> Tensor:
    """Normalizes the image as it lies. The stock code flattens it first, which hides its layout."""
    image = hidden_states
    if _has_extras(args, options) or not (
        _is_image_attention(attention) and image.ndim == 4 and is_eligible(image, 4)
    ):
        return Attention.forward(attention, image, *args, **options)
    norm = attention.group_norm
    normalized = group_norm(norm, image) if "groupnorm" in fusions else norm(image)
    pixels = as_pixels(normalized).contiguous()
    attended = _self_attention(attention, fusions, pixels.flatten(1, 2))
    return as_image(attended.reshape(pixels.shape)) + image


def _swap_attention(attention: Any, swapper: Swapper) -> None:
    if not is_plain(attention, Attention):
        return
    sites = ["attention_8bit"] * _is_8bit(attention, swapper.fusions)
    if _is_image_attention(attention):
        swapper.swap(attention, _image_forward, ["groupnorm", *sites], [attention.group_norm])
    elif _takes_tokens(attention):
        swapper.swap(attention, _token_forward, sites)


RULES: tuple[Rule, ...] = (_swap_attention,)
