"""The fusion of a user's op. It takes subgraphs that match a pattern, and calls by name."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import onnx

from trt_fuse.graph_passes.fusions import compiled_node
from trt_fuse.graph_passes.fusions.base import Fusion
from trt_fuse.graph_passes.fusions.common.casts import narrowed
from trt_fuse.graph_passes.ir import definition, dims, dtypes
from trt_fuse.graph_passes.ir.graph import Fault, Graph, Node, Value, callee_of, id_of
from trt_fuse.graph_passes.ir.writer import Writer
from trt_fuse.graph_passes.match.patterns import Match
from trt_fuse.graph_passes.match.site import Decline, Site, attempt
from trt_fuse.graph_passes.match.walks import origin, trace
from trt_fuse.graph_passes.user_ops.agreement import Mismatch, captured, compare, with_defaults
from trt_fuse.graph_passes.user_ops.formula import Parameters, defaults_of, instance
from trt_fuse.graph_passes.user_ops.pattern import FunctionPattern

_MAX_MATCHES = 64  # at one node; each symmetry of a pattern doubles their number


@dataclass(frozen=True)
class Use:
    """One site of a user's op, with the values that its parameters have there."""

    inputs: Sequence[Value]
    outputs: Sequence[Value]
    parameters: Parameters
    nodes: Sequence[Node] = ()


@dataclass(frozen=True)
class UserOp:
    name: str
    function: onnx.FunctionProto
    patterns: Sequence[FunctionPattern]
    # These raise Mismatch unless the kernel supports the inputs' types, and the whole site.
    admit_inputs: Callable[[Sequence[Value]], None]
    admit: Callable[[Use], None]

    def fusion(self) -> Fusion:
        return compiled_node.compiled_fusion(self.name, self._match, self.function)

    def _results_for(
        self, inputs: Sequence[Value], parameters: Parameters, opset: int
    ) -> list[Value]:
        """Returns the definition's typed outputs for these inputs, in a model of `opset`."""
        self.admit_inputs(inputs)
        body = _typed_body(self.function, inputs, parameters)
        try:
            definition.require_opset(body, opset)
        except Fault as fault:
            raise Mismatch("opset", str(fault)) from None
        results = body.results
        for value in results:
            if value.dtype not in compiled_node.BOUNDARY_TYPES:
                raise Mismatch("dtype", f"no plugin can write {dtypes.name(value.dtype)}")
        return results

    def _match(self, graph: Graph) -> Iterator[Site | Decline]:
        findings = [found for node in graph.nodes for found in attempt(self._site, graph, node)]
        # Part of a site, or of a near miss, often looks like a near miss of its own.
        taken = {node for found in findings if isinstance(found, Site) for node in found.nodes}
        for anchor in (found.anchor for found in findings if isinstance(found, Decline)):
            taken.update(node for node in self._nearest(anchor).nodes if node is not anchor)
        return (found for found in findings if isinstance(found, Site) or found.anchor not in taken)

    def _site(self, graph: Graph, anchor: Node) -> Site | None:
        is_call = callee_of(anchor.proto) == id_of(self.function)
        try:
            use = self._call(graph, anchor) if is_call else self._subgraph(graph, anchor)
        except Mismatch as mismatch:
            raise Decline(anchor, mismatch.code, mismatch.reason) from None
        if use is None:
            return None
        return Site(
            anchor, use.nodes, use.inputs, use.outputs, lambda writer, _: self._rewrite(writer, use)
        )

    def _call(self, graph: Graph, call: Node) -> Use:
        counts = len(self.function.input), len(self.function.output)
        tensors = (*call.inputs, *call.outputs)
        if (len(call.inputs), len(call.outputs)) != counts or not all(v.name for v in tensors):
            raise Mismatch("operand", "the kernel has {} input(s) and {} output(s)".format(*counts))
        self.admit_inputs(call.inputs)
        local = graph.context.functions[id_of(self.function)]
        parameters: Parameters
        if local == self.function:
            given = {a.name: onnx.helper.get_attribute_value(a) for a in call.proto.attribute}
            parameters = with_defaults(given, defaults_of(self.function))
        else:
            parameters = self._parameters_of(local, call)
        results = self._results_for(call.inputs, parameters, graph.context.opset)
        return self._admitted(Use(call.inputs, call.outputs, parameters, [call]), results)

    def _parameters_of(self, local: onnx.FunctionProto, call: Node) -> Parameters:
        """Matches the model's own function of that name against the kernel, for the parameters."""
        reason = "its function in the model is neither the kernel's definition nor a pattern of it"
        try:
            body = definition.typed(definition.bound(local, call.proto), call.inputs)
        except Fault:
            raise Mismatch("operand", reason) from None
        ends = [[body.values[name] for name in names] for names in (local.input, local.output)]
        for node in reversed(body.nodes):
            use = self._subgraph(body, node)
            if use and [list(use.inputs), list(use.outputs)] == ends:
                return use.parameters
        raise Mismatch("operand", reason)

    def _subgraph(self, graph: Graph, anchor: Node) -> Use | None:
        """Matches the subgraph that ends at `anchor`. Raises Mismatch for a near miss."""
        if any(value.data is not None for value in anchor.outputs):
            return None  # arithmetic on shapes or constants
        mismatches = []
        for pattern in self.patterns:
            for match in itertools.islice(pattern.matches(anchor), _MAX_MATCHES):
                for inputs in _input_choices(pattern, match):
                    try:
                        return self._use(graph, pattern, match, inputs)
                    except Mismatch as mismatch:
                        mismatches.append(mismatch)
        if mismatches:
            raise mismatches[0]
        if misses := self._nearest(anchor).misses:
            raise Mismatch("operand", misses[0])
        return None

    def _nearest(self, anchor: Node) -> Match:
        searches = (pattern.matches(anchor, lenient=True) for pattern in self.patterns)
        near = (found for search in searches for found in itertools.islice(search, _MAX_MATCHES))
        return min(near, key=lambda match: len(match.misses), default=Match())

    def _use(
        self, graph: Graph, pattern: FunctionPattern, match: Match, inputs: list[Value]
    ) -> Use:
        opset = graph.context.opset
        parameters = captured(pattern.function, match, defaults_of(self.function))
        self.admit_inputs(inputs)
        compare(_typed_body(pattern.function, inputs, parameters), match, opset)
        results = self._results_for(inputs, parameters, opset)
        outputs, nodes = [], list(match.nodes)
        for name, result in zip(pattern.function.output, results, strict=True):
            value = match[name]
            if value.dtype != result.dtype:
                value, casts = narrowed(value, result.dtype)
                nodes += casts
            outputs.append(value)
        # What only makes a constant may be shared with the rest of the graph.
        working = {node for node in nodes if node.output.data is None}
        use = Use(inputs, outputs, parameters, sorted(working, key=lambda node: node.position))
        _require_separate(use)
        return self._admitted(use, results)

    def _admitted(self, use: Use, results: Sequence[Value]) -> Use:
        for value, result in zip(use.outputs, results, strict=True):
            if value.dtype != result.dtype:
                given, wanted = dtypes.name(value.dtype), dtypes.name(result.dtype)
                raise Mismatch("dtype", f"{value.name!r} is {given}, and the kernel's is {wanted}")
            if value.shape is None or dims.conflict(value.shape, result.shape):
                given, wanted = dims.describe(value.shape), dims.describe(result.shape)
                raise Mismatch("shape", f"{value.name!r} is {given}, and the definition's {wanted}")
        self.admit(use)
        return use

    def _rewrite(self, writer: Writer, use: Use) -> Node:
        plugin = compiled_node.add_compiled(
            writer, self.name, self.function, use.inputs, use.parameters
        )
        inner = [node for node in use.nodes if set(node.outputs).isdisjoint(use.outputs)]
        writer.redirect_shape_readers(inner, *use.inputs)
        for old, new in zip(use.outputs, plugin.outputs, strict=True):
            new.shape = old.shape  # proven, and better known than ONNX can infer it
            writer.replace(old, new)
        return plugin


def _typed_body(function: onnx.FunctionProto, inputs: Sequence[Value], values: Parameters) -> Graph:
    """Returns the function's body, typed for `inputs`."""
    arguments = [Value("", value.dtype, value.shape) for value in inputs]
    try:
        return definition.typed(instance(function, values), arguments)
    except Fault as fault:
        raise Mismatch("operand", f"the kernel isn't defined for its inputs: {fault}") from None


def _input_choices(pattern: FunctionPattern, match: Match) -> Iterator[list[Value]]:
    """Yields the inputs as they are stored, then as the graph widens them, if it does."""
    reads = [[b.value for b in match.bindings if b.name == name] for name in pattern.function.input]
    stored = [origin(values[0]) for values in reads]
    widened = [
        next((value for value in values if value.dtype != source.dtype), source)
        for values, source in zip(reads, stored, strict=True)
    ]
    yield stored
    if widened != stored:
        yield widened


def _require_separate(use: Use) -> None:
    """Requires distinct outputs that no input depends on, as a plugin writes all at once."""
    inside = set(use.nodes)
    if len(set(use.outputs)) < len(use.outputs) or any(
        value.producer not in inside for value in use.outputs
    ):
        raise Mismatch("operand", "a result is a constant, or the same tensor as another")
    first = min(value.inputs[0].position for value in use.outputs)
    for value in use.inputs:
        node = trace(value, lambda n: n.op in ("Cast", "Identity") and n not in inside)[0].producer
        if node and node.inputs and (node in inside or node.position >= first):
            raise Mismatch("cycle", f"its input {value.name!r} may depend on its own results")
