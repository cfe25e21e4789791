"""FLUX.2."""

from typing import Any

from diffusers.models.transformers.transformer_flux2 import (
    Flux2Attention,
    Flux2AttnProcessor,
    Flux2FeedForward,
    Flux2ParallelSelfAttention,
    Flux2ParallelSelfAttnProcessor,
    Flux2SingleTransformerBlock,
    Flux2SwiGLU,
    Flux2TransformerBlock,
)
from torch import Tensor, nn
from torch.nn import functional

from trt_fuse.torch.swaps.diffusers.attention import (
    Stream,
    Tables,
    attend,
    attend_jointly,
    attention_sites,
    can_attend,
    is_supported_attention,
)
from trt_fuse.torch.swaps.diffusers.blocks import are_layer_norms, has_options
from trt_fuse.torch.swaps.layers import is_inference, ops
from trt_fuse.torch.swaps.linears import is_dense_linear, linear_of_joined
from trt_fuse.torch.swaps.residual import Residual, split_modulations
from trt_fuse.torch.swaps.swap import Fusions, Rule, Swapper, is_plain


def _is_linear_glu(linear: Any, activation: Any) -> bool:
    return (
        is_dense_linear(linear)
        and is_plain(activation, Flux2SwiGLU)
        and is_plain(activation.gate_fn, nn.SiLU)
    )


def _linear_glu(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return ops.linear_glu(
        x, weight, bias=bias, activation="silu", gate_first=True, transpose_weight=True
    )


def _feed_forward(layer: Any, _: Fusions, x: Tensor) -> Tensor:
    if _is_linear_glu(layer.linear_in, layer.act_fn) and is_inference(layer, x):
        return layer.linear_out(_linear_glu(x, layer.linear_in.weight, layer.linear_in.bias))
    return Flux2FeedForward.forward(layer, x)


def _swap_feed_forward(layer: Any, swapper: Swapper) -> None:
    if is_plain(layer, Flux2FeedForward) and _is_linear_glu(layer.linear_in, layer.act_fn):
        swapper.swap(layer, _feed_forward, ["linear_glu"], [layer.linear_in])


def _joint_attention_forward(
    attention: Any,
    fusions: Fusions,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor | None = None,
    attention_mask: Tensor | None = None,
    image_rotary_emb: Tables | None = None,
    **options: Any,
) -> Any:
    x, text, mask, tables = hidden_states, encoder_hidden_states, attention_mask, image_rotary_emb
    if options or text is None or not can_attend(attention, Flux2AttnProcessor, x):
        return Flux2Attention.forward(attention, x, text, mask, tables, **options)
    return attend_jointly(
        attention, fusions, x, text, tables, mask, packed=attention.fused_projections
    )


def _parallel_attention_forward(
    attention: Any,
    fusions: Fusions,
    hidden_states: Tensor,
    attention_mask: Tensor | None = None,
    image_rotary_emb: Tables | None = None,
    **options: Any,
) -> Tensor:
    """Runs an attention and a feed-forward layer that share their first and last projections."""
    x, mask, tables = hidden_states, attention_mask, image_rotary_emb
    linear, activation = attention.to_qkv_mlp_proj, attention.mlp_act_fn
    # Under tensor parallelism the weight is a DTensor, and each GPU has only some of the heads.
    is_sharded = hasattr(getattr(linear, "weight", None), "placements")
    if options or is_sharded or not can_attend(attention, Flux2ParallelSelfAttnProcessor, x):
        return Flux2ParallelSelfAttention.forward(attention, x, mask, tables, **options)
    width = 3 * attention.inner_dim
    if "linear_glu" in fusions and _is_linear_glu(linear, activation):
        weight, bias = linear.weight, linear.bias
        packed = functional.linear(x, weight[:width], None if bias is None else bias[:width])
        hidden = _linear_glu(x, weight[width:], None if bias is None else bias[width:])
    else:
        packed = linear(x)
        hidden = activation(packed[..., width:])
    stream = Stream(packed, (attention.norm_q, attention.norm_k))
    return linear_of_joined(
        attention.to_out, attend(attention, fusions, [stream], tables, mask), hidden
    )


def _swap_attention(attention: Any, swapper: Swapper) -> None:
    if is_plain(attention, Flux2Attention):
        if attention.added_kv_proj_dim and is_supported_attention(attention, Flux2AttnProcessor):
            swapper.swap(
                attention, _joint_attention_forward, attention_sites(attention, swapper.fusions)
            )
    elif is_plain(attention, Flux2ParallelSelfAttention) and is_supported_attention(
        attention, Flux2ParallelSelfAttnProcessor
    ):
        linear = attention.to_qkv_mlp_proj
        has_glu = "linear_glu" in swapper.fusions and _is_linear_glu(linear, attention.mlp_act_fn)
        sites = attention_sites(attention, swapper.fusions)
        if swapper.fusions.intersection(sites):
            sites += ["linear_glu"] * has_glu
            swapper.swap(attention, _parallel_attention_forward, sites, [linear] * has_glu)


def _is_supported_double(block: Any) -> bool:
    return are_layer_norms(block.norm1, block.norm1_context, block.norm2, block.norm2_context)


def _double_forward(
    block: Any,
    _: Fusions,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb_mod_img: Tensor,
    temb_mod_txt: Tensor,
    image_rotary_emb: Tables | None = None,
    joint_attention_kwargs: dict[str, Any] | None = None,
) -> tuple[Tensor, Tensor]:
    if not (_is_supported_double(block) and is_inference(block, hidden_states)):
        inputs = (hidden_states, encoder_hidden_states, temb_mod_img, temb_mod_txt)
        return type(block).forward(block, *inputs, image_rotary_emb, joint_attention_kwargs)
    image, text = Residual(hidden_states), Residual(encoder_hidden_states)
    image_attention, image_mlp = split_modulations(temb_mod_img, 2)
    text_attention, text_mlp = split_modulations(temb_mod_txt, 2)
    for_image, for_text = block.attn(
        hidden_states=image.modulate(block.norm1, image_attention),
        encoder_hidden_states=text.modulate(block.norm1_context, text_attention),
        image_rotary_emb=image_rotary_emb,
        **(joint_attention_kwargs or {}),
    )
    image.add(for_image, image_attention.gate)
    image.add_layer(block.norm2, block.ff, image_mlp)
    text.add(for_text, text_attention.gate)
    text.add_layer(block.norm2_context, block.ff_context, text_mlp)
    text.saturate()
    return text.value(), image.value()


def _single_forward(
    block: Any,
    _: Fusions,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor | None,
    temb_mod: Tensor,
    image_rotary_emb: Tables | None = None,
    joint_attention_kwargs: dict[str, Any] | None = None,
    *args: Any,
    **options: Any,
) -> Any:
    is_joined = encoder_hidden_states is None and not (args or has_options(options))
    if not (is_joined and are_layer_norms(block.norm) and is_inference(block, hidden_states)):
        inputs = (hidden_states, encoder_hidden_states, temb_mod, image_rotary_emb)
        return type(block).forward(block, *inputs, joint_attention_kwargs, *args, **options)
    joined, [modulation] = Residual(hidden_states), split_modulations(temb_mod, 1)
    branch = block.attn(
        hidden_states=joined.modulate(block.norm, modulation),
        image_rotary_emb=image_rotary_emb,
        **(joint_attention_kwargs or {}),
    )
    joined.add(branch, modulation.gate)
    joined.saturate()
    return joined.value()


def _swap_block(block: nn.Module, swapper: Swapper) -> None:
    if is_plain(block, Flux2TransformerBlock) and _is_supported_double(block):
        swapper.swap(block, _double_forward, ["adaln"] * 4)
    elif is_plain(block, Flux2SingleTransformerBlock) and are_layer_norms(block.norm):
        swapper.swap(block, _single_forward, ["adaln"])


RULES: tuple[Rule, ...] = (_swap_block, _swap_attention, _swap_feed_forward)
