"""FLUX.1."""

from typing import Any

import torch
from diffusers.models.modeling_outputs import Transformer2DModelOutput
from diffusers.models.normalization import (
    AdaLayerNormContinuous,
    AdaLayerNormZero,
    AdaLayerNormZeroSingle,
)
from diffusers.models.transformers.transformer_flux import (
    FluxAttention,
    FluxAttnProcessor,
    FluxPosEmbed,
    FluxSingleTransformerBlock,
    FluxTransformer2DModel,
    FluxTransformerBlock,
)
from torch import Tensor, nn

from trt_fuse.torch.swaps.diffusers.attention import (
    Tables,
    attend,
    attend_jointly,
    attention_sites,
    can_attend,
    is_supported_attention,
    own_stream,
)
from trt_fuse.torch.swaps.diffusers.blocks import (
    are_layer_norms,
    has_options,
    is_adaptive_norm,
    last_norm,
    modulations_of,
)
from trt_fuse.torch.swaps.layers import is_inference
from trt_fuse.torch.swaps.linears import is_eager_inference, linear_gelu, linear_of_joined
from trt_fuse.torch.swaps.residual import Residual
from trt_fuse.torch.swaps.swap import Fusions, Rule, Swapper, is_only_swapped, is_plain

_TIMESTEPS = 1000  # the model takes its timestep and guidance as fractions of this


def _attention_forward(
    attention: Any,
    fusions: Fusions,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor | None = None,
    attention_mask: Tensor | None = None,
    image_rotary_emb: Tables | None = None,
    **options: Any,
) -> Any:
    x, text, mask, tables = hidden_states, encoder_hidden_states, attention_mask, image_rotary_emb
    has_its_streams = (text is None) == (attention.added_kv_proj_dim is None)
    if options or not (has_its_streams and can_attend(attention, FluxAttnProcessor, x)):
        return FluxAttention.forward(attention, x, text, mask, tables, **options)
    packed = attention.fused_projections
    if text is None:
        return attend(attention, fusions, [own_stream(attention, x, packed)], tables, mask)
    return attend_jointly(attention, fusions, x, text, tables, mask, packed=packed)


def _swap_attention(attention: nn.Module, swapper: Swapper) -> None:
    if is_plain(attention, FluxAttention) and is_supported_attention(attention, FluxAttnProcessor):
        swapper.swap(attention, _attention_forward, attention_sites(attention, swapper.fusions))


def _is_supported_double(block: Any) -> bool:
    return (
        is_adaptive_norm(block.norm1, AdaLayerNormZero)
        and is_adaptive_norm(block.norm1_context, AdaLayerNormZero)
        and are_layer_norms(block.norm2, block.norm2_context)
    )


def _run_double(block: Any, image: Residual, text: Residual, time: Tensor, **options: Any) -> None:
    image_attention, image_mlp = modulations_of(block.norm1, time, 2)
    text_attention, text_mlp = modulations_of(block.norm1_context, time, 2)
    for_image, for_text, *from_adapter = block.attn(
        hidden_states=image.modulate(block.norm1.norm, image_attention),
        encoder_hidden_states=text.modulate(block.norm1_context.norm, text_attention),
        **options,
    )
    image.add(for_image, image_attention.gate)
    image.add_layer(block.norm2, block.ff, image_mlp)
    for addend in from_adapter:  # an IP-Adapter's processor has a third result
        image.add(addend)
    text.add(for_text, text_attention.gate)
    text.add_layer(block.norm2_context, block.ff_context, text_mlp)
    text.saturate()


def _is_supported_single(block: Any) -> bool:
    return (
        is_adaptive_norm(block.norm, AdaLayerNormZeroSingle)
        and is_plain(block.act_mlp, nn.GELU)
        and block.act_mlp.approximate == "tanh"
    )


def _run_single(block: Any, joined: Residual, time: Tensor, **options: Any) -> None:
    [modulation] = modulations_of(block.norm, time, 1)
    x = joined.modulate(block.norm.norm, modulation)
    attended, hidden = block.attn(hidden_states=x, **options), linear_gelu(block.proj_mlp, x)
    joined.add(linear_of_joined(block.proj_out, attended, hidden), modulation.gate)
    joined.saturate()


def _is_supported_block(block: Any) -> bool:
    is_double = isinstance(block, FluxTransformerBlock)
    return _is_supported_double(block) if is_double else _is_supported_single(block)


def _block_forward(
    block: Any,
    _: Fusions,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb: Tensor,
    image_rotary_emb: Tables | None = None,
    joint_attention_kwargs: dict[str, Any] | None = None,
) -> tuple[Tensor, Tensor]:
    image, text = hidden_states, encoder_hidden_states
    if not (_is_supported_block(block) and is_inference(block, image)):
        stock = type(block).forward
        return stock(block, image, text, temb, image_rotary_emb, joint_attention_kwargs)
    options = {"image_rotary_emb": image_rotary_emb, **(joint_attention_kwargs or {})}
    if isinstance(block, FluxTransformerBlock):
        image_stream, text_stream = Residual(image), Residual(text)
        _run_double(block, image_stream, text_stream, temb, **options)
        return text_stream.value(), image_stream.value()
    joined = Residual(torch.cat([text, image], 1))
    _run_single(block, joined, temb, **options)
    return joined.value()[:, : text.shape[1]], joined.value()[:, text.shape[1] :]


def _swap_block(block: nn.Module, swapper: Swapper) -> None:
    if is_plain(block, FluxTransformerBlock) and _is_supported_double(block):
        swapper.swap(block, _block_forward, ["adaln"] * 4)
    elif is_plain(block, FluxSingleTransformerBlock) and _is_supported_single(block):
        swapper.swap(block, _block_forward, ["adaln"])


def _tables(embedding: Any, positions: Tensor) -> Tables:
    """Computes what the FluxPosEmbed does, in a third as many kernels."""
    if not (is_plain(embedding, FluxPosEmbed) and is_eager_inference()):
        return embedding(positions)
    like: dict[str, Any] = {"dtype": torch.float64, "device": positions.device}
    by_axis = [
        position[:, None] * torch.logspace(0, 2 / size - 1, size // 2, embedding.theta, **like)
        for position, size in zip(positions.unbind(1), embedding.axes_dim, strict=False)
    ]
    angles = torch.cat(by_axis, 1)
    for_pairs = [table[..., None].expand(-1, -1, 2) for table in (angles.cos(), angles.sin())]
    return [table.float().flatten(1) for table in for_pairs]


def _can_chain_blocks(model: Any) -> bool:
    return (
        is_adaptive_norm(model.norm_out, AdaLayerNormContinuous)
        and all(is_only_swapped(b, FluxTransformerBlock) for b in model.transformer_blocks)
        and all(
            is_only_swapped(b, FluxSingleTransformerBlock) for b in model.single_transformer_blocks
        )
        and all(map(_is_supported_double, model.transformer_blocks))
        and all(map(_is_supported_single, model.single_transformer_blocks))
    )


def _model_forward(
    model: Any,
    _: Fusions,
    hidden_states: Tensor,
    encoder_hidden_states: Any = None,
    pooled_projections: Any = None,
    timestep: Any = None,
    img_ids: Any = None,
    txt_ids: Any = None,
    guidance: Tensor | None = None,
    *args: Any,
    **options: Any,
) -> Any:
    """Runs the blocks as one chain, so that each one's last sum is part of the next one's norm."""
    latents, prompt, pooled = hidden_states, encoder_hidden_states, pooled_projections
    is_usual_call = not (args or has_options(options)) and img_ids.ndim == txt_ids.ndim == 2
    if not (is_usual_call and _can_chain_blocks(model) and is_inference(model, latents)):
        inputs = (latents, prompt, pooled, timestep, img_ids, txt_ids, guidance)
        return FluxTransformer2DModel.forward(model, *inputs, *args, **options)

    embedded = model.x_embedder(latents)
    levels = [x.to(embedded.dtype) * _TIMESTEPS for x in (timestep, guidance) if x is not None]
    time = model.time_text_embed(*levels, pooled)
    tables = _tables(model.pos_embed, torch.cat([txt_ids, img_ids]))
    image, text = Residual(embedded), Residual(model.context_embedder(prompt))
    for block in model.transformer_blocks:
        _run_double(block, image, text, time, image_rotary_emb=tables)
    joined = Residual(torch.cat([text.value(), image.value()], 1))
    for block in model.single_transformer_blocks:
        _run_single(block, joined, time, image_rotary_emb=tables)
    sample = model.proj_out(last_norm(model.norm_out, joined.without_first(prompt.shape[1]), time))
    return Transformer2DModelOutput(sample) if options.get("return_dict", True) else (sample,)


def _swap_model(model: Any, swapper: Swapper) -> None:
    if is_plain(model, FluxTransformer2DModel) and is_adaptive_norm(
        model.norm_out, AdaLayerNormContinuous
    ):
        swapper.swap(model, _model_forward, ["adaln"], [model.norm_out])


RULES: tuple[Rule, ...] = (_swap_model, _swap_block, _swap_attention)
