"""Stable Diffusion 3 and 3.5."""

from typing import Any

from diffusers.models.attention import JointTransformerBlock
from diffusers.models.attention_processor import Attention, JointAttnProcessor2_0
from diffusers.models.normalization import (
    AdaLayerNormContinuous,
    AdaLayerNormZero,
    SD35AdaLayerNormZeroX,
)
from torch import Tensor, nn

from trt_fuse.torch.swaps.diffusers.attention import (
    attend,
    attend_jointly,
    attention_sites,
    can_attend,
    is_supported_attention,
    own_stream,
    project_out,
)
from trt_fuse.torch.swaps.diffusers.blocks import (
    are_layer_norms,
    is_adaptive_norm,
    last_norm,
    modulations_of,
)
from trt_fuse.torch.swaps.layers import is_inference
from trt_fuse.torch.swaps.residual import Residual
from trt_fuse.torch.swaps.swap import Fusions, Rule, Swapper, is_plain


def _attention_forward(
    attention: Any,
    fusions: Fusions,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor | None = None,
    *args: Any,
    **options: Any,
) -> Any:
    x, text = hidden_states, encoder_hidden_states
    if args or options or not can_attend(attention, JointAttnProcessor2_0, x):
        return Attention.forward(attention, x, text, *args, **options)
    if text is None:
        return project_out(attention, attend(attention, fusions, [own_stream(attention, x)]))
    return attend_jointly(attention, fusions, x, text, text_first=False)


def _swap_attention(attention: nn.Module, swapper: Swapper) -> None:
    if is_plain(attention, Attention) and is_supported_attention(attention, JointAttnProcessor2_0):
        swapper.swap(attention, _attention_forward, attention_sites(attention, swapper.fusions))


def _is_supported_block(block: Any) -> bool:
    if block.context_pre_only:  # the last block, after which nothing reads the text
        has_text_norms = is_adaptive_norm(block.norm1_context, AdaLayerNormContinuous)
    else:
        has_text_norms = is_adaptive_norm(
            block.norm1_context, AdaLayerNormZero
        ) and are_layer_norms(block.norm2_context)
    first_norm = SD35AdaLayerNormZeroX if block.use_dual_attention else AdaLayerNormZero
    return (
        has_text_norms
        and is_adaptive_norm(block.norm1, first_norm)
        and are_layer_norms(block.norm2)
        and block._chunk_size is None
    )


def _block_forward(
    block: Any,
    _: Fusions,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb: Tensor,
    joint_attention_kwargs: dict[str, Any] | None = None,
) -> tuple[Tensor | None, Tensor]:
    if not (_is_supported_block(block) and is_inference(block, hidden_states)):
        inputs = (hidden_states, encoder_hidden_states, temb, joint_attention_kwargs)
        return JointTransformerBlock.forward(block, *inputs)
    options = joint_attention_kwargs or {}
    image, text = Residual(hidden_states), Residual(encoder_hidden_states)
    image_attention, image_mlp, *dual = modulations_of(
        block.norm1, temb, 3 if block.use_dual_attention else 2
    )
    if block.context_pre_only:
        modulated_text = last_norm(block.norm1_context, text, temb)
    else:
        text_attention, text_mlp = modulations_of(block.norm1_context, temb, 2)
        modulated_text = text.modulate(block.norm1_context.norm, text_attention)
    for_image, for_text = block.attn(
        hidden_states=image.modulate(block.norm1.norm, image_attention),
        encoder_hidden_states=modulated_text,
        **options,
    )
    image.add(for_image, image_attention.gate)
    for modulation in dual:  # it reads the block's input, as the joint attention does
        modulated = Residual(hidden_states).modulate(block.norm1.norm, modulation)
        image.add(block.attn2(hidden_states=modulated, **options), modulation.gate)
    image.add_layer(block.norm2, block.ff, image_mlp)
    if block.context_pre_only:
        return None, image.value()
    text.add(for_text, text_attention.gate)
    text.add_layer(block.norm2_context, block.ff_context, text_mlp)
    return text.value(), image.value()


def _swap_block(block: Any, swapper: Swapper) -> None:
    if is_plain(block, JointTransformerBlock) and _is_supported_block(block):
        sites = ["adaln"] * (4 + block.use_dual_attention - block.context_pre_only)
        swapper.swap(block, _block_forward, sites, [block.norm1_context])


RULES: tuple[Rule, ...] = (_swap_block, _swap_attention)
