"""The attention of the diffusion transformers: project, prepare Q and K, and attend."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from diffusers.models.attention_dispatch import AttentionBackendName, dispatch_attention_fn
from diffusers.models.normalization import RMSNorm
from torch import Tensor, nn

from trt_fuse.torch.swaps.layers import is_inference, ops
from trt_fuse.torch.swaps.linears import joined_linears
from trt_fuse.torch.swaps.lossy_attention import is_8bit_call, is_8bit_layer
from trt_fuse.torch.swaps.swap import Fusions, Rule, is_plain

Tables = Sequence[Tensor]  # cos and sin, each with a row for each token
_QK_NAMES = ("q", "k", "q2", "k2")


class Stream(NamedTuple):
    """The tokens of one modality, and their layers."""

    tokens: Tensor
    norms: Sequence[Any]  # of Q and K
    projections: Sequence[Any] = ()  # to Q, K and V. With none, `tokens` starts with those three
    context: Tensor | None = None  # what K and V are made of, if not of `tokens`

    @property
    def source(self) -> Tensor:
        return self.tokens if self.context is None else self.context


def attend(
    attention: Any,
    fusions: Fusions,
    streams: Sequence[Stream],
    tables: Tables | None = None,
    mask: Tensor | None = None,
    norm: str = "head",
) -> Tensor:
    """Attends over the streams' joined tokens, and returns (batch, tokens, heads x head size)."""
    size, first = _head_size(attention), streams[0]
    operands = _query_and_key(streams, attention.heads, size) | _norms(streams, norm)
    if tables is None:
        operands["rotation"] = "none"
    else:
        operands["cos"], operands["sin"] = (_as_table(table, operands["q"]) for table in tables)
    keys = sum(stream.tokens.shape[1] for stream in streams)
    is_lossy = first.context is None and is_8bit_layer(fusions, size)
    if is_lossy and is_8bit_call(first.tokens, keys, mask):
        keep = None if mask is None else mask.flatten(1)
        return ops.attention_8bit(**operands, **_values(streams, attention.heads, size), mask=keep)
    query, key = ops.qk_rope(**operands)
    value = _as_heads(_joined_values(streams, attention.inner_dim), size)
    # A processor without the attribute calls PyTorch's attention, whichever backend is active.
    backend = getattr(attention.processor, "_attention_backend", AttentionBackendName.NATIVE)
    return dispatch_attention_fn(query, key, value, mask, backend=backend).flatten(2)


def attention_sites(attention: Any, fusions: Fusions) -> list[str]:
    """Names the fusion that `attend` is for in this layer, if there is one."""
    is_cross = getattr(attention, "is_cross_attention", False)
    if not is_cross and is_8bit_layer(fusions, _head_size(attention)):
        return ["attention_8bit"]
    return [] if attention.norm_q is None else ["qk_rope"]


def attend_jointly(
    attention: Any,
    fusions: Fusions,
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
    mixed = attend(attention, fusions, streams[::order], tables, mask)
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
    """Whether `attention` has that processor, on one GPU, and no norms but qk_rope's."""
    norms = [attention.norm_q, attention.norm_k]
    if hasattr(attention, "add_q_proj") and attention.add_q_proj is not None:
        norms += [attention.norm_added_q, attention.norm_added_k]
    return (
        type(attention.processor) is processor
        and getattr(attention.processor, "_parallel_config", None) is None
        and (all(norm is None for norm in norms) or _are_like_rms_norms(norms))
    )


def can_attend(attention: Any, processor: type, x: Tensor) -> bool:
    return (
        is_supported_attention(attention, processor)
        and is_inference(attention, x)
        and (attention.norm_q is None or attention.norm_q.weight.dtype in (x.dtype, torch.float32))
    )


def _are_like_rms_norms(norms: Sequence[Any]) -> bool:
    return all(_is_rms_norm(norm) for norm in norms) and all(
        (n.eps, n.weight.dtype) == (norms[0].eps, norms[0].weight.dtype) for n in norms
    )


def _is_rms_norm(norm: Any) -> bool:
    is_known = is_plain(norm, nn.RMSNorm) or (is_plain(norm, RMSNorm) and norm.bias is None)
    return is_known and norm.weight is not None and norm.eps is not None


def _added_stream(attention: Any, x: Tensor, packed: bool) -> Stream:
    norms = (attention.norm_added_q, attention.norm_added_k)
    if packed:
        return Stream(attention.to_added_qkv(x), norms)
    return Stream(x, norms, (attention.add_q_proj, attention.add_k_proj, attention.add_v_proj))


def _head_size(attention: Any) -> int:
    return int(attention.inner_dim // attention.heads)


def _query_and_key(streams: Sequence[Stream], heads: int, size: int) -> dict[str, Any]:
    """Returns the operators' arguments that give each stream's Q and K."""
    if streams[0].projections:
        inputs = [
            _as_heads(layer(x), size)
            for stream in streams
            for layer, x in zip(stream.projections, (stream.tokens, stream.source), strict=False)
        ]
        return dict(zip(_QK_NAMES, inputs, strict=False))
    return {
        **dict(zip(_QK_NAMES, [stream.tokens for stream in streams for _ in "qk"], strict=False)),
        "input_layout": "packed",
        "head_size": size,
        "query_heads": heads,
        "key_heads": heads,
        "key_offset": heads * size,
    }


def _norms(streams: Sequence[Stream], kind: str) -> dict[str, Any]:
    norms = [norm for stream in streams for norm in stream.norms]
    if norms[0] is None:
        return {}
    weights = {f"{name}_weight": norm.weight for name, norm in zip(_QK_NAMES, norms, strict=False)}
    return {**weights, "norm": kind, "epsilon": norms[0].eps}


def _values(streams: Sequence[Stream], heads: int, size: int) -> dict[str, Any]:
    """Returns the arguments that give each stream's V to attention_8bit."""
    if streams[0].projections:
        values, layout = [_as_heads(s.projections[2](s.source), size) for s in streams], {}
    else:
        values = [stream.tokens for stream in streams]
        layout = {"value_layout": "packed", "value_offset": 2 * heads * size}
    return {**dict(zip(("v", "v2"), values, strict=False)), **layout}


def _joined_values(streams: Sequence[Stream], width: int) -> Tensor:
    if streams[0].projections:
        return joined_linears([s.projections[2] for s in streams], [s.source for s in streams])
    values = [stream.tokens[..., 2 * width : 3 * width] for stream in streams]
    return values[0] if len(values) == 1 else torch.cat(values, 1)


def _as_heads(x: Tensor, head_size: int) -> Tensor:
    # Not unflatten, whose sizes the TorchScript exporter makes constant.
    return x.reshape(x.shape[0], x.shape[1], -1, head_size)


def _as_table(table: Tensor, like: Tensor) -> Tensor:
    table = table.to(like.device, like.dtype if table.dtype == like.dtype else torch.float32)
    return table[None] if table.ndim == 2 else table


RULES: tuple[Rule, ...] = ()
