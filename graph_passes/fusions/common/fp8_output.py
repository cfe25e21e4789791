"""Lets a plugin write FP8 itself, where only quantizers read its result.

    plugin -- Q -- DQ    =>    plugin -- DQ

TensorRT can't fold a Q into a plugin, so the Q would be one more pass over the tensor.
"""

from dataclasses import dataclass

import numpy as np

from trt_fuse.graph_passes.ir import dtypes
from trt_fuse.graph_passes.ir.graph import Node, Value
from trt_fuse.graph_passes.ir.quantize_ops import (
    DEQUANTIZE,
    FIRST_OPSET_WITH_FP8,
    QUANTIZE,
    TRT_DOMAIN,
    TRT_QUANTIZE,
)
from trt_fuse.graph_passes.ir.writer import Writer
from trt_fuse.graph_passes.match.walks import is_exact_cast, origin

_SMALLEST_SCALE = float(np.finfo(np.float32).smallest_normal)


@dataclass(frozen=True)
class Fp8Output:
    scale: float
    dequantizers: list[Node]
    skipped: list[Node]  # the quantizers, and the casts before them

    def dequantize(self, writer: Writer, levels: Value) -> Value:
        """Makes each DQ read `levels`. Returns one of their results."""
        for node in self.dequantizers:
            result = writer.copy(node, [levels, *node.inputs[1:]]).output
            writer.replace(node.output, result)
        return result


def fp8_output(result: Value) -> Fp8Output | None:
    """Finds the FP8 Q/DQ pairs that read `result`, if they share a scale and nothing else does."""
    skipped: list[Node] = []
    dequantizers: list[Node] = []
    scales, pending = set[float | None](), [result]
    while pending:
        value = pending.pop()
        if value.escapes:
            return None
        for node in value.readers:
            if node.fault or node.inputs[0] is not value:
                return None
            if node.op in DEQUANTIZE and value.dtype == dtypes.FP8:
                dequantizers.append(node)
                continue
            if node.op in QUANTIZE and node.output.dtype == dtypes.FP8:
                scales.add(_scale_of(node))
            elif not is_exact_cast(node):
                return None
            skipped.append(node)
            pending.append(node.output)
    if len(scales) != 1 or not dequantizers or (scale := scales.pop()) is None:
        return None
    return Fp8Output(scale, dequantizers, skipped)


def write_quantizer(writer: Writer, value: Value, scale: float) -> Value:
    """Defines an FP8 output. Before opset 19, only ModelOpt's operator has that type."""
    step = writer.constant(scale, value.dtype)
    if writer.opset < FIRST_OPSET_WITH_FP8:
        return writer.node(TRT_QUANTIZE, [value, step], domain=TRT_DOMAIN).output
    return writer.op("QuantizeLinear", value, step, writer.constant(0, dtypes.FP8))


def _scale_of(quantizer: Node) -> float | None:
    """Returns the scale if it is one known number, and values past the range saturate."""
    scale = quantizer.inputs[1].scalar or origin(quantizer.inputs[1]).scalar
    is_usable = scale is not None and _SMALLEST_SCALE <= scale < np.inf
    return float(scale) if is_usable and quantizer.attrs.get("saturate", 1) else None
