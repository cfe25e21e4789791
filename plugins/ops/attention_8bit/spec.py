"""Attention in 8 bits, on QKRoPE's inputs. The reference is exact attention."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from trt_fuse.plugins.ops.qk_rope import spec as qk_rope
from trt_fuse.plugins.spec import FLAG, FLOAT32_MAX, Array, Attribute, OpSpec, choice, integer

LARGEST_HEAD_SIZE = 128
HEAD_SIZES = range(2, LARGEST_HEAD_SIZE + 1, 2)
OLDEST_ARCH = 80
FEWEST_KEYS = 1024  # with fewer, quantizing costs about what the faster products save
ERROR_LIMIT = 0.05

_QK_ATTRIBUTES = {n: a for n, a in qk_rope.SPEC.attributes.items() if n != "output_layout"}
_Tensor = TypeVar("_Tensor")


class Attention(NamedTuple):
    """Plain attention's operands. Q, K and V are (batch, tokens, heads, size)."""

    q: Array
    k: Array
    v: Array
    keep: Array  # (batch, keys)
    scale: float


def operands(
    inputs: Sequence[_Tensor], attributes: Mapping[str, Any]
) -> tuple[Sequence[_Tensor], Sequence[_Tensor], _Tensor | None]:
    """Sorts the plugin's inputs into QKRoPE's, each stream's V, and the mask."""
    end = len(inputs) - attributes["with_mask"]
    start = end - attributes["streams"]
    return inputs[:start], inputs[start:end], inputs[-1] if attributes["with_mask"] else None


def prepare(attributes: Mapping[str, Any], inputs: Sequence[Array]) -> Attention:
    """Applies the norms and the rotation, and joins the streams. Attributes have defaults."""
    given = {**SPEC.defaults, **attributes}
    qk_inputs, values, mask = operands(inputs, given)
    q, k = qk_rope.SPEC.evaluate({name: given[name] for name in _QK_ATTRIBUTES}, qk_inputs)
    packing = [given[name] for name in ("value_layout", "key_heads", "head_size", "value_offset")]
    v = np.concatenate([qk_rope.unpacked(x, *packing) for x in values], 1)
    keep = np.broadcast_to(True if mask is None else mask != 0, k.shape[:2])
    return Attention(q, k, v, keep, given["scale"] or q.shape[3] ** -0.5)


def by_head(attend: Callable[[Array, Array, Array, Array, float], Array], x: Attention) -> Array:
    """Applies `attend` to each head of each sample. Returns (batch, tokens, heads x size)."""
    batch, tokens, heads, size = x.q.shape
    y = np.empty(x.q.shape)
    for b, h in np.ndindex(batch, heads):
        shared = h * x.k.shape[2] // heads
        y[b, :, h] = attend(x.q[b, :, h], x.k[b, :, shared], x.v[b, :, shared], x.keep[b], x.scale)
    return y.reshape(batch, tokens, heads * size)


def attend_exactly(q: Array, k: Array, v: Array, keep: Array, scale: float) -> Array:
    """Returns the attention of one head, which is zero if no key is kept."""
    scores = q @ k[keep].T * scale
    weights = np.exp(scores - scores.max(1, keepdims=True, initial=-np.inf))
    return np.asarray(weights / weights.sum(1, keepdims=True) @ v[keep].astype(q.dtype))


def _reference(*inputs: Array, **attributes: Any) -> list[Array]:
    return [by_head(attend_exactly, prepare(attributes, inputs))]


SPEC: OpSpec = OpSpec(
    name="attention_8bit",
    plugin="Attention8Bit",
    attributes={
        **_QK_ATTRIBUTES,
        "value_layout": _QK_ATTRIBUTES["input_layout"],
        "value_offset": integer(0, lowest=0),
        "scale": Attribute(0.0, (0, FLOAT32_MAX), requirement="finite and not negative"),
        "with_mask": FLAG,
        "value_precision": choice("auto", "fp16", default="auto"),
    },
    min_rank=3,
    max_rank=4,
    reference=_reference,
    opt_in=True,
    error_limit=ERROR_LIMIT,
)
