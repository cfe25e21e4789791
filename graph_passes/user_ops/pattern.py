"""Turns a user's ONNX function into a pattern for the matcher.

The pattern has the function's ops and edges, and binds each tensor by its name in the function.
`agreement` then compares the attributes, constants and types.
"""

from collections.abc import Iterator, Sequence

import onnx

from trt_fuse.graph_passes.ir import dtypes
from trt_fuse.graph_passes.ir.graph import Graph, Node, Value
from trt_fuse.graph_passes.match import patterns
from trt_fuse.graph_passes.match.patterns import Match, Pattern
from trt_fuse.graph_passes.match.walks import CASTS, is_transparent_cast
from trt_fuse.graph_passes.user_ops.formula import defaults_of, generic_body


class FunctionPattern:
    """One spelling of a user's op: its `definition`, or another function that computes it."""

    def __init__(self, function: onnx.FunctionProto, definition: onnx.FunctionProto) -> None:
        self.function = function
        body = generic_body(function, defaults_of(definition))
        self._ops = {node.op for node in body.nodes} | {*CASTS, "Mul", "Div", "Pow", "Reciprocal"}
        self._patterns = {lenient: _compile(body, lenient) for lenient in (False, True)}
        # The last result comes first, because matching it usually finds the others.
        self._results = sorted(body.results, key=lambda value: -value.inputs[0].position)

    def matches(self, anchor: Node, lenient: bool = False) -> Iterator[Match]:
        """Yields the matches that end at `anchor`.

        A lenient match may have a tensor in place of a constant, or two tensors for one input.
        """
        compiled, (root, *others) = self._patterns[lenient], self._results
        if anchor.fault or (is_transparent_cast(anchor) and not _ends_in_cast(root)):
            return
        for value in anchor.outputs:
            for found in compiled[root](value, Match()):
                if anchor in found.nodes:
                    yield from self._with_results(others, found, compiled)

    def _with_results(
        self, results: Sequence[Value], so_far: Match, compiled: dict[Value, Pattern]
    ) -> Iterator[Match]:
        """Extends a match to the function's other results."""
        if not results:
            if all(name in so_far for name in self.function.input):
                yield so_far
        elif results[0].name in so_far:
            yield from self._with_results(results[1:], so_far, compiled)
        else:
            for value in self._downstream(so_far):
                for found in compiled[results[0]](value, so_far):
                    yield from self._with_results(results[1:], found, compiled)

    def _downstream(self, match: Match) -> Iterator[Value]:
        """Yields what the function's op types compute from the inputs that are matched so far."""
        seen = dict.fromkeys(match[b.name] for b in match.bindings if b.kind == "tensor")
        front = list(seen)
        for _ in range(2 * len(self.function.node)):
            readers = (node for value in front for node in value.outputs if node.op in self._ops)
            front = list(dict.fromkeys(v for n in readers for v in n.outputs if v not in seen))
            seen.update(dict.fromkeys(front))
            yield from front


def _compile(body: Graph, lenient: bool) -> dict[Value, Pattern]:
    """Returns a pattern for each tensor of the body."""
    compiled = {v: _input(v.name, lenient) for v in body.values.values() if not v.producer}
    # Tensors that depend on no input's elements. An exporter may have folded them to constants.
    foldable: set[Value] = set()
    for node in body.nodes:
        read = node.inputs[:1] if node.op == "CastLike" else node.inputs
        if node.op in ("Shape", "Size") or all(v in foldable or not v.name for v in read):
            foldable.update(node.outputs)
        for value in node.outputs:
            constant = patterns.constant(value.name)
            if node.op == "Constant":
                options = [patterns.tolerate(constant, _not_constant) if lenient else constant]
            else:
                options = [*_computed(node, value, compiled), *[constant] * (value in foldable)]
            compiled[value] = patterns.once(value.name, patterns.either(*options))
    return compiled


def _input(name: str, lenient: bool) -> Pattern:
    def explain(value: Value, so_far: Match) -> str:
        first = next(binding.value for binding in so_far.bindings if binding.name == name)
        return f"it reads {first.name!r} and {value.name!r} where the kernel has one {name}"

    pattern = patterns.tensor(name)
    return patterns.once(name, patterns.tolerate(pattern, explain) if lenient else pattern)


def _computed(node: Node, result: Value, compiled: dict[Value, Pattern]) -> Iterator[Pattern]:
    """Yields a pattern for each way in which a graph may spell the function's `node`."""
    is_required_cast = node.op == "Cast" and not _is_optional(node)

    def is_skipped(other: Node) -> bool:
        is_same_cast = other.op in ("Cast", "CastLike") and other.output.dtype == result.dtype
        return is_transparent_cast(other) and not (is_required_cast and is_same_cast)

    if _is_optional(node):
        yield patterns.capture(result.name, compiled[node.inputs[0]])
    for spelling in patterns.spellings(node):
        operands = (compiled[v] if v.name else patterns.omitted for v in spelling.operands)
        output = node.outputs.index(result)
        yield patterns.op(
            spelling.op, *operands, name=result.name, output=output, through=is_skipped
        )


def _not_constant(value: Value, _: Match) -> str:
    return f"{value.name!r} is not a small constant, as the kernel needs it to be"


def _is_optional(node: Node) -> bool:
    """Whether a graph may lack this cast. A Cast to half precision rounds, so it must be there."""
    is_widening = node.op == "Cast" and node.attrs["to"] in (dtypes.FP32, dtypes.FP64)
    return is_widening or node.op in ("CastLike", "Identity")


def _ends_in_cast(result: Value) -> bool:
    node = result.inputs[0]
    while _is_optional(node) and node.inputs[0].producer:
        node = node.inputs[0].producer
    return bool(node.op == "Cast")
