"""Asks the parser about each node alone, since it stops at the first that it can't import."""

import functools
import re
from collections.abc import Sequence

import onnx
from onnx import helper, numpy_helper

from trt_fuse.builder.common.backends import Backend
from trt_fuse.builder.common.child import ChildFailed, run_in_child
from trt_fuse.builder.obstacles.survey import Survey
from trt_fuse.builder.trt.parse import ParserError, first_errors
from trt_fuse.graph_passes.ir.evaluation import has_fixed_shape
from trt_fuse.graph_passes.ir.graph import Node, Value

# A lone node's inputs are network inputs, where the real ones may be computed from shapes.
_ABOUT_SHAPE_TENSORS = re.compile(r"isInFlight|shape tensor", re.IGNORECASE)
_ABOUT_SIZES = re.compile(r"dynamic|static|dimension|dims|shape|length|size|volume", re.IGNORECASE)
_ABOUT_CONSTANTS = re.compile(r"initializer|weight|constant|known", re.IGNORECASE)


def refused_nodes(
    backend: Backend, survey: Survey, known: Sequence[ParserError]
) -> list[tuple[Node, ParserError]]:
    """Returns the nodes that the parser refuses. `known` are its errors for the whole model."""
    outputs = {value.name for value in survey.graph.proto.output}
    nodes = [node for node in survey.nodes if not node.bodies]
    numbers: dict[bytes, int] = {}  # most nodes of a model are alike
    asked = [numbers.setdefault(_alone(survey, node, outputs), len(numbers)) for node in nodes]
    try:
        job = functools.partial(first_errors, backend, list(numbers), survey.model.folder)
        errors = run_in_child(job)
    except ChildFailed:  # a crash of the parser must not hide what is known already
        return []
    seen = {error.description for error in known}
    return [
        (node, error)
        for node, number in zip(nodes, asked, strict=True)
        if (error := errors[number]) is not None
        and (error.description in seen or _holds_in_the_model(survey, node, error))
    ]


def _holds_in_the_model(survey: Survey, node: Node, error: ParserError) -> bool:
    """Whether the error can't be due to something that the lone node's inputs leave unknown."""
    inputs = [value for value in node.inputs if value.name]
    if error.lacks_op or error.is_about_attribute:
        return True
    if _ABOUT_SHAPE_TENSORS.search(error.description):
        return False
    if not all(value.dtype and value.shape is not None for value in inputs):
        return False
    if _ABOUT_SIZES.search(error.description) and not all(map(has_fixed_shape, inputs)):
        return False
    # The parser may know the values of a tensor that is computed from constants and shapes.
    are_known_alike = all(_tensor_of(survey, v) is not None or survey.sources(v) for v in inputs)
    return are_known_alike or not _ABOUT_CONSTANTS.search(error.description)


def _alone(survey: Survey, node: Node, model_outputs: set[str]) -> bytes:
    """Returns a model of the one node, without its names."""
    graph = onnx.GraphProto(name="probe", node=[node.proto])
    (lone,) = graph.node
    lone.name = lone.doc_string = ""
    del lone.metadata_props[:]
    for index, value in enumerate(node.inputs):
        if not value.name:
            continue
        name = lone.input[index] = f"input_{index}"
        if (tensor := _tensor_of(survey, value)) is not None:
            graph.initializer.append(tensor)
            graph.initializer[-1].name = name
        else:
            graph.input.append(_declaration(name, value))
    for index, value in enumerate(node.outputs):
        lone.output[index] = value.name and f"output_{index}"
        if value.name in model_outputs:  # which may have types that other tensors can't
            graph.output.append(_declaration(lone.output[index], value))
    proto = survey.model.proto
    model = onnx.ModelProto(ir_version=proto.ir_version, opset_import=proto.opset_import)
    model.graph.CopyFrom(graph)
    return bytes(model.SerializeToString())


def _tensor_of(survey: Survey, value: Value) -> onnx.TensorProto | None:
    weight = survey.weight(value)
    if weight is None and value.constant is not None:
        return numpy_helper.from_array(value.constant)
    return weight


def _declaration(name: str, value: Value) -> onnx.ValueInfoProto:
    """What is unknown is guessed, which is enough to ask about operators and attributes."""
    sizes = ["?"] if value.shape is None else value.shape
    shape = [size if isinstance(size, int) else None for size in sizes]
    return helper.make_tensor_value_info(name, value.dtype or onnx.TensorProto.FLOAT, shape)
