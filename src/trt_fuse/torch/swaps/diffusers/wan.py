"""Wan 2.1 and 2.2."""

from typing import Any

from diffusers.models.modeling_outputs import Transformer2DModelOutput
from diffusers.models.transformers.transformer_wan import (
    WanAttention,
    WanAttnProcessor,
    WanTransformer3DModel,
    WanTransformerBlock,
)
from torch import Tensor, nn
from torch.nn import functional

from trt_fuse.torch.swaps.diffusers.attention import (
    Tables,
    attend,
    attention_sites,
    can_attend,
    is_supported_attention,
    own_stream,
    project_out,
)
from trt_fuse.torch.swaps.diffusers.blocks import are_layer_norms, has_options
from trt_fuse.torch.swaps.layers import has_dense_weight, is_inference
from trt_fuse.torch.swaps.residual import Modulation, Residual
from trt_fuse.torch.swaps.swap import Fusions, Rule, Swapper, is_only_swapped, is_plain


def _has_one_source(attention: Any) -> bool:
    """Whether K and V come from `to_k` and `to_v`, or from `to_qkv`, and from nothing else."""
    return attention.add_k_proj is None and not (
        attention.fused_projections and attention.is_cross_attention
    )


def _attention_forward(
    attention: Any,
    fusions: Fusions,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor | None = None,
    attention_mask: Tensor | None = None,
    rotary_emb: Tables | None = None,
    **options: Any,
) -> Tensor:
    x, context, mask = hidden_states, encoder_hidden_states, attention_mask
    if options or not (_has_one_source(attention) and can_attend(attention, WanAttnProcessor, x)):
        return WanAttention.forward(attention, x, context, mask, rotary_emb, **options)
    stream = own_stream(attention, x, attention.fused_projections, context)
    tables = None if rotary_emb is None else [table[:, :, 0] for table in rotary_emb]
    return project_out(attention, attend(attention, fusions, [stream], tables, mask, norm="all"))


def _swap_attention(attention: nn.Module, swapper: Swapper) -> None:
    if (
        is_plain(attention, WanAttention)
        and _has_one_source(attention)
        and is_supported_attention(attention, WanAttnProcessor)
    ):
        swapper.swap(attention, _attention_forward, attention_sites(attention, swapper.fusions))


def _norms(block: Any) -> list[nn.Module]:
    middle = [] if is_plain(block.norm2, nn.Identity) else [block.norm2]
    return [block.norm1, *middle, block.norm3]


def _rows_first(time: Tensor) -> Tensor:
    """Makes (batch, [tokens,] rows, channels) into a dense (rows, batch, tokens or 1, channels)."""
    return (time[:, None] if time.ndim == 3 else time).permute(2, 0, 1, 3).contiguous()


def _add_table(module: Any, rows: Tensor) -> tuple[Tensor, ...]:
    """Adds the module's learned modulation to the rows of the time embedding, in FP32."""
    return (module.scale_shift_table.float()[0, :, None, None] + rows).unbind()


def _run_block(block: Any, video: Residual, text: Tensor, time: Tensor, tables: Tables) -> None:
    rows = _add_table(block, time)
    attention, mlp = Modulation(*rows[:3]), Modulation(*rows[3:])
    attended = block.attn1(video.modulate(block.norm1, attention), None, None, tables)
    video.add(attended, attention.gate)
    queries = video.value() if type(block.norm2) is nn.Identity else video.normalize(block.norm2)
    video.add(block.attn2(queries, text, None, None))
    video.add_layer(block.norm3, block.ffn, mlp)


def _block_forward(
    block: Any,
    _: Fusions,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb: Tensor,
    rotary_emb: Tables,
) -> Tensor:
    x, text = hidden_states, encoder_hidden_states
    if not (are_layer_norms(*_norms(block)) and is_inference(block, x)):
        return WanTransformerBlock.forward(block, x, text, temb, rotary_emb)
    video = Residual(x)
    _run_block(block, video, text, _rows_first(temb), rotary_emb)
    return video.value()


def _swap_block(block: nn.Module, swapper: Swapper) -> None:
    if is_plain(block, WanTransformerBlock) and are_layer_norms(*_norms(block)):
        swapper.swap(block, _block_forward, ["adaln"] * len(_norms(block)))


def _embed_patches(conv: Any, latents: Tensor, grid: list[int]) -> Tensor:
    """Computes the convolution as a product, which adds the bias and has the channels last."""
    (frames, rows, columns), (depth, height, width) = grid, conv.kernel_size
    whole = latents[:, :, : frames * depth, : rows * height, : columns * width]
    patches = whole.reshape(*latents.shape[:2], frames, depth, rows, height, columns, width)
    tokens = patches.permute(0, 2, 4, 6, 1, 3, 5, 7).flatten(4).flatten(1, 3)
    return functional.linear(tokens.contiguous(), conv.weight.flatten(1), conv.bias)


def _join_patches(tokens: Tensor, grid: list[int], patch: tuple[int, ...]) -> Tensor:
    batch, sizes = tokens.shape[0], [count * size for count, size in zip(grid, patch, strict=True)]
    patches = tokens.reshape(batch, *grid, *patch, -1)
    return patches.permute(0, 7, 1, 4, 2, 5, 3, 6).reshape(batch, -1, *sizes)


def _is_supported_model(model: Any) -> bool:
    conv = model.patch_embedding
    return (
        is_plain(conv, nn.Conv3d)
        and has_dense_weight(conv)
        and (conv.stride, conv.padding) == (conv.kernel_size, (0, 0, 0))
        and are_layer_norms(model.norm_out)
    )


def _can_chain_blocks(model: Any) -> bool:
    return _is_supported_model(model) and all(
        is_only_swapped(block, WanTransformerBlock) and are_layer_norms(*_norms(block))
        for block in model.blocks
    )


def _model_forward(
    model: Any,
    _: Fusions,
    hidden_states: Tensor,
    timestep: Tensor,
    encoder_hidden_states: Tensor,
    *args: Any,
    **options: Any,
) -> Any:
    """Runs the blocks as one chain, so that each one's last sum is part of the next one's norm."""
    latents, prompt = hidden_states, encoder_hidden_states
    is_usual_call = not (args or has_options(options)) and timestep.ndim == 1
    if not (is_usual_call and _can_chain_blocks(model) and is_inference(model, latents, rank=5)):
        return WanTransformer3DModel.forward(model, latents, timestep, prompt, *args, **options)

    patch = model.patch_embedding.kernel_size
    grid = [extent // size for extent, size in zip(latents.shape[2:], patch, strict=True)]
    time, for_blocks, text = model.condition_embedder(timestep, prompt, None)[:3]
    rows, tables = _rows_first(for_blocks.reshape(time.shape[0], 6, -1)), model.rope(latents)
    video = Residual(_embed_patches(model.patch_embedding, latents, grid))
    for block in model.blocks:
        _run_block(block, video, text, rows, tables)
    shift, scale = _add_table(model, time[:, None])
    sample = _join_patches(model.proj_out(video.finish(model.norm_out, scale, shift)), grid, patch)
    return Transformer2DModelOutput(sample) if options.get("return_dict", True) else (sample,)


def _swap_model(model: nn.Module, swapper: Swapper) -> None:
    if is_plain(model, WanTransformer3DModel) and _is_supported_model(model):
        swapper.swap(model, _model_forward, ["adaln"])


RULES: tuple[Rule, ...] = (_swap_model, _swap_block, _swap_attention)
