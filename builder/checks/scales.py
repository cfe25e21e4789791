"""Finds the scale of each part of a tensor, such as a detector's boxes and its scores.

The values show the parts, so it doesn't matter how the model joined them. A value that is small
by chance is no part: it carries the error of its larger neighbours.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

_GAP = 8  # the least ratio between the scales of two parts
_ODDS = 1e4  # against such a gap arising by chance
_ODDS_WHEN_JOINED = 32  # the same, for values that the model computed apart
_NOISE = 1e-7  # of the tensor's scale: what is left of a cancellation in FP32
_RUN = 8  # neighbours that must all be small to count as a stretch
_LONGEST_PERIOD = 128
_MANY = 32  # values, whose peak then is a fair measure of their scale


def part_scales(magnitudes: NDArray[Any], joined: Sequence[NDArray[Any]] = ()) -> NDArray[Any]:
    """Returns the scale of each value's part, in a shape that broadcasts to `magnitudes`.

    `joined` are tensors that a Concat is known to have put into it. That shows a part too small
    to stand out by its values, such as the score of a single box.
    """
    whole = float(magnitudes.max(initial=0))
    scales = np.full((1,) * magnitudes.ndim, whole, magnitudes.dtype)
    telling = magnitudes > _NOISE * whole
    for axis, size in enumerate(magnitudes.shape):
        if size < 2 or whole == 0:
            continue
        others = tuple(a for a in range(magnitudes.ndim) if a != axis)
        peaks, counts = magnitudes.max(others), np.count_nonzero(telling, others)
        along = np.minimum.reduce(list(_groupings(peaks, np.asarray(counts))))
        if along.min() < whole:
            scales = np.minimum(scales, np.expand_dims(_with_slack(along), others))
    for part in joined:
        values = np.abs(part.astype(scales.dtype))
        values = values[(values > _NOISE * whole) & np.isfinite(values)]
        if values.size and _is_gap(whole / values.max(), values.size, _ODDS_WHEN_JOINED):
            own = np.minimum(scales, _with_slack(values.max()))
            scales = np.where(np.isin(magnitudes, values), own, scales)
    return scales


def _groupings(peaks: NDArray[Any], counts: NDArray[Any]) -> Iterator[NDArray[Any]]:
    """Yields the scales along one axis, for each way that parts may be laid out on it."""
    size = len(peaks)
    yield _split_at_gaps(peaks, counts)
    yield np.where(counts >= _MANY, _GAP * peaks, peaks.max())
    if size >= 2 * _RUN:  # flattened, then joined
        nearby = sliding_window_view(np.pad(peaks, _RUN // 2), _RUN + 1).max(-1)
        yield _split_at_gaps(nearby, counts)
    for period in range(2, min(size // _RUN, _LONGEST_PERIOD) + 1):  # joined, then flattened
        if size % period == 0:
            folded = peaks.reshape(-1, period).max(0), counts.reshape(-1, period).sum(0)
            yield np.tile(_split_at_gaps(*folded), size // period)


def _split_at_gaps(peaks: NDArray[Any], counts: NDArray[Any]) -> NDArray[Any]:
    """Groups slices by their peaks, and gives each the largest peak of its group.

    `counts` is the number of values in each slice that aren't zero. Slices without any join the
    smallest group.
    """
    order = np.argsort(peaks)
    order = order[counts[order] > 0]
    ranked, below = peaks[order], np.cumsum(counts[order])[:-1]
    is_last = _is_gap(ranked[1:] / ranked[:-1], below, _ODDS)
    tops = np.append(ranked[:-1][is_last], peaks.max())
    return tops[np.searchsorted(tops, peaks)]


def _is_gap(ratio: Any, count: Any, odds: float) -> Any:
    """The odds against `count` values all being `ratio` times below the next are ratio**count."""
    return (ratio >= _GAP) & (np.log(np.maximum(ratio, 1)) * count >= math.log(odds))


def _with_slack(scales: NDArray[Any]) -> NDArray[Any]:
    """A small part may be probabilities, whose relative error grows with their logit."""
    slack: NDArray[Any] = 1 - np.log(np.clip(scales, np.finfo(scales.dtype).tiny, 1))
    return np.asarray(scales * slack, scales.dtype)
