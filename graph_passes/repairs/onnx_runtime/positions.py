"""Rotary embeddings, and T5's relative position bias."""

import math

import numpy as np

from trt_fuse.graph_passes.ir import dtypes
from trt_fuse.graph_passes.ir.graph import Value, require
from trt_fuse.graph_passes.repairs.onnx_runtime.formula import (
    MICROSOFT,
    Formula,
    defines,
    fixed_size,
    rank_of,
)


@defines(MICROSOFT + "RotaryEmbedding", is_packed_batching=0, scale=1.0)
def rotary_embedding(
    f: Formula,
    x: Value,
    positions: Value,
    cos: Value,
    sin: Value,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> list[Value]:
    require(rank_of(x) in (3, 4), "an input of rank 3 or 4")
    width = 2 * fixed_size(cos, 1)
    require(rotary_embedding_dim in (0, width), "caches half as wide as rotary_embedding_dim")
    if rank_of(positions) < 2:  # that of the first token
        offsets = f.range(f.size(x, -2))
        positions = f.unsqueeze(f("Add", offsets, f.scalar(positions)), 0)
    if x.rank == 4:
        return [rotate(f, x, positions, cos, sin, interleaved, heads_axis=1)]
    if rotary_embedding_dim:
        require(num_heads > 0, "num_heads beside rotary_embedding_dim")
        width = fixed_size(x, 2) // num_heads
    heads = f.view(x, 0, 0, -1, width)
    return [f.view(rotate(f, heads, positions, cos, sin, interleaved, heads_axis=2), 0, 0, -1)]


def rotate(
    f: Formula,
    x: Value,
    positions: Value,
    cos: Value,
    sin: Value,
    interleaved: int,
    heads_axis: int,
) -> Value:
    """Rotates as many channels of each head as the caches cover. `x` has rank 4."""
    half, head_size = fixed_size(cos, 1), fixed_size(x, 3)
    require(2 * half <= head_size, "caches at most half as wide as a head")
    cos, sin = (f.unsqueeze(f("Gather", cache, positions), heads_axis) for cache in (cos, sin))
    rest = [f.slice(x, 3, 2 * half, head_size)] if 2 * half < head_size else []
    if interleaved:
        pairs = f.view(f.slice(x, 3, 0, 2 * half) if rest else x, 0, 0, 0, half, 2)
        real, imaginary = f.pick(pairs, 4, 0), f.pick(pairs, 4, 1)
    else:
        real, imaginary = f.split(x, 3, [half, half])
    parts = [
        f("Sub", f("Mul", real, cos), f("Mul", imaginary, sin)),
        f("Add", f("Mul", imaginary, cos), f("Mul", real, sin)),
    ]
    if interleaved:
        pairs = f("Concat", *(f.unsqueeze(part, 4) for part in parts), axis=4)
        parts = [f.view(pairs, 0, 0, 0, 2 * half)]
    return f("Concat", *parts, *rest, axis=3)


@defines(MICROSOFT + "RelativePositionBias")
def relative_position_bias(
    f: Formula,
    table: Value,
    query_length: Value,
    key_length: Value,
    *,
    max_distance: int,
    is_bidirectional: int = 0,
) -> list[Value]:
    buckets, heads = fixed_size(table, 0), fixed_size(table, 1)
    queries, keys = (f.range(f.scalar(length)) for length in (query_length, key_length))
    distance = f.cast(f("Sub", keys, f.unsqueeze(queries, 1)), dtypes.FP32)  # Clip takes floats
    index = f.cast(
        f("Add", f("Clip", distance, -max_distance, max_distance), max_distance), dtypes.INT64
    )
    bucket_of = f.ints(_buckets(buckets, max_distance, bool(is_bidirectional)))
    by_head = f.view(table, 1, heads, buckets)  # the table is stored column by column
    return [f("Gather", f("Gather", by_head, bucket_of, axis=2), index, axis=2)]


def _buckets(count: int, max_distance: int, is_bidirectional: bool) -> list[int]:
    """The bucket of each distance from query to key, from -max_distance to max_distance."""
    count //= 2 if is_bidirectional else 1
    exact = count // 2
    require(0 < exact < max_distance <= 2**20, "a max_distance from its exact buckets up to 2**20")
    signed = np.arange(-max_distance, max_distance + 1)
    distance = np.abs(signed) if is_bidirectional else np.maximum(-signed, 0)
    # In FP32, as T5 computes it: a distance can lie on the edge of a bucket.
    ratio = np.maximum(distance, exact).astype(np.float32) / exact
    steps = np.log(ratio) / math.log(max_distance / exact) * (count - exact)
    bucket = np.where(distance < exact, distance, np.minimum(exact + steps.astype(int), count - 1))
    return list(bucket + count * (is_bidirectional & (signed > 0)))
