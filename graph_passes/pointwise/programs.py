"""Turns a pointwise group into the program that NVRTC compiles."""

from collections.abc import Sequence

import numpy as np
import onnx
import onnx.parser
from numpy.typing import DTypeLike

from trt_fuse.errors import InputError
from trt_fuse.graph_passes.fusions import compiled_node
from trt_fuse.graph_passes.ir import definition
from trt_fuse.graph_passes.ir.dims import Shape
from trt_fuse.graph_passes.ir.dtypes import to_numpy
from trt_fuse.graph_passes.ir.graph import Fault, Node, Value
from trt_fuse.graph_passes.pointwise.lowering import lower
from trt_fuse.graph_passes.pointwise.structure import Structure, parse
from trt_fuse.plugins.jit.program import Program, pointwise_program

_HEADER = f'<domain: "group", opset_import: ["" : {onnx.defs.onnx_opset_version()}]> Group '


def structure_of(node: Node) -> Structure:
    """Parses the definition in a pointwise node. Raises InputError if it is invalid."""
    try:
        return parse(compiled_node.body_of(node))
    except Fault as fault:
        node.refuse(str(fault), "Fuse the original model again.")


def program_of(structure: Structure, ranks: Sequence[int]) -> Program:
    inputs, outputs = (
        [to_numpy(dtype) for dtype in side]
        for side in (structure.input_types, structure.output_types)
    )
    return pointwise_program(lower(structure), inputs, outputs, ranks)


def function_program(
    function: onnx.FunctionProto | str, types: Sequence[DTypeLike], ranks: Sequence[int]
) -> Program:
    """Returns the program for a function, or for text like "(x, b) => (y) { y = Add(x, b) }".

    Constants are scalar Constant nodes, which CastLike can give the type of an input.
    """
    function = read_function(function) if isinstance(function, str) else function
    tensors = [(dtype, ("n",) * rank) for dtype, rank in zip(types, ranks, strict=True)]
    return program_of(function_structure(function, tensors), ranks)


def read_function(text: str) -> onnx.FunctionProto:
    return onnx.parser.parse_function(_HEADER + text)


def function_structure(
    function: onnx.FunctionProto, inputs: Sequence[tuple[DTypeLike, Shape]]
) -> Structure:
    arguments = [
        Value("", onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)
        for dtype, shape in inputs
    ]
    try:
        return parse(definition.typed(function, arguments))
    except Fault as fault:
        raise InputError(f"No pointwise kernel computes this function: {fault}.") from fault
