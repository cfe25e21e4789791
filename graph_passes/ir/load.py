"""Builds the view of a model, in one pass over its nodes."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType

import onnx

from trt_fuse.errors import InputError
from trt_fuse.graph_passes.io.model_io import Model
from trt_fuse.graph_passes.io.proto_walk import nested_nodes, subgraphs
from trt_fuse.graph_passes.ir import dims, dtypes
from trt_fuse.graph_passes.ir.graph import (
    Context,
    FunctionId,
    Graph,
    Names,
    Node,
    TensorType,
    Value,
    callee_of,
    id_of,
    label_of,
)
from trt_fuse.graph_passes.ir.inference import infer, read_constant, read_type, schema_of
from trt_fuse.graph_passes.ir.order import given_names, names_read, with_dependencies

_FIRST_IR_WITH_DEFAULT_INPUTS = 4  # before it, every initializer had to be listed as an input


def load_graph(
    model: Model,
    type_rules: Mapping[str, Callable[[Node], list[TensorType]]],
    functions: Mapping[FunctionId, onnx.FunctionProto] = MappingProxyType({}),
) -> Graph:
    """Returns a view that edits `model.proto` in place when it is committed.

    `functions` stand in for those that the model lacks.
    """
    proto = model.proto
    context = Context(
        opset=standard_opset(proto.opset_import),
        folder=model.folder,
        names=Names(all_names(proto.graph)),
        functions={**functions, **{id_of(function): function for function in proto.functions}},
        type_rules=type_rules,
    )
    overridable = proto.ir_version >= _FIRST_IR_WITH_DEFAULT_INPUTS
    return _load(Graph(proto.graph, context), overridable=overridable)


def load_call(function: onnx.FunctionProto, arguments: Sequence[Value], folder: Path) -> Graph:
    """Returns a view of a function of standard ops alone, as it is for these arguments."""
    body = function_body(function, onnx.NodeProto())
    context = Context(standard_opset(function.opset_import), folder, Names(()), {}, {})
    return _load(Graph(body, context), arguments)


def standard_opset(imports: Sequence[onnx.OperatorSetIdProto]) -> int:
    return max((opset.version for opset in imports if opset.domain in ("", "ai.onnx")), default=0)


def all_names(graph: onnx.GraphProto) -> Iterator[str]:
    yield from given_names(graph)
    yield from (value.name for value in graph.value_info)
    for node in graph.node:
        yield node.name
        yield from node.output
        for body in subgraphs(node.attribute):
            yield from all_names(body)


def _load(graph: Graph, arguments: Sequence[Value] = (), *, overridable: bool = False) -> Graph:
    _load_given(graph, arguments, overridable)
    protos = list(graph.proto.node)
    declared = {value.name: value.type for value in (*graph.proto.value_info, *graph.proto.output)}
    for position, proto in enumerate(with_dependencies(protos, _producers(graph, protos))):
        reader = f"Node {label_of(proto)!r} ({proto.op_type})"
        inputs = [_look_up(graph, name, reader) if name else Value("") for name in proto.input]
        node = Node(proto, inputs, [Value(name) for name in proto.output])
        node.position = position
        if not _infer_composite(node, graph):
            infer(node, graph.context)
        if node.op in ("Shape", "Size") and not node.fault:
            inputs[0].shape_readers.append(node)
        for value in node.outputs:
            if value.name in declared:
                _fall_back_on(declared[value.name], value, node, graph.context)
            if value.name:
                graph.values[value.name] = value
        graph.nodes.append(node)
    for output in graph.proto.output:
        _look_up(graph, output.name, "An output of the graph").escapes = True
    return graph


def _load_given(graph: Graph, arguments: Sequence[Value], overridable: bool) -> None:
    graph.values = {name: Value(name) for name in given_names(graph.proto)}
    for index, declared in enumerate(graph.proto.input):
        value = graph.values[declared.name]
        read_type(value, declared.type, dims.named)
        if index < len(arguments) and not value.dtype and value.other_type is None:
            value.take_type(arguments[index])
            value.data = arguments[index].data
    replaceable = {value.name for value in graph.proto.input if overridable}
    for tensor in graph.proto.initializer:
        if tensor.name not in replaceable:
            read_constant(graph.values[tensor.name], tensor, graph.context.folder)
    for sparse in graph.proto.sparse_initializer:
        value = graph.values[sparse.values.name]
        value.dtype, value.shape = sparse.values.data_type, tuple(sparse.dims)


def _producers(graph: Graph, nodes: list[onnx.NodeProto]) -> dict[str, onnx.NodeProto]:
    producers: dict[str, onnx.NodeProto] = {}
    for node in nodes:
        for name in filter(None, node.output):
            if name in producers or name in graph.values:
                raise InputError(
                    f"Node {label_of(node)!r} ({node.op_type}) writes {name!r}, which is already "
                    "defined. Give each tensor its own name, or export the model again."
                )
            producers[name] = node
    return producers


def _look_up(graph: Graph, name: str, reader: str) -> Value:
    if name not in graph.values:
        if graph.parent is None:
            raise InputError(
                f"{reader} needs {name!r}, which no node, input or initializer provides. "
                "Export the model again."
            )
        outer = _look_up(graph.parent, name, reader)
        outer.escapes = True
        value = graph.values[name] = Value(name)
        graph.captured.add(value)
        value.take_type(outer)
        value.data = outer.data
    return graph.values[name]


def _fall_back_on(declared: onnx.TypeProto, value: Value, node: Node, context: Context) -> None:
    """Fills in unknown types from value_info, which is too often stale to override inference."""
    hint = Value(value.name)
    read_type(hint, declared, dims.named)
    if not value.dtype and value.other_type is None:
        value.dtype, value.other_type = hint.dtype, hint.other_type
    if value.shape is None and hint.shape is not None:
        is_custom = schema_of(node.op, context.opset) is None
        value.shape = hint.shape if is_custom else tuple(dims.unknown() for _ in hint.shape)


def _infer_composite(node: Node, graph: Graph) -> bool:
    """Loads the node's bodies, or the function that it calls. Returns False if it has neither."""
    function = graph.context.functions.get(callee_of(node.proto))
    if function is not None and node.op not in graph.context.type_rules:
        opset = standard_opset(function.opset_import)
        call = Graph(
            function_body(function, node.proto), dataclasses.replace(graph.context, opset=opset)
        )
        for value, result in zip(node.outputs, _load(call, node.inputs).results, strict=False):
            value.take_type(result)
            value.data = result.data
        return True
    bodies = [
        _load(Graph(body, graph.context, graph), _body_arguments(node))
        for body in subgraphs(node.proto.attribute)
    ]
    if not bodies:
        return False
    graph.bodies += bodies
    node.bodies = tuple(bodies)
    node.captures = tuple(graph.values[name] for name in names_read(node.proto))
    if node.op == "If":
        for value, *results in zip(node.outputs, *(b.results for b in bodies), strict=False):
            _merge(value, results)
    elif node.op in ("Loop", "Scan"):
        results = bodies[0].results[node.op == "Loop" :]  # a Loop's first is its condition
        for value, result in zip(node.outputs, results, strict=False):
            value.dtype, value.other_type = result.dtype, result.other_type
    return True


def _body_arguments(node: Node) -> list[Value]:
    """Returns types for a body's inputs, without shapes, which may change between iterations."""
    arguments = [Value("", value.dtype) for value in node.inputs]
    if node.op == "Loop":
        arguments[:2] = Value("", dtypes.INT64, ()), Value("", dtypes.BOOL, ())
    return arguments if node.op in ("Loop", "Scan") else []


def _merge(value: Value, branches: list[Value]) -> None:
    if branches:
        value.dtype, value.other_type = branches[0].dtype, branches[0].other_type
    if len({branch.rank for branch in branches}) == 1 and branches[0].shape is not None:
        sizes = zip(*(branch.shape or () for branch in branches), strict=True)
        value.shape = tuple(size[0] if len(set(size)) == 1 else dims.unknown() for size in sizes)


def function_body(function: onnx.FunctionProto, call: onnx.NodeProto) -> onnx.GraphProto:
    """The function's body as a graph, with the attributes of this call."""
    body = onnx.GraphProto(node=function.node)
    body.input.extend(onnx.ValueInfoProto(name=name) for name in function.input)
    body.output.extend(onnx.ValueInfoProto(name=name) for name in function.output)
    given = {a.name: a for a in (*function.attribute_proto, *call.attribute)}
    for node in list(nested_nodes(body.node)):
        for index, attribute in reversed(list(enumerate(node.attribute))):
            if attribute.ref_attr_name in given:
                name = attribute.name
                attribute.CopyFrom(given[attribute.ref_attr_name])
                attribute.name = name
            elif attribute.ref_attr_name:
                del node.attribute[index]
    return body
