"""The kernels' arithmetic in NumPy, which measures their error on a machine with no GPU."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from trt_fuse.plugins.ops.attention_8bit.spec import by_head, prepare
from trt_fuse.plugins.spec import Array

TILE = 128  # keys that share a scale
MEAN_SAMPLES = 32
_FP8 = ml_dtypes.float8_e4m3fn
_LARGEST_VALUE = 256


def emulate(attributes: Mapping[str, Any], inputs: Sequence[Array], fp8: bool = True) -> Array:
    """Returns the plugin's output. `fp8` chooses Hopper's kernel over that of other GPUs."""
    with np.errstate(all="ignore"):
        return by_head(functools.partial(attend, fp8=fp8), prepare(attributes, inputs))


def attend(q: Array, k: Array, v: Array, keep: Array, scale: float, fp8: bool = True) -> Array:
    """Returns the attention of one head. Q, K and V are (tokens, size), and `keep` is (keys,)."""
    q, k, v = (np.asarray(x, np.float32) for x in (q, k, v))
    sums = np.zeros((len(q), v.shape[1] + 1), np.float32)  # the last column is the denominator
    if not keep.any():
        return sums[:, :-1]
    queries, query_scales = _to_int8(q * (scale * math.log2(math.e)), axis=1)
    centred = k - _sampled_mean(k, keep)
    reference = np.full((len(q), 1), -np.inf, np.float32)
    for start in range(0, len(k), TILE):
        kept = np.flatnonzero(keep[start : start + TILE])
        if not len(kept):
            continue
        # A key that doesn't count repeats the nearest earlier one that does, and has no value.
        rows = kept[np.searchsorted(kept, np.arange(TILE), "right") - 1]
        keys, key_scale = _to_int8(centred[start + rows], axis=None)
        values = _rounded_values(v[start + rows], fp8) * (rows == np.arange(TILE))[:, None]
        unit = query_scales * key_scale
        for step in np.split(np.arange(TILE), 1 if fp8 else 2):
            scores = queries @ keys[step].T
            best = scores.max(1, keepdims=True)
            weights = _exp2((scores - best) * unit, fp8)
            raised = np.maximum(reference, best * unit)
            sums *= np.exp2(reference - raised)
            sums += np.exp2(best * unit - raised) * (weights @ values[step])
            reference = raised
    return sums[:, :-1] / sums[:, -1:]


def _sampled_mean(k: Array, keep: Array) -> Array:
    samples = (2 * np.arange(MEAN_SAMPLES) + 1) * len(k) // (2 * MEAN_SAMPLES)
    samples = samples[keep[samples]]
    return np.asarray(k[samples].sum(0) / max(len(samples), 1))


def _scale(x: Array, axis: int | None, largest: float) -> Array:
    return np.asarray(np.maximum(np.abs(x).max(axis, keepdims=True), 1e-30) / largest)


def _to_int8(x: Array, axis: int | None) -> tuple[Array, Array]:
    scale = _scale(x, axis, 127)
    return np.rint(x / scale), scale


def _exp2(exponents: Array, fp8: bool) -> Array:
    """Takes each probability's bit pattern as linear in its exponent, as the kernels do."""
    best, octave, bits, dtype = (126, 8, "u1", _FP8) if fp8 else (0x3F00, 1024, "u2", np.float16)
    patterns = np.fmax(np.rint(best + octave * exponents), 0).astype(bits)
    return np.asarray(patterns.view(dtype), np.float32)


def _rounded_values(v: Array, fp8: bool) -> Array:
    scale = _scale(v, None, _LARGEST_VALUE)
    rounded = (v / scale).astype(_FP8 if fp8 else np.float16).astype(np.float32) * scale
    return np.pad(rounded, [(0, 0), (0, 1)], constant_values=1)
