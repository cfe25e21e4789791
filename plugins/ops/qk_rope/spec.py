"""The RMSNorm, the joining of two streams and the rotary embedding of an attention's Q and K."""

from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from trt_fuse.plugins.ops.normalization import EPSILON
from trt_fuse.plugins.spec import INT32_MAX, Array, Attribute, OpSpec, choice, integer

_Tensor = TypeVar("_Tensor")


class Operands(NamedTuple, Generic[_Tensor]):
    heads: Sequence[_Tensor]  # Q and K of the first stream, then of the second
    weights: Sequence[_Tensor]  # of their norms, in that order
    tables: Sequence[_Tensor]  # cos and sin


def operands(inputs: Sequence[_Tensor], streams: int, norm: str) -> Operands[_Tensor]:
    """Sorts the plugin's inputs by their role."""
    count = 2 * streams
    first_table = count if norm == "none" else 2 * count
    return Operands(inputs[:count], inputs[count:first_table], inputs[first_table:])


def pairing(rotation: str, size: int) -> tuple[Array, Array, Array]:
    """Returns each rotated channel's partner, the sign of that partner, and their pair's index."""
    channels, half = np.arange(size), size // 2
    if rotation == "interleaved":
        return channels ^ 1, np.where(channels % 2, 1, -1), channels // 2
    return np.roll(channels, half), np.where(channels < half, -1, 1), np.tile(channels[:half], 2)


def unpacked(x: Array, layout: str, heads: int, size: int, offset: int) -> Array:
    """Returns an input as (batch, tokens, heads, size). The numbers describe a packed one."""
    if layout == "packed":
        return x[..., offset : offset + heads * size].reshape(*x.shape[:2], heads, size)
    return x.swapaxes(1, 2) if layout == "bhsd" else x


def normalize(x: Array, weight: Array, norm: str, epsilon: float) -> Array:
    axes = (3,) if norm == "head" else (2, 3)
    mean_square = np.square(x).sum(axes, keepdims=True) / weight.size
    return np.asarray(x / np.sqrt(mean_square + epsilon) * weight.reshape(x.shape[axes[0] :]))


def rotate(x: Array, cos: Array, sin: Array, rotation: str, rotary_size: int) -> Array:
    size = rotary_size or x.shape[-1]
    partners, signs, pairs = pairing(rotation, size)
    if cos.shape[-1] != size:
        cos, sin = cos[..., pairs], sin[..., pairs]
    rotated = x[..., :size] * cos[:, :, None] + signs * x[..., partners] * sin[:, :, None]
    return np.concatenate([rotated, x[..., size:]], -1)


def _reference(
    *inputs: Array,
    norm: str,
    epsilon: float,
    rotation: str,
    rotary_size: int,
    streams: int,
    input_layout: str,
    output_layout: str,
    head_size: int,
    query_heads: int,
    key_heads: int,
    query_offset: int,
    key_offset: int,
) -> list[Array]:
    heads, weights, tables = operands(inputs, streams, norm)

    def normalized(index: int) -> Array:
        count, start = (key_heads, key_offset) if index % 2 else (query_heads, query_offset)
        x = unpacked(heads[index], input_layout, count, head_size, start)
        return x if norm == "none" else normalize(x, weights[index], norm, epsilon)

    def result(side: int) -> Array:
        y = np.concatenate([normalized(index) for index in range(side, len(heads), 2)], 1)
        if rotation != "none":
            y = rotate(y, tables[0], tables[1], rotation, rotary_size)
        return y.swapaxes(1, 2) if output_layout == "bhsd" else y

    return [result(0), result(1)]


SPEC = OpSpec(
    name="qk_rope",
    plugin="QKRoPE",
    attributes={
        "norm": choice("none", "head", "all", default="none"),
        "epsilon": Attribute(1e-6, EPSILON.bounds, requirement=EPSILON.requirement),
        "rotation": choice("none", "interleaved", "halves", default="interleaved"),
        "rotary_size": Attribute(0, (0, INT32_MAX - 1), requirement="even and not negative"),
        "streams": Attribute(1, (1, 2), requirement="1 or 2"),
        "input_layout": choice("bshd", "bhsd", "packed", default="bshd"),
        "head_size": integer(0),
        "query_heads": integer(0),
        "key_heads": integer(0),
        "query_offset": integer(0, lowest=0),
        "key_offset": integer(0, lowest=0),
        "output_layout": choice("bshd", "bhsd", default="bshd"),
    },
    min_rank=3,
    max_rank=4,
    reference=_reference,
)
