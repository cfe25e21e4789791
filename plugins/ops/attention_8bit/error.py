"""Measures the op's relative L2 error on a sample of its heads and queries, with all their keys."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from trt_fuse.plugins.harness.accuracy import relative_error
from trt_fuse.plugins.ops.attention_8bit import emulation
from trt_fuse.plugins.ops.attention_8bit.spec import SPEC, attend_exactly, operands
from trt_fuse.plugins.ops.qk_rope import spec as qk_rope
from trt_fuse.plugins.spec import Array

_SAMPLES, _QUERIES = 2, 128
_FEWEST_HEADS, _KEYS_OF_ALL_HEADS = 4, 2**18  # so 64 heads at 4,096 keys
_TOKENS_AT_ONCE = 1024


def measure(
    attributes: Mapping[str, Any], inputs: Sequence[Array], output: Array | None = None
) -> float | None:
    """Returns the error of the plugin's `output`, or without one that of the emulation.

    It is at most 1, which is also what a stray NaN gives. It is None if no exact value is finite.
    """
    site = _Site({**SPEC.defaults, **attributes}, inputs)
    batch, _, heads, size = site.streams["query"][0].shape
    queries, keys = site.tokens("query"), site.tokens("key")
    rows = _choose(queries, _QUERIES)
    chosen = _choose(heads, max(_KEYS_OF_ALL_HEADS // max(keys, 1), _FEWEST_HEADS))
    shared = chosen * site.streams["key"][0].shape[2] // heads
    scale, fp8 = site.given["scale"] or size**-0.5, site.given["value_precision"] == "auto"
    pairs = []
    with np.errstate(all="ignore"):
        for sample in _choose(batch, _SAMPLES):
            q = site.read("query", sample, rows, chosen)
            k, v = (site.read(side, sample, np.arange(keys), shared) for side in ("key", "value"))
            for index, head in enumerate(chosen):
                given = (q[:, index], k[:, index], v[:, index], site.keep(sample), scale)
                if output is None:
                    actual = emulation.attend(*given, fp8).astype(inputs[0].dtype)
                else:
                    actual = output[sample, rows, head * size : (head + 1) * size]
                pairs.append([actual.astype(np.float32), attend_exactly(*given)])
    actual, exact = np.stack(pairs, 1) if pairs else np.empty((2, 0))
    finite = np.isfinite(exact)
    return (
        float(np.fmin(relative_error(actual[finite], exact[finite]), 1)) if finite.any() else None
    )


def _choose(count: int, most: int) -> Array:
    """Chooses at random, since even steps could fall in with an image's rows."""
    return np.sort(np.random.default_rng(0).permutation(count)[:most])


class _Site:
    """Reads parts of Q, K and V as the attention sees them, without preparing all of them."""

    def __init__(self, given: Mapping[str, Any], inputs: Sequence[Array]) -> None:
        self.given = given
        qk_inputs, values, self._mask = operands(inputs, given)
        heads, weights, self._tables = qk_rope.operands(qk_inputs, given["streams"], given["norm"])
        self._weights = {"query": weights[0::2], "key": weights[1::2], "value": ()}
        self.streams = {}
        for side, tensors in {"query": heads[0::2], "key": heads[1::2], "value": values}.items():
            layout = given["value_layout" if side == "value" else "input_layout"]
            count = given["query_heads" if side == "query" else "key_heads"]
            packing = (layout, count, given["head_size"], given[f"{side}_offset"])
            self.streams[side] = [qk_rope.unpacked(x, *packing) for x in tensors]

    def tokens(self, side: str) -> int:
        return sum(x.shape[1] for x in self.streams[side])

    def keep(self, sample: int) -> Array:
        if self._mask is None:
            return np.ones(self.tokens("key"), bool)
        return np.asarray(self._mask[sample % len(self._mask)] != 0)

    def read(self, side: str, sample: int, tokens: Array, heads: Array) -> Array:
        """Returns (tokens, heads, size) in FP32. `tokens` are sorted, and span both streams."""
        given, parts, start = self.given, [], 0
        for stream, x in enumerate(self.streams[side]):
            own = tokens[(start <= tokens) & (tokens < start + x.shape[1])]
            for part in np.array_split(own, len(own) // _TOKENS_AT_ONCE + 1):
                y = x[sample, part - start][None].astype(np.float32)
                if weights := self._weights[side]:
                    weight = weights[stream].astype(np.float32)
                    y = qk_rope.normalize(y, weight, given["norm"], given["epsilon"])
                y = y[:, :, heads]
                if self._tables and side != "value":
                    cos, sin = (
                        t[sample % len(t), part][None].astype(y.dtype) for t in self._tables
                    )
                    y = qk_rope.rotate(y, cos, sin, given["rotation"], given["rotary_size"])
                parts.append(y[0].astype(np.float32))
            start += x.shape[1]
        return np.concatenate(parts)
