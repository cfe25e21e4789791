"""A diffusers UNet and its transformer blocks."""

from collections.abc import Callable
from typing import Any

from diffusers.models.activations import GEGLU
from diffusers.models.attention import BasicTransformerBlock
from diffusers.models.modeling_outputs import Transformer2DModelOutput
from diffusers.models.transformers.transformer_2d import Transformer2DModel
from diffusers.models.unets import UNet2DConditionModel, UNet2DModel
from torch import Tensor, nn

from trt_fuse.torch.swaps.diffusers.plain_attention import is_token_attention, start_attention
from trt_fuse.torch.swaps.images import (
    as_image,
    as_pixels,
    has_channels_last,
    project,
    swap_convolutions,
)
from trt_fuse.torch.swaps.layers import (
    add_and_normalize,
    has_dense_weight,
    is_eligible,
    is_layer_norm,
    ops,
)
from trt_fuse.torch.swaps.residual import Residual
from trt_fuse.torch.swaps.swap import Fusions, Rule, Swapper, is_plain


def _swap_unet(model: nn.Module, swapper: Swapper) -> None:
    if isinstance(model, UNet2DConditionModel | UNet2DModel):
        swap_convolutions(model, swapper)


def _is_supported_block(block: Any) -> bool:
    return block.norm_type == "layer_norm" and block.pos_embed is None and block._chunk_size is None


def _attentions(block: Any) -> list[tuple[nn.Module, nn.Module, bool]]:
    """Each attention's norm, the attention, and whether it reads the context."""
    first = (block.norm1, block.attn1, block.only_cross_attention)
    return [first] if block.attn2 is None else [first, (block.norm2, block.attn2, True)]


def _start(fusions: Fusions, attention: Any, context: Tensor | None) -> Callable[[Tensor], Tensor]:
    if "add_layernorm" in fusions and is_token_attention(attention):
        return start_attention(attention, context)
    return lambda x: attention(x, encoder_hidden_states=context, attention_mask=None)


def _add_then_norm(
    fusions: Fusions, norm: nn.Module, y: Tensor, x: Tensor
) -> tuple[Tensor, Tensor]:
    if "add_layernorm" in fusions:
        return add_and_normalize(norm, y, x)
    x = y + x
    return norm(x), x


def _run_blocks(
    blocks: Any, fusions: Fusions, x: Tensor, normalized: Tensor, context: Tensor | None
) -> Tensor:
    """Runs consecutive blocks, given the result of the first one's first norm."""
    y: Any = None  # the last layer's result, whose addition joins the next norm
    for block in blocks:
        for norm, attention, reads_context in _attentions(block):
            attend = _start(fusions, attention, context if reads_context else None)
            if y is not None:
                normalized, x = _add_then_norm(fusions, norm, y, x)
            y = attend(normalized)
        normalized, x = _add_then_norm(fusions, block.norm3, y, x)
        y = block.ff(normalized)
    return y + x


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
    return _run_blocks([block], fusions, x, block.norm1(x), options.get("encoder_hidden_states"))


def _block_sites(block: Any) -> list[str]:
    norms = [block.norm3] if block.attn2 is None else [block.norm2, block.norm3]
    return ["add_layernorm" for norm in norms if is_layer_norm(norm)]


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


def _normalizes_after_linear(model: Any) -> bool:
    return model.use_linear_projection and is_layer_norm(model.transformer_blocks[0].norm1)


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
    x = _run_blocks(model.transformer_blocks, fusions, x, normalized, context)
    output = _leave_transformer(model, fusions, x, image) + image
    return Transformer2DModelOutput(output) if options.get("return_dict", True) else (output,)


def _enter_transformer(model: Any, fusions: Fusions, image: Tensor) -> tuple[Tensor, Tensor]:
    """The first block's input, as (N, pixels, C), and that input's norm."""
    norm = model.transformer_blocks[0].norm1
    if model.use_linear_projection:
        x = model.proj_in(as_pixels(image).flatten(1, 2))
        if "adaln" in fusions and _normalizes_after_linear(model):
            return x, Residual(x).normalize(norm)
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
        blocks = list(model.transformer_blocks)
        sites = [site for block in blocks for site in _block_sites(block)]
        sites += ["add_layernorm" for block in blocks[1:] if is_layer_norm(block.norm1)]
        sites += ["pointwise"] + ["transpose_layernorm"] * _normalizes_after_transpose(model)
        sites += ["adaln"] * _normalizes_after_linear(model)
        swapper.swap(model, _transformer_forward, sites, blocks)


def _takes_projection(layer: Any, fusions: Fusions) -> bool:
    return (
        "linear_glu" in fusions and is_plain(layer.proj, nn.Linear) and has_dense_weight(layer.proj)
    )


def _geglu_forward(
    layer: Any, fusions: Fusions, hidden_states: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    x = hidden_states
    if not (args or kwargs) and is_eligible(x, 1):
        if _takes_projection(layer, fusions):
            return ops.linear_glu(x, layer.proj.weight, bias=layer.proj.bias, transpose_weight=True)
        if "geglu" in fusions:
            return ops.geglu(layer.proj(x))
    return GEGLU.forward(layer, x, *args, **kwargs)


def _swap_geglu(layer: Any, swapper: Swapper) -> None:
    if is_plain(layer, GEGLU) and "gelu" not in vars(layer):
        if _takes_projection(layer, swapper.fusions):
            swapper.swap(layer, _geglu_forward, ["linear_glu"], [layer.proj])
        else:
            swapper.swap(layer, _geglu_forward, ["geglu"])


RULES: tuple[Rule, ...] = (_swap_unet, _swap_transformer, _swap_block, _swap_geglu)
