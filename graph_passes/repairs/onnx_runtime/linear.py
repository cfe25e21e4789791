"""Products and convolutions, with the transposes, biases and activations fused into them."""

from collections.abc import Sequence
from typing import Any

from trt_fuse.graph_passes.ir import dtypes
from trt_fuse.graph_passes.ir.graph import Fault, Value, require
from trt_fuse.graph_passes.repairs.onnx_runtime.formula import (
    MICROSOFT,
    Formula,
    defines,
    largest_of,
    rank_of,
)

# The parameters of each activation, in the order that FusedConv lists them.
_ACTIVATIONS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("HardSwish", "Relu", "Sigmoid", "Softplus", "Softsign", "Tanh"), ()),
    **dict.fromkeys(("Elu", "LeakyRelu", "ThresholdedRelu"), ("alpha",)),
    "Clip": ("min", "max"),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
}


@defines(MICROSOFT + "FusedMatMul", MICROSOFT + "TransposeMatMul")
def fused_matmul(
    f: Formula,
    a: Value,
    b: Value,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> list[Value]:
    a, b = _transposed(f, a, transA, transBatchA), _transposed(f, b, transB, transBatchB)
    if a.dtype == dtypes.FP16 and abs(alpha) < 1:
        a, alpha = f.scale(a, alpha), 1  # the product may overflow before it is scaled
    return [f.scale(f("MatMul", a, b), alpha)]


@defines(MICROSOFT + "FusedGemm")
def fused_gemm(
    f: Formula, a: Value, b: Value, c: Value | None = None, *, activation: str = "", **attrs: Any
) -> list[Value]:
    names = [name for name in attrs if name.startswith("activation_")]
    parameters = {name.removeprefix("activation_"): attrs.pop(name) for name in names}
    return [_activated(f, f("Gemm", a, b, *filter(None, [c]), **attrs), activation, parameters)]


@defines(MICROSOFT + "FusedConv")
def fused_conv(
    f: Formula,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    residual: Value | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **attrs: Any,
) -> list[Value]:
    parameters = dict(zip(_ACTIVATIONS.get(activation, ()), activation_params, strict=False))
    y = f.sum(f("Conv", x, weights, *filter(None, [bias]), **attrs), residual)
    return [_activated(f, y, activation, parameters)]


@defines(MICROSOFT + "NhwcConv")
def nhwc_conv(
    f: Formula, x: Value, weights: Value, bias: Value | None = None, **attrs: Any
) -> list[Value]:
    x, weights = to_channels_first(f, x), to_channels_first(f, weights)
    return [to_channels_last(f, f("Conv", x, weights, *filter(None, [bias]), **attrs))]


@defines(MICROSOFT + "BiasAdd")
def bias_add(f: Formula, x: Value, bias: Value, skip: Value) -> list[Value]:
    return [f.sum(x, bias, skip)]


def to_channels_first(f: Formula, x: Value) -> Value:
    last = rank_of(x) - 1
    return f.transpose(x, 0, last, *range(1, last))


def to_channels_last(f: Formula, x: Value) -> Value:
    return f.transpose(x, 0, *range(2, rank_of(x)), 1)


def _transposed(f: Formula, x: Value, swaps_matrix: int, moves_batch: int) -> Value:
    """With `moves_batch`, the rows of the matrices are the first axis."""
    if not swaps_matrix and not moves_batch:
        return x
    axes = list(range(rank_of(x)))
    if moves_batch:
        axes[:-1] = axes[1:-1] + axes[:1]
    if swaps_matrix:
        axes[-2:] = reversed(axes[-2:])
    return f.transpose(x, *axes)


def _activated(f: Formula, x: Value, activation: str, parameters: dict[str, float]) -> Value:
    if not activation:
        return x
    if activation not in _ACTIVATIONS:
        raise Fault(f"its activation {activation!r} is no standard operator")
    if activation == "Clip":
        require(len(parameters) == 2, "both bounds for its Clip")
        largest = largest_of(x.dtype)
        return f("Clip", x, *(min(max(parameters[n], -largest), largest) for n in ("min", "max")))
    return f(activation, x, **parameters)
