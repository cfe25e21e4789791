"""Replaces chosen calls of local functions by their bodies.

ONNX's inliner picks by function and not by call, and serialises the model, weights and all.
"""

import functools
from collections import ChainMap
from collections.abc import Callable, Collection, Iterable, Iterator

import onnx

from trt_fuse.errors import InputError
from trt_fuse.graph_passes.io.proto_walk import nested_nodes, subgraphs
from trt_fuse.graph_passes.ir.graph import DOMAIN, FunctionId, Names, callee_of, id_of, label_of
from trt_fuse.graph_passes.ir.inference import schema_of
from trt_fuse.graph_passes.ir.load import all_names, function_body, standard_opset
from trt_fuse.graph_passes.ir.order import arrange, given_names

# Names a call by its place in each graph, body and function that leads to it.
Call = tuple[int, ...]
NodeTest = Callable[[onnx.NodeProto], bool]


def inline(
    model: onnx.ModelProto,
    holding: NodeTest,
    also: Callable[[Call], bool] = lambda _: False,
    keep: Collection[FunctionId] = (),
) -> dict[str, tuple[Call, ...]]:
    """Inlines the calls that reach a node which passes `holding`, and those that pass `also`.

    Calls of the functions in `keep` stay. Functions that this leaves uncalled are dropped.
    Returns the calls that each new node, by name, came out of.
    """
    if not model.functions:
        return {}
    inliner = _Inliner(model, holding, also, keep)
    functions = inliner.functions.values()
    called_before = called_functions(model.graph.node, functions)
    inliner.flatten(model.graph, (), ())
    spare = [f for f in functions if id_of(f) not in called_before and not inliner.holds(id_of(f))]
    callers = [node for owner in (model.graph, *spare) for node in owner.node]
    kept = {*map(id_of, spare), *called_functions(callers, functions)}
    arrange(model.functions, [function for function in model.functions if id_of(function) in kept])
    return inliner.origins


def called_functions(
    nodes: Iterable[onnx.NodeProto], functions: Iterable[onnx.FunctionProto]
) -> dict[FunctionId, onnx.FunctionProto]:
    """Returns those of `functions` that `nodes` call, directly or through one another."""
    known, found, pending = {id_of(function): function for function in functions}, {}, [nodes]
    while pending:
        for key in map(callee_of, nested_nodes(pending.pop())):
            if key in known and key not in found:
                found[key] = known[key]
                pending.append(known[key].node)
    return found


class _Inliner:
    def __init__(
        self,
        model: onnx.ModelProto,
        holding: NodeTest,
        also: Callable[[Call], bool],
        keep: Collection[FunctionId],
    ) -> None:
        # A function that has a plugin's name would hide a missing plugin library.
        self.functions = {id_of(f): f for f in model.functions if f.domain != DOMAIN}
        self.origins: dict[str, tuple[Call, ...]] = {}
        self.holds = functools.cache(self._holds)
        self._model, self._holding, self._also, self._keep = model, holding, also, keep
        self._names = Names(all_names(model.graph))

    def flatten(self, graph: onnx.GraphProto, place: Call, calls: tuple[Call, ...]) -> None:
        arrange(graph.node, list(self._flattened(list(graph.node), place, calls)))

    def _flattened(
        self, nodes: list[onnx.NodeProto], place: Call, calls: tuple[Call, ...]
    ) -> Iterator[onnx.NodeProto]:
        for index, node in enumerate(nodes):
            here = (*place, index)
            if self._is_chosen(node, here):
                yield from self._flattened(self._body(node), here, (*calls, here))
                continue
            if calls:
                self.origins[node.name] = calls
            for number, body in enumerate(subgraphs(node.attribute)):
                self.flatten(body, (*here, number), calls)
            yield node

    def _holds(self, key: FunctionId) -> bool:
        return any(
            self._holding(node)
            or (callee_of(node) in self.functions and self.holds(callee_of(node)))
            for node in nested_nodes(self.functions[key].node)
        )

    def _is_chosen(self, node: onnx.NodeProto, call: Call) -> bool:
        key = callee_of(node)
        is_local = key in self.functions and key not in self._keep
        if not is_local or not (self.holds(key) or self._also(call)):
            return False
        function = self.functions[key]
        opsets = standard_opset(function.opset_import), standard_opset(self._model.opset_import)
        for inner in nested_nodes(function.node):
            schemas = [schema_of(inner.op_type, opset) for opset in opsets]
            versions = {schema and schema.since_version for schema in schemas}
            if opsets[1] and inner.domain in ("", "ai.onnx") and len(versions) > 1:
                if not self.holds(key):
                    return False
                raise InputError(
                    f"Node {label_of(node)!r} calls {function.name}, whose {inner.op_type} means "
                    f"one thing in its opset {opsets[0]} and another in the model's {opsets[1]}. "
                    "Export the model again without functions."
                )
        return True

    def _body(self, call: onnx.NodeProto) -> list[onnx.NodeProto]:
        function = self.functions[callee_of(call)]
        imported = {opset.domain for opset in self._model.opset_import}
        self._model.opset_import.extend(
            o for o in function.opset_import if o.domain not in imported
        )
        body, prefix = function_body(function, call), label_of(call)
        names = dict.fromkeys(function.input, "") | dict(
            zip(function.input, call.input, strict=False)
        )
        copies = []  # for a result that is also an argument, or another result
        for formal, actual in zip(function.output, call.output, strict=False):
            if actual and formal in names:
                copies.append(onnx.helper.make_node("Identity", [names[formal]], [actual]))
                copies[-1].name = self._names.fresh(f"{prefix}/Identity")
            elif actual:
                names[formal] = actual
        del body.input[:]
        rename(body, ChainMap(names, {"": ""}), prefix, self._names)
        return [*body.node, *copies]


def rename(graph: onnx.GraphProto, scope: ChainMap[str, str], prefix: str, names: Names) -> None:
    """Gives a body's nodes and tensors fresh names, apart from the tensors that `scope` maps."""

    def renamed(name: str) -> str:
        if name not in scope:
            scope[name] = names.fresh(f"{prefix}/{name}")
        return scope[name]

    for name in given_names(graph):
        scope[name] = names.fresh(f"{prefix}/{name}")
    sparse = (tensor.values for tensor in graph.sparse_initializer)
    for item in (*graph.input, *graph.initializer, *sparse, *graph.value_info, *graph.output):
        item.name = renamed(item.name)
    for node in graph.node:
        node.name = names.fresh(f"{prefix}/{node.name or node.op_type}")
        node.input[:] = map(renamed, list(node.input))
        node.output[:] = map(renamed, list(node.output))
    for node in graph.node:
        for body in subgraphs(node.attribute):
            rename(body, scope.new_child(), prefix, names)
