"""GELU in its several forms."""

from trt_fuse.graph_passes.ir.graph import Value, require
from trt_fuse.graph_passes.match.gated_activation import ERF_SLOPE, TANH_CUBIC, TANH_SLOPE
from trt_fuse.graph_passes.repairs.onnx_runtime.formula import (
    MICROSOFT,
    Formula,
    defines,
    fixed_size,
)

_FIRST_OPSET_WITH_GELU = 20


@defines(MICROSOFT + "Gelu", MICROSOFT + "BiasGelu")
def gelu(f: Formula, x: Value, bias: Value | None = None) -> list[Value]:
    x = f.sum(x, bias)
    if f.opset >= _FIRST_OPSET_WITH_GELU:
        return [f("Gelu", x)]
    return [_gated_by(f, x, f("Erf", f.scale(x, ERF_SLOPE)))]


@defines(MICROSOFT + "FastGelu")
def fast_gelu(f: Formula, x: Value, bias: Value | None = None) -> list[Value]:
    x = f.sum(x, bias)
    if f.opset >= _FIRST_OPSET_WITH_GELU:
        return [f("Gelu", x, approximate="tanh")]
    wide = f.widen(x)  # the cube overflows FP16 from 41 up
    cubic = f.sum(wide, f.scale(f("Pow", wide, 3), TANH_CUBIC))
    return [f.cast(_gated_by(f, wide, f("Tanh", f.scale(cubic, TANH_SLOPE))), x.dtype)]


@defines(MICROSOFT + "GemmFastGelu")
def gemm_fast_gelu(f: Formula, x: Value, weights: Value, bias: Value | None = None) -> list[Value]:
    return fast_gelu(f, f("MatMul", x, weights), bias)


@defines(MICROSOFT + "QuickGelu")
def quick_gelu(f: Formula, x: Value, *, alpha: float = 1.702) -> list[Value]:
    return [f("Mul", x, f("Sigmoid", f.scale(x, alpha)))]


@defines(MICROSOFT + "BiasSplitGelu")
def bias_split_gelu(f: Formula, x: Value, bias: Value) -> list[Value]:
    half, odd = divmod(fixed_size(bias, 0), 2)
    require(not odd, "an even number of channels")
    value, gate = f.split(f.sum(x, bias), -1, [half, half])
    return [f("Mul", value, *gelu(f, gate))]


def _gated_by(f: Formula, x: Value, curve: Value) -> Value:
    return f("Mul", f.scale(x, 0.5), f("Add", curve, 1))
