"""Attention, written as MatMul, Softmax and MatMul, which TensorRT fuses into one kernel.

Shapes are given with B for the batch, N heads of H channels, S queries and T keys.
"""

from collections.abc import Sequence

from trt_fuse.graph_passes.ir import dtypes
from trt_fuse.graph_passes.ir.graph import Fault, Value, require
from trt_fuse.graph_passes.repairs.onnx_runtime.formula import (
    MICROSOFT,
    Formula,
    defines,
    fixed_size,
    largest_of,
    rank_of,
)


@defines(MICROSOFT + "Attention", do_rotary=0, past_present_share_buffer=0, rotary_embedding_dim=0)
def attention(
    f: Formula,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = -10000.0,
) -> list[Value]:
    width = fixed_size(weights, 1)
    sizes = qkv_hidden_sizes or [width // 3] * 3
    require(len(sizes) == 3 and sum(sizes) == width, "weights as wide as Q, K and V together")
    projected = f.split(f.sum(f("MatMul", x, weights), bias), 2, sizes)
    q, k, v = (split_heads(f, part, num_heads) for part in projected)
    if mask and mask.shape and mask.shape[1:] == (1,):
        mask = None  # the same for every key
    pasts = [f.pick(past, 0, index) for index in (0, 1)] if past else []
    y, k, v = _attend(
        f, q, k, v, pasts, mask, attention_bias, unidirectional, scale, mask_filter_value
    )
    if sizes[1] != sizes[2]:
        return [y]
    return [y, f("Concat", f.unsqueeze(k, 0), f.unsqueeze(v, 0), axis=0)]


@defines(MICROSOFT + "MultiHeadAttention")
def multi_head_attention(
    f: Formula,
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    bias: Value | None = None,
    mask: Value | None = None,
    attention_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    *,
    num_heads: int,
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = -10000.0,
) -> list[Value]:
    if key and value:
        parts = [query, key, value]
        if bias:
            width = fixed_size(query, 2)
            biases = f.split(bias, 0, [width, width, fixed_size(bias, 0) - 2 * width])
            # Keys and values that are in heads already come from a cache, and have their bias.
            parts = [f.sum(x, b) if x.rank == 3 else x for x, b in zip(parts, biases, strict=True)]
        q, k, v = (x if x.rank == 4 else split_heads(f, x, num_heads) for x in parts)
    else:
        packed = key or query
        require(rank_of(packed) == 5 and not value, "Q, K and V apart, or packed with rank 5")
        require(not bias, "its bias added beforehand, as its inputs are packed")
        unpacked = [f.transpose(f.pick(packed, 3, i), 0, 2, 1, 3) for i in range(2 if key else 3)]
        q, k, v = [split_heads(f, query, num_heads), *unpacked] if key else unpacked
    pasts = list(filter(None, (past_key, past_value)))
    require(len(pasts) != 1, "past keys and past values, or neither")
    return _attend(
        f, q, k, v, pasts, mask, attention_bias, unidirectional, scale, mask_filter_value
    )


@defines(MICROSOFT + "BiasSoftmax")
def bias_softmax(
    f: Formula, x: Value, bias: Value, *, is_inner_broadcast: int, axis: int = 1
) -> list[Value]:
    """The optimizer makes this of an Add and a Softmax, so the bias broadcasts as in an Add."""
    require(axis in (-1, rank_of(x) - 1), "to normalize over the last axis alone")
    return [f("Softmax", f("Add", x, bias), axis=axis)]


def split_heads(f: Formula, x: Value, heads: int) -> Value:
    """(B,S,N*H) to (B,N,S,H)."""
    require(rank_of(x) == 3, f"{x.name!r} to have rank 3")
    require(heads > 0, "at least one head")
    width = x.shape and x.shape[2]
    if isinstance(width, int):
        require(width % heads == 0, "a number of heads that divides the channels")
    head_size = width // heads if isinstance(width, int) else -1
    return f.transpose(f.view(x, 0, 0, heads, head_size), 0, 2, 1, 3)


def scores_of(f: Formula, q: Value, k: Value, scale: float) -> Value:
    """Scales the queries, since the unscaled product may overflow FP16. 0 is the default scale."""
    if scale or (q.shape and isinstance(q.shape[3], int)):
        q = f.scale(q, scale or fixed_size(q, 3) ** -0.5)
    else:
        q = f("Div", q, f.cast(f("Sqrt", f.cast(f.size(q, 3), dtypes.FP32)), q.dtype))
    return f("MatMul", q, f.transpose(k, 0, 1, 3, 2))


def mix(f: Formula, scores: Value, v: Value) -> Value:
    """Weighs the values by the softmax of the scores, and joins the heads."""
    y = f("MatMul", f("Softmax", scores, axis=3), v)
    return f.view(f.transpose(y, 0, 2, 1, 3), 0, 0, -1)


def _attend(
    f: Formula,
    q: Value,
    k: Value,
    v: Value,
    pasts: Sequence[Value],
    mask: Value | None,
    bias: Value | None,
    is_causal: int,
    scale: float,
    mask_filter_value: float,
) -> list[Value]:
    """Returns the result, and the keys and values with their past.

    A mask is added to the scores, as in ONNX Runtime. That decides the rows with no visible key.
    """
    length, past_length = f.size(q, 2), f.size(pasts[0], 2) if pasts else f.ints(0)
    is_square = q.shape and k.shape and q.shape[2] == k.shape[2]
    if pasts:
        k, v = (f("Concat", *pair, axis=2) for pair in zip(pasts, (k, v), strict=True))
    scores, keys = scores_of(f, q, k, scale), f.range(f.size(k, 2))
    lowest = -largest_of(q.dtype)
    penalty = zero = f.constant(0, q.dtype)
    if mask:
        visible = _visible_keys(f, mask, q, keys, past_length)
        penalty = f("Where", visible, zero, max(mask_filter_value, lowest))
        if mask_filter_value < lowest:  # it swamps the score, which its 16-bit stand-in doesn't
            scores = f("Where", visible, scores, 0)
    if is_causal:
        queries = f.unsqueeze(f.range(length), 1)
        future = f("Greater", keys, f("Add", queries, past_length))
        if not is_square:  # the last query sees every key
            future = f("And", future, f("Less", queries, f("Sub", length, 1)))
        penalty = f("Where", future, lowest, penalty)
    terms = [term for term in (penalty, bias) if term and term is not zero]
    return [mix(f, f("Add", scores, f.sum(*terms)) if terms else scores, v), k, v]


def _visible_keys(f: Formula, mask: Value, q: Value, keys: Value, past_length: Value) -> Value:
    """Returns booleans that broadcast to (B,N,S,T)."""
    match rank_of(mask):
        case 1:
            return f.unsqueeze(_within_bounds(f, mask, q, keys), 1, 2)
        case 2:
            mask = f.unsqueeze(mask, 1, 2)
        case 3:
            mask = f.unsqueeze(mask, 1)
        case 4:  # of the longest sequence
            total = f.size(keys, 0)
            mask = f.slice(f.slice(mask, 2, past_length, total), 3, 0, total)
        case rank:
            raise Fault(f"its mask has rank {rank}")
    return f("Greater", mask, 0)


def _within_bounds(f: Formula, bounds: Value, q: Value, keys: Value) -> Value:
    """`bounds` lists where each sequence ends. If it has 2B items, their starts follow."""
    bounds, batch = f.unsqueeze(f.cast(bounds, dtypes.INT64), 1), f.size(q, 0)
    if bounds.shape and q.shape and bounds.shape[0] == q.shape[0]:
        return f("Less", keys, bounds)
    has_starts = f.cast(f("Equal", f.size(bounds, 0), f.scale(batch, 2)), dtypes.INT64)
    rows = f.range(batch)
    starts = f("Gather", bounds, f("Add", rows, f("Mul", batch, has_starts)))
    before_start = f("Less", keys, f("Mul", starts, has_starts))
    return f("And", f("Less", keys, f("Gather", bounds, rows)), f("Not", before_start))
