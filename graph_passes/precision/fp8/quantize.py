r"""Rewrites products in the form that TensorRT fuses into one FP8 GEMM.

    x                 x -- Q -- DQ      one scale
     \                            \
      MatMul    =>                 MatMul
     /                            /
    W                 W in FP8 -- DQ    one scale for each output channel
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx

from trt_fuse.errors import InputError
from trt_fuse.graph_passes.fusions.base import Fusion
from trt_fuse.graph_passes.io.model_io import Model
from trt_fuse.graph_passes.ir import dtypes
from trt_fuse.graph_passes.ir.commit import commit
from trt_fuse.graph_passes.ir.graph import Graph, Value
from trt_fuse.graph_passes.ir.load import standard_opset
from trt_fuse.graph_passes.ir.quantize_ops import FIRST_OPSET_WITH_FP8
from trt_fuse.graph_passes.ir.writer import Writer
from trt_fuse.graph_passes.precision.convert import Converted, Measure, NotMeasured, to_16_bits
from trt_fuse.graph_passes.precision.formats import NARROW_TYPES
from trt_fuse.graph_passes.precision.fp8.calibration import calibrate
from trt_fuse.graph_passes.precision.fp8.layers import (
    ALIGNMENT,
    SMALLEST_SIDE,
    Layer,
    quantizable_layers,
)
from trt_fuse.graph_passes.precision.fp8.rounding import quantize_weight
from trt_fuse.graph_passes.precision.weights import appending
from trt_fuse.graph_passes.repairs.opset import raise_opset
from trt_fuse.graph_passes.report import Conversion, Fp8Layer
from trt_fuse.graph_passes.user_ops.calls import write_out_calls
from trt_fuse.graph_passes.view import copy_of, open_view

_FIRST_IR_WITH_FP8 = 9
_NO_LAYERS = (
    "it has no unquantized 16-bit product with a stored matrix whose sides are multiples of "
    f"{ALIGNMENT} and at least {SMALLEST_SIDE}"
)
_NOT_MEASURED = "on these inputs, its layers hold only zeros or aren't finite. Pass other --inputs"
_GENERATED = (
    "The FP8 scales were calibrated on generated inputs, and real ones may saturate them. "
    "Pass real --inputs."
)


def convert_to_fp8(
    model: Model,
    calibration: Measure | Conversion,
    scratch: Callable[[], Path],
    extra: Sequence[Fusion] = (),
    has_real_inputs: bool = True,
) -> Converted:
    """Returns a copy of `model` in 16 bits, with FP8 in each product that is accurate enough.

    `calibration` measures the activations, or is an earlier conversion to repeat.
    """
    activations = calibration if callable(calibration) else calibration.out_of_range
    narrow = to_16_bits(model, activations, scratch, extra)
    if narrow.conversion is None:
        return narrow
    result = copy_of(narrow.model)
    layers = quantizable_layers(open_view(result, extra))
    if not layers:
        return _unquantized(model, narrow, _NO_LAYERS)
    _require_fp8_opset(result.proto)
    graph = open_view(result, extra)
    layers, warnings = quantizable_layers(graph), narrow.warnings
    if callable(calibration):
        try:
            judged = calibrate(write_out_calls(result, extra), layers, calibration)
        except NotMeasured as error:
            raise InputError(f"Cannot calibrate the FP8 scales: {error}.") from error
        warnings += () if has_real_inputs else (_GENERATED,)
    else:
        judged = calibration.layers
    scales = _scales_of(layers, judged)
    if not scales:
        was_measured = any(each.error is not None for each in judged)
        reason = "no layer is accurate enough in it" if was_measured else _NOT_MEASURED
        return _unquantized(model, narrow, reason, judged)
    quantized = _quantized(result, graph, scales, scratch)
    return Converted(quantized, narrow.source, _with_layers(narrow.conversion, judged), warnings)


def _with_layers(narrow: Conversion, judged: tuple[Fp8Layer, ...]) -> Conversion:
    return dataclasses.replace(narrow, precision="fp8", base=narrow.precision, layers=judged)


def _unquantized(
    model: Model, narrow: Converted, reason: str, judged: tuple[Fp8Layer, ...] = ()
) -> Converted:
    assert narrow.conversion is not None
    base = narrow.conversion.precision.upper()
    warnings = (*narrow.warnings, f"The model stays in {base}, with nothing new in FP8: {reason}.")
    if not narrow.conversion.converted and not judged:
        return Converted(model, warnings=warnings)
    return Converted(narrow.model, narrow.source, _with_layers(narrow.conversion, judged), warnings)


def _require_fp8_opset(proto: onnx.ModelProto) -> None:
    opset = standard_opset(proto.opset_import)
    if opset < FIRST_OPSET_WITH_FP8 and not raise_opset(proto, FIRST_OPSET_WITH_FP8):
        raise InputError(
            f"FP8 needs opset {FIRST_OPSET_WITH_FP8}, and ONNX can't convert this model from "
            f"{opset}. Export it at opset {FIRST_OPSET_WITH_FP8} or later."
        )
    if proto.ir_version < _FIRST_IR_WITH_FP8:
        proto.ir_version = _FIRST_IR_WITH_FP8


def _scales_of(layers: Sequence[Layer], judged: Sequence[Fp8Layer]) -> dict[Layer, float]:
    by_output = {layer.node.output.name: layer for layer in layers}
    if unknown := [each.node for each in judged if each.output not in by_output]:
        raise InputError(
            f"The engine was calibrated for a layer {unknown[0]!r}, which the model lacks. "
            "Pass the model that it was built from."
        )
    return {by_output[each.output]: each.scale for each in judged if each.scale}


def _quantized(
    model: Model, graph: Graph, scales: Mapping[Layer, float], scratch: Callable[[], Path]
) -> Model:
    """Edits `model` through `graph`, its view. One weight at a time is in memory."""
    activations: dict[tuple[Value, float], Value] = {}
    weights: dict[tuple[Value, bool, int, int], Value] = {}
    with appending(model, scratch) as store:

        def stored(name: str, values: np.ndarray) -> Value:
            tensor = store.add(graph.context.names.fresh(name), values)
            return Value(tensor.name, tensor.data_type, values.shape)

        for layer, scale in scales.items():
            node, x, axis = layer.node, layer.activation, layer.output_axis
            writer, matrix = Writer(graph, node), (layer.weight, layer.is_transposed, axis, x.dtype)
            if (x, scale) not in activations:
                step, zero = writer.constant(scale, x.dtype), writer.constant(0, dtypes.FP8)
                levels = writer.op("QuantizeLinear", x, step, zero)
                activations[x, scale] = writer.op("DequantizeLinear", levels, step, zero)
            if matrix not in weights:
                values, steps = quantize_weight(layer.operand(graph), axis, NARROW_TYPES[x.dtype])
                name = layer.weight.name
                operands = stored(f"{name}_fp8", values), stored(f"{name}_scale", steps)
                weights[matrix] = writer.op("DequantizeLinear", *operands, axis=axis)
            product = writer.copy(node, [activations[x, scale], weights[matrix], *node.inputs[2:]])
            product.name = product.proto.name = node.name
            writer.replace(node.output, product.output)
        commit(graph)
    return store.model
