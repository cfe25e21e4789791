"""Validates and instantiates a user's definition or pattern: an ONNX function of standard ops."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import onnx
from onnx import AttributeProto

from trt_fuse.graph_passes.fusions.base import OLDEST_OPSET
from trt_fuse.graph_passes.io.proto_walk import subgraphs
from trt_fuse.graph_passes.ir import definition
from trt_fuse.graph_passes.ir.graph import DOMAIN, Graph
from trt_fuse.graph_passes.ir.inference import schema_of
from trt_fuse.graph_passes.ir.load import load_call, standard_opset

# The values of a function's attributes, such as an epsilon.
Parameters = Mapping[str, int | float]


@dataclass
class InvalidFunction(Exception):
    """Why a function can't be a definition or a pattern, and the node at fault, if any."""

    cause: str
    node: onnx.NodeProto | None = None


def defaults_of(function: onnx.FunctionProto) -> dict[str, int | float]:
    return {a.name: onnx.helper.get_attribute_value(a) for a in function.attribute_proto}


def call_of(function: onnx.FunctionProto, parameters: Parameters) -> onnx.NodeProto:
    call = onnx.helper.make_node(function.name, function.input, function.output)
    call.domain, call.overload = function.domain, function.overload
    call.attribute.extend(onnx.helper.make_attribute(*item) for item in parameters.items())
    return call


def instance(function: onnx.FunctionProto, parameters: Parameters) -> onnx.FunctionProto:
    """Returns the function with these values of its parameters filled in."""
    return definition.bound(function, call_of(function, parameters))


def generic_body(function: onnx.FunctionProto, parameters: Parameters) -> Graph:
    """Returns the body for unknown inputs and parameters. Only its constants have values."""
    body = load_call(instance(function, parameters), [], Path())
    varying: set[str] = set()
    for node in function.node:
        if any(references(node)) or not varying.isdisjoint(node.input):
            for name in filter(None, node.output):
                varying.add(name)
                body.values[name].data = None
    return body


def is_instance(bound: onnx.FunctionProto, function: onnx.FunctionProto, given: Parameters) -> bool:
    """Whether `bound` is the function with these parameters."""
    ours = instance(function, given)
    parts = ("input", "output", "node", "opset_import")
    return all(getattr(ours, part) == getattr(bound, part) for part in parts)


def references(node: onnx.NodeProto) -> Iterator[onnx.AttributeProto]:
    """Yields the node's attributes that take a parameter's value."""
    return (attribute for attribute in node.attribute if attribute.ref_attr_name)


def check_definition(function: onnx.FunctionProto) -> None:
    if function.domain == DOMAIN:
        raise InvalidFunction(f"the domain {DOMAIN!r} is reserved. Choose another")
    if function.domain in ("", "ai.onnx") and onnx.defs.has(function.name):
        raise InvalidFunction(
            f"{function.name} is a standard op. Give it another name, or a domain"
        )
    if function.attribute:
        name = function.attribute[0]
        raise InvalidFunction(
            f"attribute {name!r} needs a type and a default, as in <{name}: float = 1.0>"
        )
    for attribute in function.attribute_proto:
        if attribute.type not in (AttributeProto.INT, AttributeProto.FLOAT):
            raise InvalidFunction(f"attribute {attribute.name!r} must be one int or one float")
    _check_body(function, {a.name: a.type for a in function.attribute_proto})


def check_pattern(pattern: onnx.FunctionProto, defined: onnx.FunctionProto) -> None:
    """Validates a pattern, whose inputs and outputs stand for the definition's, in order."""
    counts = [(len(f.input), len(f.output)) for f in (pattern, defined)]
    if counts[0] != counts[1]:
        raise InvalidFunction(
            "it must have the definition's {} input(s) and {} output(s)".format(*counts[1])
        )
    _check_body(pattern, {a.name: a.type for a in defined.attribute_proto})


def _check_body(function: onnx.FunctionProto, parameters: Mapping[str, int]) -> None:
    opset, newest = standard_opset(function.opset_import), onnx.defs.onnx_opset_version()
    if not OLDEST_OPSET <= opset <= newest:
        raise InvalidFunction(
            f"it must import an opset from {OLDEST_OPSET} to {newest}. "
            'Begin with <domain: "mine", opset_import: ["" : 18]>'
        )
    for role, names in (("input", function.input), ("output", function.output)):
        if not names or len(set(names) - {""}) != len(names):
            raise InvalidFunction(f"it needs at least one {role}, and a different name for each")
    known = {"", *function.input}
    for node in function.node:
        if flaw := _flaw_of(node, opset, parameters):
            raise InvalidFunction(flaw, node)
        if unknown := [name for name in node.input if name not in known]:
            raise InvalidFunction(f"{unknown[0]!r} is neither an input nor computed above", node)
        if repeated := [name for name in node.output if name and name in known]:
            raise InvalidFunction(f"{repeated[0]!r} is defined twice", node)
        known.update(node.output)
    if missing := [name for name in function.output if name not in known - {*function.input}]:
        raise InvalidFunction(f"no node computes its output {missing[0]!r}")
    needed = set(function.output)
    for node in reversed(function.node):
        if needed.isdisjoint(filter(None, node.output)):
            raise InvalidFunction(f"no output depends on its {node.op_type}. Remove that", node)
        needed.update(node.input)
    if unread := [name for name in function.input if name not in needed]:
        raise InvalidFunction(f"nothing reads its input {unread[0]!r}")


def _flaw_of(node: onnx.NodeProto, opset: int, parameters: Mapping[str, int]) -> str | None:
    schema = schema_of(node.op_type, opset) if node.domain in ("", "ai.onnx") else None
    if schema is None or schema.deprecated:
        return f"{node.op_type} is not a standard op of opset {opset}"
    if any(subgraphs(node.attribute)) or "seed" in schema.attributes:
        return f"it can't use {node.op_type}, or any op that has a body or is random"
    if not schema.min_input <= len(node.input) <= schema.max_input:
        return f"{node.op_type} can't have {len(node.input)} input(s) in opset {opset}"
    given = {attribute.name: attribute.type for attribute in node.attribute}
    if unknown := [name for name in given if name not in schema.attributes]:
        return f"{node.op_type} has no attribute {unknown[0]!r} in opset {opset}"
    for name, formal in schema.attributes.items():
        kind = int(formal.type)  # type: ignore[call-overload]
        if (name in given or formal.required) and given.get(name) != kind:
            kind_name = AttributeProto.AttributeType.Name(kind).lower()
            return f"{node.op_type} needs {name!r} of type {kind_name}"
    for attribute in references(node):
        if parameters.get(name := attribute.ref_attr_name) != attribute.type:
            return f"@{name} is not an attribute of the definition, or has another type"
    return None
