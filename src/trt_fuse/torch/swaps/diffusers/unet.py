"""The blocks of a diffusers UNet."""

from typing import Any

from diffusers.models.activations import GEGLU
from diffusers.models.attention import BasicTransformerBlock
from diffusers.models.attention_processor import Attention, AttnProcessor2_0
from diffusers.models.modeling_outputs import Transformer2DModelOutput
from diffusers.models.resnet import ResnetBlock2D
from diffusers.models.transformers.transformer_2d import Transformer2DModel
from torch import Tensor, nn
from torch.nn import functional

from trt_fuse.torch.swaps.images import (
    add_with_bias,
    as_image,
    as_pixels,
    has_channels_last,
    project,
)
from trt_fuse.torch.swaps.layers import (
    add_and_normalize,
    group_norm,
    is_eligible,
    is_group_norm,
    is_layer_norm,
    ops,
)
from trt_fuse.torch.swaps.swap import Fusions, Rule, Swapper, is_plain


def _is_convolution(conv: Any) -> bool:
    return is_plain(conv, nn.Conv2d) and conv.padding_mode == "zeros" and conv.bias is not None


def _without_bias(conv: nn.Conv2d, x: Tensor) -> Tensor:
    """Convolves without the bias, which PyTorch would add in a separate kernel."""
    return functional.conv2d(
        x, conv.weight, None, conv.stride, conv.padding, conv.dilation, conv.groups
    )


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
    return _is_convolution(block.conv2) and block.output_scale_factor == 1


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
        if _is_convolution(block.conv1):
            y, bias = _without_bias(block.conv1, y), block.conv1.bias[None]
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
        return add_with_bias(_without_bias(block.conv2, y), x, block.conv2.bias)
    return ((x if shortcut is None else shortcut(x)) + block.conv2(y)) / block.output_scale_factor


def _swap_resnet(block: Any, swapper: Swapper) -> None:
    if is_plain(block, ResnetBlock2D) and _is_supported_resnet(block):
        sites = ["groupnorm"] * 2 + ["pointwise"] * _ends_in_a_sum(block)
        swapper.swap(block, _resnet_forward, sites, [block.norm1, block.norm2])


def _is_supported_attention(attention: Any) -> bool:
    return (
        is_plain(attention, Attention)
        and type(attention.processor) is AttnProcessor2_0
        and attention.spatial_norm is None
        and attention.group_norm is None
        and attention.norm_cross is None
        and attention.norm_q is None
        and attention.norm_k is None
        and not attention.residual_connection
        and attention.rescale_output_factor == 1
    )


def _attend(attention: Any, x: Tensor, context: Tensor | None) -> Tensor:
    """Computes attention as the stock processor does, but skips its division by 1."""
    context = x if context is None else context
    query, key, value = (
        projected.reshape(*projected.shape[:2], attention.heads, -1).transpose(1, 2)
        for projected in (attention.to_q(x), attention.to_k(context), attention.to_v(context))
    )
    mixed = functional.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)
    return attention.to_out[1](attention.to_out[0](mixed))


def _is_supported_block(block: Any) -> bool:
    return block.norm_type == "layer_norm" and block.pos_embed is None and block._chunk_size is None


def _attentions(block: Any) -> list[tuple[nn.Module, bool, nn.Module]]:
    """Each attention, whether it reads the context, and the norm that follows it."""
    if block.attn2 is None:
        return [(block.attn1, block.only_cross_attention, block.norm3)]
    return [
        (block.attn1, block.only_cross_attention, block.norm2),
        (block.attn2, True, block.norm3),
    ]


def _after_first_norm(
    block: Any, fusions: Fusions, x: Tensor, normalized: Tensor, context: Tensor | None
) -> Tensor:
    for attention, reads_context, norm in _attentions(block):
        source = context if reads_context else None
        if "add_layernorm" in fusions and _is_supported_attention(attention):
            y = _attend(attention, normalized, source)
        else:
            y = attention(normalized, encoder_hidden_states=source, attention_mask=None)
        if "add_layernorm" in fusions:
            normalized, x = add_and_normalize(norm, y, x)
        else:
            x = y + x
            normalized = norm(x)
    return block.ff(normalized) + x


def _has_extras(options: dict[str, Any]) -> bool:
    """Whether a call has masks or options for its attention, which only the stock code handles."""
    return (
        options.get("attention_mask") is not None
        or options.get("encoder_attention_mask") is not None
        or bool(options.get("cross_attention_kwargs"))
    )


def _block_forward(
    block: Any, fusions: Fusions, hidden_states: Tensor, *args: Any, **options: Any
) -> Tensor:
    x = hidden_states
    if args or _has_extras(options) or not _is_supported_block(block) or x.ndim != 3:
        return BasicTransformerBlock.forward(block, x, *args, **options)
    return _after_first_norm(
        block, fusions, x, block.norm1(x), options.get("encoder_hidden_states")
    )


def _block_sites(block: Any) -> list[str]:
    return ["add_layernorm" for _, _, norm in _attentions(block) if is_layer_norm(norm)]


def _swap_block(block: nn.Module, swapper: Swapper) -> None:
    if is_plain(block, BasicTransformerBlock) and _is_supported_block(block):
        swapper.swap(block, _block_forward, _block_sites(block))


def _is_supported_transformer(model: Any) -> bool:
    blocks = model.transformer_blocks
    return (
        model.is_input_continuous
        and len(blocks) > 0
        and all(is_plain(b, BasicTransformerBlock) and _is_supported_block(b) for b in blocks)
    )


def _normalizes_after_transpose(model: Any) -> bool:
    return not model.use_linear_projection and is_layer_norm(model.transformer_blocks[0].norm1)


def _transformer_forward(
    model: Any,
    fusions: Fusions,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor | None = None,
    *args: Any,
    **options: Any,
) -> Any:
    image, context = hidden_states, encoder_hidden_states
    if (
        args
        or _has_extras(options)
        or not (_is_supported_transformer(model) and is_eligible(image, 4))
    ):
        return Transformer2DModel.forward(model, image, context, *args, **options)

    x, normalized = _enter_transformer(model, fusions, model.norm(image))
    for index, block in enumerate(model.transformer_blocks):
        x = _after_first_norm(block, fusions, x, block.norm1(x) if index else normalized, context)
    output = _leave_transformer(model, fusions, x, image) + image
    return Transformer2DModelOutput(output) if options.get("return_dict", True) else (output,)


def _enter_transformer(model: Any, fusions: Fusions, image: Tensor) -> tuple[Tensor, Tensor]:
    """The first block's input, as (N, pixels, C), and that input's norm."""
    norm = model.transformer_blocks[0].norm1
    if model.use_linear_projection:
        x = model.proj_in(as_pixels(image).flatten(1, 2))
        return x, norm(x)
    image = project(model.proj_in, image) if "pointwise" in fusions else model.proj_in(image)
    if "transpose_layernorm" not in fusions or not _normalizes_after_transpose(model):
        x = as_pixels(image).flatten(1, 2)
        return x, norm(x)
    arguments = (image, norm.weight, norm.bias, norm.eps)
    if has_channels_last(image):  # the transposed tensor is a view
        normalized, x = ops.transpose_layernorm(*arguments), as_pixels(image)
    else:
        normalized, x = ops.transpose_layernorm_with_transposed(*arguments)
    return x.flatten(1, 2), normalized.flatten(1, 2)


def _leave_transformer(model: Any, fusions: Fusions, x: Tensor, like: Tensor) -> Tensor:
    if model.use_linear_projection:
        x = model.proj_out(x)
    image = as_image(x.reshape(x.shape[0], like.shape[2], like.shape[3], x.shape[2]))
    if "pointwise" in fusions and has_channels_last(like):
        return image if model.use_linear_projection else project(model.proj_out, image)
    image = image.contiguous()
    return image if model.use_linear_projection else model.proj_out(image)


def _swap_transformer(model: Any, swapper: Swapper) -> None:
    if is_plain(model, Transformer2DModel) and _is_supported_transformer(model):
        sites = [site for block in model.transformer_blocks for site in _block_sites(block)]
        sites += ["pointwise"] + ["transpose_layernorm"] * _normalizes_after_transpose(model)
        swapper.swap(model, _transformer_forward, sites, model.transformer_blocks)


def _geglu_forward(
    layer: Any, _: Fusions, hidden_states: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    if args or kwargs or not is_eligible(hidden_states, 1):
        return GEGLU.forward(layer, hidden_states, *args, **kwargs)
    return ops.geglu(layer.proj(hidden_states))


def _swap_geglu(layer: nn.Module, swapper: Swapper) -> None:
    if is_plain(layer, GEGLU) and "gelu" not in vars(layer):
        swapper.swap(layer, _geglu_forward, ["geglu"])


RULES: tuple[Rule, ...] = (_swap_resnet, _swap_transformer, _swap_block, _swap_geglu)
