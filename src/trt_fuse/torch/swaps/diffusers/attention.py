"""The attention of the diffusion transformers: project, prepare Q and K, and attend."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from diffusers.models.attention_dispatch import AttentionBackendName, dispatch_attention_fn
from diffusers.models.normalization import RMSNorm
from torch import Tensor, nn

from trt_fuse.torch.swaps.layers import is_inference, ops
from trt_fuse.torch.swaps.linears import joined_linears
from trt_fuse.torch.swaps.swap import Rule, is_plain

Tables = Sequence[Tensor]  # cos and sin, each with a row for each token


class Stream(NamedTuple):
    """The tokens of one modality, and their layers."""

    tokens: Tensor
    norms: Sequence[Any]  # of Q and K
    projections: Sequence[Any] = ()  # to Q, K and V. With none, `tokens` starts with those three
    context: Tensor | None = None  # what K and V are made of, if not of `tokens`


def attend(
    attention: Any,
    streams: Sequence[Stream],
    tables: Tables | None = None,
    mask: Tensor | None = None,
    norm: str = "head",
) -> Tensor:
    """Attends over the streams' joined tokens, and returns (batch, tokens, heads x head size)."""
    head_size = attention.inner_dim // attention.heads
    if streams[0].projections:
        inputs, value, layout = _project(streams, head_size)
    else:
        inputs, value, layout = _unpack(streams, attention.heads, head_size)
    weights = [layer.weight for stream in streams for layer in stream.norms]
    absent = [None] * (4 - len(inputs))
    cos, sin = (None, None) if tables is None else [_as_table(t, value) for t in tables]
    query, key = ops.qk_rope(
        *(*inputs, *absent, *weights, *absent, cos, sin),
        norm=norm,
        epsilon=streams[0].norms[0].eps,
        rotation="none" if tables is None else "interleaved",
        **layout,
    )
    # A processor without the attribute calls PyTorch's attention, whichever backend is active.
    backend = getattr(attention.processor, "_attention_backend", AttentionBackendName.NATIVE)
    value = _as_heads(value, head_size)
    return dispatch_attention_fn(query, key, value, mask, backend=backend).flatten(2)


def attend_jointly(
    attention: Any,
    image: Tensor,
    text: Tensor,
    tables: Tables | None = None,
    mask: Tensor | None = None,
    *,
    packed: bool = False,
    text_first: bool = True,
) -> tuple[Tensor, Tensor]:
    """Attends over both streams, and returns the image's result and the text's, projected."""
    streams = [own_stream(attention, image, packed), _added_stream(attention, text, packed)]
    order = -1 if text_first else 1
    mixed = attend(attention, streams[::order], tables, mask)
    boundary = (text if text_first else image).shape[1]
    image, text = (mixed[:, :boundary], mixed[:, boundary:])[::order]
    # PyTorch adds the bias in a separate kernel unless the input is contiguous.
    if attention.to_add_out is not None:
        text = attention.to_add_out(text.contiguous())
    return project_out(attention, image.contiguous()), text


def own_stream(
    attention: Any, x: Tensor, packed: bool = False, context: Tensor | None = None
) -> Stream:
    norms = (attention.norm_q, attention.norm_k)
    if packed:
        return Stream(attention.to_qkv(x), norms)
    return Stream(x, norms, (attention.to_q, attention.to_k, attention.to_v), context)


def project_out(attention: Any, x: Tensor) -> Tensor:
    for layer in attention.to_out:
        x = layer(x)
    return x


def is_supported_attention(attention: Any, processor: type) -> bool:
    """Whether `attention` has that processor, on one GPU, and norms that qk_rope computes."""
    norms = [attention.norm_q, attention.norm_k]
    if hasattr(attention, "add_q_proj") and attention.add_q_proj is not None:
        norms += [attention.norm_added_q, attention.norm_added_k]
    return (
        type(attention.processor) is processor
        and getattr(attention.processor, "_parallel_config", None) is None
        and all(_is_rms_norm(norm) for norm in norms)
        and all((n.eps, n.weight.dtype) == (norms[0].eps, norms[0].weight.dtype) for n in norms)
    )


def can_attend(attention: Any, processor: type, x: Tensor) -> bool:
    return (
        is_supported_attention(attention, processor)
        and is_inference(attention, x)
        and attention.norm_q.weight.dtype in (x.dtype, torch.float32)
    )


def _is_rms_norm(norm: Any) -> bool:
    is_known = is_plain(norm, nn.RMSNorm) or (is_plain(norm, RMSNorm) and norm.bias is None)
    return is_known and norm.weight is not None and norm.eps is not None


def _added_stream(attention: Any, x: Tensor, packed: bool) -> Stream:
    norms = (attention.norm_added_q, attention.norm_added_k)
    if packed:
        return Stream(attention.to_added_qkv(x), norms)
    return Stream(x, norms, (attention.add_q_proj, attention.add_k_proj, attention.add_v_proj))


# Q and K of each stream, V of them all, and the attributes that tell qk_rope where Q and K lie.
_Operands = tuple[list[Tensor], Tensor, dict[str, Any]]


def _project(streams: Sequence[Stream], head_size: int) -> _Operands:
    sources = [stream.tokens if stream.context is None else stream.context for stream in streams]
    value = joined_linears([stream.projections[2] for stream in streams], sources)
    inputs = []
    for stream, source in zip(streams, sources, strict=True):
        inputs += [stream.projections[0](stream.tokens), stream.projections[1](source)]
    return [_as_heads(x, head_size) for x in inputs], value, {}


def _unpack(streams: Sequence[Stream], heads: int, head_size: int) -> _Operands:
    width = heads * head_size
    values = [stream.tokens[..., 2 * width : 3 * width] for stream in streams]
    layout = {
        "input_layout": "packed",
        "head_size": head_size,
        "query_heads": heads,
        "key_heads": heads,
        "key_offset": width,
    }
    inputs = [stream.tokens for stream in streams for _ in "qk"]
    return inputs, values[0] if len(values) == 1 else torch.cat(values, 1), layout


def _as_heads(x: Tensor, head_size: int) -> Tensor:
    # Not unflatten, whose sizes the TorchScript exporter makes constant.
    return x.reshape(x.shape[0], x.shape[1], -1, head_size)


def _as_table(table: Tensor, like: Tensor) -> Tensor:
    table = table.to(like.device, like.dtype if table.dtype == like.dtype else torch.float32)
    return table[None] if table.ndim == 2 else table


RULES: tuple[Rule, ...] = ()
