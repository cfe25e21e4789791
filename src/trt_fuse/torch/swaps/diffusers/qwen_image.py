"""Qwen-Image."""

from collections.abc import Sequence
from typing import Any

import torch
from diffusers.models.attention_processor import Attention
from diffusers.models.transformers.transformer_qwenimage import (
    QwenDoubleStreamAttnProcessor2_0,
    QwenImageTransformerBlock,
)
from torch import Tensor, nn
from torch.nn import functional

from trt_fuse.torch.swaps.diffusers.attention import (
    attend_jointly,
    attention_sites,
    can_attend,
    is_supported_attention,
)
from trt_fuse.torch.swaps.diffusers.blocks import are_layer_norms
from trt_fuse.torch.swaps.layers import is_inference
from trt_fuse.torch.swaps.residual import Residual, split_modulations
from trt_fuse.torch.swaps.swap import Fusions, Rule, Swapper, is_plain

_PROCESSOR = QwenDoubleStreamAttnProcessor2_0


def _attention_forward(
    attention: Any,
    fusions: Fusions,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor | None = None,
    *args: Any,
    **options: Any,
) -> Any:
    x, text = hidden_states, encoder_hidden_states
    is_usual_call = not args and all(
        name in ("encoder_hidden_states_mask", "image_rotary_emb") for name in options
    )
    if text is None or not (is_usual_call and can_attend(attention, _PROCESSOR, x)):
        return Attention.forward(attention, x, text, *args, **options)
    mask, tables = options.get("encoder_hidden_states_mask"), options.get("image_rotary_emb")
    if mask is not None:
        mask = functional.pad(mask, (0, x.shape[1]), value=True)[:, None, None]
    if tables is not None:  # complex, for the image and then for the text
        tables = torch.cat([torch.view_as_real(table) for table in tables[::-1]]).unbind(-1)
    return attend_jointly(attention, fusions, x, text, tables, mask)


def _swap_attention(attention: nn.Module, swapper: Swapper) -> None:
    if is_plain(attention, Attention) and is_supported_attention(attention, _PROCESSOR):
        swapper.swap(attention, _attention_forward, attention_sites(attention, swapper.fusions))


def _is_supported_block(block: Any) -> bool:
    norms = (block.img_norm1, block.img_norm2, block.txt_norm1, block.txt_norm2)
    return are_layer_norms(*norms) and not block.zero_cond_t and "_modulate" not in block.__dict__


def _block_forward(
    block: Any,
    _: Fusions,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    encoder_hidden_states_mask: Tensor | None,
    temb: Tensor,
    image_rotary_emb: Sequence[Tensor] | None = None,
    joint_attention_kwargs: dict[str, Any] | None = None,
    modulate_index: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    is_supported = modulate_index is None and _is_supported_block(block)
    if not (is_supported and is_inference(block, hidden_states)):
        inputs = (hidden_states, encoder_hidden_states, encoder_hidden_states_mask, temb)
        extras = (image_rotary_emb, joint_attention_kwargs, modulate_index)
        return QwenImageTransformerBlock.forward(block, *inputs, *extras)
    image, text = Residual(hidden_states), Residual(encoder_hidden_states)
    image_attention, image_mlp = split_modulations(block.img_mod(temb), 2)
    text_attention, text_mlp = split_modulations(block.txt_mod(temb), 2)
    for_image, for_text = block.attn(
        hidden_states=image.modulate(block.img_norm1, image_attention),
        encoder_hidden_states=text.modulate(block.txt_norm1, text_attention),
        encoder_hidden_states_mask=encoder_hidden_states_mask,
        image_rotary_emb=image_rotary_emb,
        **(joint_attention_kwargs or {}),
    )
    image.add(for_image, image_attention.gate)
    image.add_layer(block.img_norm2, block.img_mlp, image_mlp)
    image.saturate()
    text.add(for_text, text_attention.gate)
    text.add_layer(block.txt_norm2, block.txt_mlp, text_mlp)
    text.saturate()
    return text.value(), image.value()


def _swap_block(block: nn.Module, swapper: Swapper) -> None:
    if is_plain(block, QwenImageTransformerBlock) and _is_supported_block(block):
        swapper.swap(block, _block_forward, ["adaln"] * 4)


RULES: tuple[Rule, ...] = (_swap_block, _swap_attention)
