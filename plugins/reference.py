"""Each op in float64 NumPy: what the tests and benchmarks hold the kernels to."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trt_fuse.plugins.host import Attributes

Array = NDArray[Any]

_ROUNDING = {"float32": 2.0**-24, "float16": 2.0**-11, "bfloat16": 2.0**-8}


def evaluate(op: str, attributes: Attributes, inputs: Sequence[Array]) -> list[Array]:
    wide = [array if array.dtype.kind == "i" else array.astype(np.float64) for array in inputs]
    with np.errstate(all="ignore"):
        return _OPS[op](*wide, **attributes)


def disagreement(actual: Array, expected: Array) -> str | None:
    """Describes the worst element beyond one rounding to `actual`'s type plus FP32's own error."""
    if actual.shape != expected.shape:
        return f"the shape is {actual.shape}, not {expected.shape}"
    if actual.dtype.kind == "i":
        differing = np.count_nonzero(actual != expected)
        return f"{differing} of {actual.size} values are wrong" if differing else None
    relative = _ROUNDING[actual.dtype.name] + 1e-5
    with np.errstate(all="ignore"):
        rounded = expected.astype(actual.dtype).astype(np.float64)
        actual = actual.astype(np.float64)
        excess = np.abs(actual - expected) / (relative * np.abs(expected) + 1e-5)
    excess[(actual == rounded) | (np.isnan(actual) & np.isnan(expected))] = 0
    excess[np.isnan(excess)] = np.inf
    if excess.size == 0 or excess.max() <= 1:
        return None
    worst = tuple(map(int, np.unravel_index(excess.argmax(), excess.shape)))
    wrong = f"{np.count_nonzero(excess > 1)} of {excess.size} values are wrong"
    return f"{wrong}; at {worst}, {actual[worst]} should be {expected[worst]}"


def _transpose_layernorm(
    x: Array, gamma: Array, beta: Array, *, epsilon: float = 1e-5, output_transposed: int = 0
) -> list[Array]:
    transposed = np.moveaxis(x, 1, -1)
    return [_standardized(transposed, epsilon) * gamma + beta, transposed][: 1 + output_transposed]


def _add_layernorm(
    x: Array,
    residual: Array,
    gamma: Array,
    beta: Array,
    bias: Array | float = 0.0,
    *,
    epsilon: float = 1e-5,
    with_bias: int = 0,
    output_sum: int = 0,
) -> list[Array]:
    total = x + residual + bias if with_bias else x + residual
    return [_standardized(total, epsilon) * gamma + beta, total][: 1 + output_sum]


def _groupnorm(
    x: Array,
    gamma: Array,
    beta: Array,
    addend: Array | float = 0.0,
    *,
    groups: int = 32,
    epsilon: float = 1e-5,
    activation: str = "none",
    with_addend: int = 0,
) -> list[Array]:
    images, channels, pixels = *x.shape[:2], math.prod(x.shape[2:])
    rows = x.reshape(images, channels, pixels) + (np.expand_dims(addend, -1) if with_addend else 0)
    grouped = _standardized(rows.reshape(images, groups, channels // groups * pixels), epsilon)
    y = (grouped.reshape(rows.shape) * gamma[:, None] + beta[:, None]).reshape(x.shape)
    return [y / (1 + np.exp(-y)) if activation == "silu" else y]


def _standardized(rows: Array, epsilon: float) -> Array:
    centred = rows - rows.sum(-1, keepdims=True) / rows.shape[-1]
    variance = np.square(centred).sum(-1, keepdims=True) / rows.shape[-1]
    return np.asarray(centred / np.sqrt(variance + epsilon))


def _geglu(x: Array, *, approximate: str = "none", gate_first: int = 0) -> list[Array]:
    value, gate = np.split(x, 2, -1)[:: -1 if gate_first else 1]
    if approximate == "tanh":
        share = (1 + np.tanh(math.sqrt(2 / math.pi) * (gate + 0.044715 * gate**3))) / 2
    else:
        share = np.vectorize(math.erfc, [float])(-gate / math.sqrt(2)) / 2
    return [value * gate * share]


def _softmax_cross_entropy(
    logits: Array,
    labels: Array,
    weights: Array | None = None,
    *,
    axis: int = 1,
    weighted: int = 0,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    from_probabilities: int = 0,
    extra_output: str = "none",
) -> list[Array]:
    rows = np.moveaxis(logits, axis, -1)
    classes = rows.shape[-1]
    weights = weights if weighted and weights is not None else np.ones(classes)
    log_p = np.log(rows) if from_probabilities else _log_softmax(rows, -1)

    if labels.dtype.kind == "i":
        losses, shares = _hard_losses(log_p, labels, weights, ignore_index, label_smoothing)
    else:
        targets = (1 - label_smoothing) * np.moveaxis(labels, axis, -1) + label_smoothing / classes
        losses = -(weights * targets * log_p).sum(-1)
        shares = np.ones_like(losses)

    total = losses.sum().reshape(1)
    loss = {"none": losses, "sum": total, "mean": total / shares.sum()}[reduction]
    if extra_output == "none":
        return [loss]
    return [loss, np.moveaxis(np.exp(log_p) if extra_output == "softmax" else log_p, -1, axis)]


def _hard_losses(
    log_p: Array, labels: Array, weights: Array, ignore_index: int | None, smoothing: float
) -> tuple[Array, Array]:
    """Each row's loss, and its share of what a mean divides by."""
    classes = log_p.shape[-1]
    ignored = np.asarray(labels == ignore_index)
    valid = (labels >= 0) & (labels < classes)
    index = np.where(valid, labels, 0)
    picked = np.take_along_axis(log_p, index[..., None], -1)[..., 0]
    losses = -(1 - smoothing) * weights[index] * picked
    if smoothing:
        losses -= smoothing / classes * (weights * log_p).sum(-1)
    losses = np.where(ignored, 0, np.where(valid, losses, np.nan))
    return losses, np.where(valid & ~ignored, weights[index], 0)


def _softmax(x: Array, *, axis: int = -1, log: int = 0, scale: float = 1.0) -> list[Array]:
    log_p = _log_softmax(scale * x, axis)
    return [log_p if log else np.exp(log_p)]


def _log_softmax(x: Array, axis: int) -> Array:
    shifted = x - x.max(axis, keepdims=True, initial=-np.inf)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis, keepdims=True)))


def _permute(x: Array, *, perm: str) -> list[Array]:
    return [x.transpose([int(axis) for axis in perm.split(",")])]


def _matmul(a: Array, b: Array, *, transpose_b: int = 0) -> list[Array]:
    return [a @ (b.swapaxes(-1, -2) if transpose_b else b)]


def _linear_cross_entropy(
    x: Array,
    weight: Array,
    labels: Array,
    bias: Array | float = 0,
    *,
    with_bias: int = 0,
    reduction: str = "mean",
    ignore_index: int | None = None,
) -> list[Array]:
    logits = x @ weight.T + (bias if with_bias else 0)
    return _softmax_cross_entropy(
        logits, labels, axis=-1, reduction=reduction, ignore_index=ignore_index
    )


_OPS: dict[str, Callable[..., list[Array]]] = {
    "TransposeLayerNorm": _transpose_layernorm,
    "SoftmaxCrossEntropy": _softmax_cross_entropy,
    "GroupNorm": _groupnorm,
    "AddLayerNorm": _add_layernorm,
    "GeGLU": _geglu,
    "AxisSoftmax": _softmax,
    "Permute": _permute,
    "DenseMatMul": _matmul,
    "BatchedMatMul": _matmul,
    "LinearCrossEntropy": _linear_cross_entropy,
}
