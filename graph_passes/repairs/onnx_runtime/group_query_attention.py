"""Causal attention with shared key heads, over a cache whose sequences differ in length."""

from trt_fuse.graph_passes.ir import dtypes
from trt_fuse.graph_passes.ir.graph import Value, require
from trt_fuse.graph_passes.repairs.onnx_runtime.attention import mix, scores_of, split_heads
from trt_fuse.graph_passes.repairs.onnx_runtime.formula import (
    MICROSOFT,
    Formula,
    defines,
    fixed_size,
    largest_of,
)
from trt_fuse.graph_passes.repairs.onnx_runtime.positions import rotate


@defines(
    MICROSOFT + "GroupQueryAttention",
    causal=1,
    k_quant_type="NONE",
    v_quant_type="NONE",
    qk_output=0,
    sliding_window_cache=0,
)
def group_query_attention(
    f: Formula,
    query: Value,
    key: Value | None,
    value: Value | None,
    past_key: Value | None,
    past_value: Value | None,
    last_positions: Value,
    total_length: Value,
    cos: Value | None = None,
    sin: Value | None = None,
    position_ids: Value | None = None,
    attention_bias: Value | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    softcap: float = 0.0,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = 0,
    qk_norm_epsilon: float = 0.0,  # of inputs that aren't supported
) -> list[Value]:
    require(smooth_softmax != 1, "a plain softmax, not smooth_softmax")
    require(kv_num_heads > 0 and num_heads % kv_num_heads == 0, "heads in whole groups")
    require(local_window_size != 0, "a window of at least one token")
    heads = [num_heads, kv_num_heads, kv_num_heads]
    if key and value:
        q, k, v = (split_heads(f, *pair) for pair in zip((query, key, value), heads, strict=True))
    else:
        q, k, v = f.split(split_heads(f, query, sum(heads)), 1, heads)

    # A first prompt is padded on the right. Later tokens end at each sequence's last position.
    length, total = f.size(q, 2), f.scalar(total_length)
    last = f.view(f.cast(last_positions, dtypes.INT64), -1, 1)
    is_prompt = f("Equal", length, total)
    start = f("Where", is_prompt, 0, f("Sub", f("Add", last, 1), length))
    positions = f("Add", start, f.range(length))
    if do_rotary:
        require(cos and sin, "cos_cache and sin_cache for do_rotary")
        assert cos and sin
        turns = positions
        if position_ids:  # a first prompt counts up from the first of them
            first = f.pick(f.view(position_ids, -1), 0, 0)
            turns = f("Where", is_prompt, f("Add", positions, first), position_ids)
        q, k = (rotate(f, x, turns, cos, sin, rotary_interleaved, heads_axis=1) for x in (q, k))
    k, v = _cached(f, past_key, k, start, total), _cached(f, past_value, v, start, total)

    group = num_heads // kv_num_heads
    scores = scores_of(f, q, _repeated(f, f.slice(k, 2, 0, total), group), scale)
    if softcap > 0:
        scores = f.scale(f("Tanh", f.scale(scores, 1 / softcap)), softcap)
    keys, queries = f.range(total), f.unsqueeze(positions, 1, 3)
    hidden = f("Or", f("Greater", keys, queries), f("Greater", keys, f.unsqueeze(last, 1, 3)))
    if local_window_size > 0:
        hidden = f("Or", hidden, f("Less", keys, f("Sub", queries, local_window_size - 1)))
    scores = f("Where", hidden, -largest_of(q.dtype), f.sum(scores, attention_bias))
    y = mix(f, scores, _repeated(f, f.slice(v, 2, 0, total), group))
    if local_window_size > 0:  # padding whose window holds no token
        is_empty = f("Greater", positions, f("Add", last, local_window_size - 1))
        y = f("Where", f.unsqueeze(is_empty, 2), 0, y)
    return [y, k, v]


def _cached(f: Formula, past: Value | None, new: Value, start: Value, total: Value) -> Value:
    """Each sequence's past up to its `start`, then `new`, then zeros to the end of the cache."""
    if past is None:
        return new
    capacity, length = f.size(past, 2), f.size(new, 2)
    slots = f.range(f("Where", f("Greater", total, capacity), total, capacity))
    offset = f("Sub", slots, start)
    is_filled = f("Less", offset, length)
    source = f("Where", f("Less", offset, 0), slots, f("Add", offset, capacity))
    source = f.unsqueeze(f("Where", is_filled, source, 0), 1, 3)
    indices = f("Expand", source, f.vector(1, fixed_size(new, 1), 1, fixed_size(new, 3)))
    gathered = f("GatherElements", f("Concat", past, new, axis=2), indices, axis=2)
    return f("Where", f.unsqueeze(is_filled, 1, 3), gathered, 0)


def _repeated(f: Formula, x: Value, times: int) -> Value:
    """Repeats each head of (B,N,T,H)."""
    if times == 1:
        return x
    copies = f("Expand", f.unsqueeze(x, 2), f.vector(1, 1, times, 1, 1))
    return f.view(copies, 0, fixed_size(x, 1) * times, -1, fixed_size(x, 3))
