"""Applies a definition to a node: to write it out, or only to learn the types of its outputs."""

import inspect
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, get_origin

import onnx

from trt_fuse.errors import InputError
from trt_fuse.graph_passes.ir.graph import (
    Context,
    Fault,
    Graph,
    Names,
    Node,
    TensorType,
    Value,
    require,
)
from trt_fuse.graph_passes.repairs.onnx_runtime import (  # noqa: F401  (they fill DEFINITIONS)
    activations,
    attention,
    group_query_attention,
    linear,
    normalization,
    positions,
    quantization,
)
from trt_fuse.graph_passes.repairs.onnx_runtime.formula import DEFINITIONS, Formula

# The opsets at which something that a definition uses first appears.
OPSETS = (11, 13, 14, 19, 21)


def write(graph: Graph, node: Node, inputs: Sequence[Value]) -> tuple[Formula, Sequence[Value]]:
    """Adds the node's definition to the graph. Raises Fault for a variant that has none."""
    definition = DEFINITIONS[node.op]
    attrs = dict(node.attrs)
    for name, supported in definition.only.items():
        if (given := attrs.pop(name, supported)) != supported:
            raise Fault(f"it has {name}={given}, and only {supported} can be rewritten")
    _, *parameters = inspect.signature(definition.write).parameters.values()
    _check_attributes(attrs, parameters)
    formula = Formula(graph, node)
    results = definition.write(formula, *_operands(inputs, parameters), **attrs)
    for unwritten in node.outputs[len(results) :]:
        if unwritten.escapes or unwritten.outputs:
            raise Fault(f"its optional output {unwritten.name!r} can't be rewritten")
    return formula, results


def try_out(node: Node, opset: int) -> Sequence[Value]:
    """Writes the definition into a scratch graph, which leaves the node's own as it is."""
    names = Names(value.name for value in node.inputs)
    scratch = Graph(onnx.GraphProto(), Context(opset, Path(), names, {}, {}))
    inputs = [Value(value.name, value.dtype, value.shape) for value in node.inputs]
    for copy, value in zip(inputs, node.inputs, strict=True):
        copy.data = value.data
    try:
        return write(scratch, node, inputs)[1]
    except InputError as error:
        raise Fault("its inputs have types or shapes that don't fit together") from error


def _output_types(node: Node) -> list[TensorType]:
    try:
        return [(result.dtype, result.shape) for result in try_out(node, OPSETS[-1])]
    except Fault:
        return []  # the repair reports it


# ONNX infers LayerNormalization itself, from opset 17.
TYPE_RULES: dict[str, Callable[[Node], list[TensorType]]] = dict.fromkeys(
    DEFINITIONS.keys() - {"LayerNormalization"}, _output_types
)


def _operands(
    inputs: Sequence[Value], parameters: Sequence[inspect.Parameter]
) -> list[Value | None]:
    formals = [p for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD]
    given = {index: value for index, value in enumerate(inputs) if value.name}
    for index, value in given.items():
        if index >= len(formals):
            raise Fault(f"its optional input {index} ({value.name!r}) can't be rewritten")
        if not value.dtype:
            raise Fault(f"the type of its input {value.name!r} is unknown")
    for index, formal in enumerate(formals):
        require(index in given or formal.annotation is not Value, f"input {index} ({formal.name})")
    return [given.get(index) for index in range(len(formals))]


def _check_attributes(attrs: dict[str, Any], parameters: Sequence[inspect.Parameter]) -> None:
    formals = {p.name: p for p in parameters if p.kind == p.KEYWORD_ONLY}
    passes_on_others = parameters[-1].kind == parameters[-1].VAR_KEYWORD
    if not passes_on_others and (unknown := sorted(attrs.keys() - formals.keys())):
        raise Fault(f"its attribute {unknown[0]} can't be rewritten")
    for name, formal in formals.items():
        kind = get_origin(formal.annotation) or formal.annotation
        is_right = isinstance(attrs.get(name, formal.default), kind)
        require(is_right, f"an attribute {name} of type {kind.__name__}")
