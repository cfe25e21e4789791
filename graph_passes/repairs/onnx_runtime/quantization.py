"""ONNX Runtime's twins of QuantizeLinear and DequantizeLinear, which took new types earlier."""

from collections.abc import Callable

from trt_fuse.graph_passes.ir.graph import Value
from trt_fuse.graph_passes.repairs.onnx_runtime.formula import MICROSOFT, Formula, defines


def _twin_of(op: str) -> Callable[..., list[Value]]:
    @defines(MICROSOFT + op)
    def twin(
        f: Formula, x: Value, scale: Value, zero_point: Value | None = None, *, axis: int = 1
    ) -> list[Value]:
        # Before opset 13 there is one scale a tensor, and no axis.
        attrs = {} if scale.shape in ((), (1,)) else {"axis": axis}
        return [f(op, x, scale, *filter(None, [zero_point]), **attrs)]

    return twin


quantize, dequantize = _twin_of("QuantizeLinear"), _twin_of("DequantizeLinear")
