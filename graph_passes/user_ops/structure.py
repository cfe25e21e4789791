"""Lays a pattern over a graph, op by op. What the ops' attributes and constants are comes later.

Operand order, casts between float types and the spelling of a square or a quotient don't matter.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import onnx

from trt_fuse.graph_passes.ir import dtypes
from trt_fuse.graph_passes.ir.graph import Graph, Node, Value
from trt_fuse.graph_passes.match.walks import is_exact_cast, is_float_cast, origin, trace
from trt_fuse.graph_passes.user_ops.formula import defaults_of, outline

_COMMUTATIVE = ("Add", "And", "Equal", "Max", "Mean", "Min", "Mul", "Or", "Sum", "Xor")
_CASTS = ("Cast", "CastLike")


@dataclass(frozen=True)
class Pair:
    """A tensor of the pattern, and the graph's that stands in its place."""

    name: str
    value: Value
    # "node": the same op computes both. "constant": the graph has a constant. "": neither.
    kind: str = ""


@dataclass(frozen=True)
class Overlay:
    pairs: tuple[Pair, ...] = ()
    nodes: tuple[Node, ...] = ()
    # Each tensor that the graph reads where the pattern reads an input, by that input's name.
    reads: Mapping[str, tuple[Value, ...]] = field(default_factory=dict)
    # Where only a lenient search could go on.
    gaps: tuple[str, ...] = ()

    def value_of(self, name: str) -> Value | None:
        return next((pair.value for pair in self.pairs if pair.name == name), None)


@dataclass(frozen=True)
class _Reading:
    op: str
    operands: Sequence[Value]
    nodes: tuple[Node, ...]
    is_literal: bool = False


class Pattern:
    def __init__(self, function: onnx.FunctionProto, definition: onnx.FunctionProto) -> None:
        self.function = function
        self._body = outline(function, defaults_of(definition))
        self._foldable = _foldable(self._body)
        results = [self._body.values[name] for name in function.output]
        # The last first: the others are mostly on the way to it.
        self._results = sorted(results, key=lambda value: -value.inputs[0].position)

    def overlays(self, anchor: Node, lenient: bool = False) -> Iterator[Overlay]:
        """Those that end at `anchor`. A lenient one may lack a constant, or mix up inputs."""
        root, *others = self._results
        for value in anchor.outputs:
            for found in _Search(self._foldable, lenient).at(root, value, Overlay()):
                if anchor in found.nodes and (not _is_transparent(anchor) or _ends_in_cast(root)):
                    yield from self._with_results(others, found, lenient)

    def _with_results(
        self, results: Sequence[Value], so_far: Overlay, lenient: bool
    ) -> Iterator[Overlay]:
        if not results:
            if len(so_far.reads) == len(self.function.input):
                yield so_far
        elif so_far.value_of(results[0].name):
            yield from self._with_results(results[1:], so_far, lenient)
        else:
            for value in self._nearby(so_far):
                for found in _Search(self._foldable, lenient).at(results[0], value, so_far):
                    yield from self._with_results(results[1:], found, lenient)

    def _nearby(self, overlay: Overlay) -> Iterator[Value]:
        """What the pattern's own kinds of op compute from the inputs found so far."""
        ops = {node.op for node in self._body.nodes}
        ops |= {*_CASTS, "Identity", "Mul", "Div", "Pow", "Reciprocal"}
        seen = dict.fromkeys(origin(reads[0]) for reads in overlay.reads.values())
        front = list(seen)
        for _ in range(2 * len(self.function.node)):
            readers = (node for value in front for node in value.outputs if node.op in ops)
            front = list(dict.fromkeys(v for n in readers for v in n.outputs if v not in seen))
            seen.update(dict.fromkeys(front))
            yield from front


@dataclass(frozen=True)
class _Search:
    foldable: set[Value]
    lenient: bool

    def at(self, wanted: Value, value: Value, so_far: Overlay) -> Iterator[Overlay]:
        if not wanted.name or not value.name:  # an optional operand that is left out
            yield from [so_far] if wanted.name == value.name else []
        elif any(pair.name == wanted.name and pair.value is value for pair in so_far.pairs):
            yield so_far
        elif (step := wanted.producer) is None:
            yield from self._input(wanted.name, value, so_far)
        else:
            if _is_optional(step):
                yield from self.at(step.inputs[0], value, _with(so_far, Pair(wanted.name, value)))
            yield from self._computed(wanted, step, value, so_far)
            if value.constant is not None and wanted in self.foldable:
                yield _with(so_far, Pair(wanted.name, value, "constant"))
            elif self.lenient and step.op == "Constant":
                yield replace(so_far, gaps=(*so_far.gaps, _not_constant(value)))

    def _input(self, name: str, value: Value, so_far: Overlay) -> Iterator[Overlay]:
        earlier = so_far.reads.get(name, ())
        found = replace(so_far, reads={**so_far.reads, name: (*earlier, value)})
        if not earlier or origin(earlier[0]) is origin(value):
            yield _with(found, Pair(name, value))
        elif self.lenient:
            gap = f"it reads {earlier[0].name!r} and {value.name!r} where the kernel has one {name}"
            yield replace(found, gaps=(*found.gaps, gap))

    def _computed(
        self, wanted: Value, step: Node, value: Value, so_far: Overlay
    ) -> Iterator[Overlay]:
        def is_passed(node: Node) -> bool:
            is_sought = step.op in _CASTS and not _is_optional(step) and node.op in _CASTS
            return _is_transparent(node) and not (is_sought and node.output.dtype == wanted.dtype)

        source, casts = trace(value, is_passed)
        node = source.producer
        if node is None or node.fault or step.op == "Constant":
            return
        if step.outputs.index(wanted) != node.outputs.index(source):
            return
        for ours in _readings(step):
            for theirs in _readings(node):
                if ours.op != theirs.op or len(ours.operands) != len(theirs.operands):
                    continue
                kind = "node" if ours.is_literal and theirs.is_literal else ""
                found = _with(so_far, Pair(wanted.name, source, kind), *theirs.nodes, *casts)
                yield from self._all(ours.operands, theirs.operands, found)
                if ours.op in _COMMUTATIVE and len(set(theirs.operands)) == 2 == len(ours.operands):
                    yield from self._all(ours.operands, theirs.operands[::-1], found)

    def _all(
        self, wanted: Sequence[Value], values: Sequence[Value], so_far: Overlay
    ) -> Iterator[Overlay]:
        if not wanted:
            yield so_far
            return
        for found in self.at(wanted[0], values[0], so_far):
            yield from self._all(wanted[1:], values[1:], found)


def _foldable(body: Graph) -> set[Value]:
    """The tensors that depend on no input's elements, which a graph may have as constants."""
    found: set[Value] = set()
    for node in body.nodes:
        read = node.inputs[:1] if node.op == "CastLike" else node.inputs
        if node.op in ("Shape", "Size") or all(value in found or not value.name for value in read):
            found.update(node.outputs)
    return found


def _with(overlay: Overlay, pair: Pair, *nodes: Node) -> Overlay:
    return replace(overlay, pairs=(*overlay.pairs, pair), nodes=(*overlay.nodes, *nodes))


def _not_constant(value: Value) -> str:
    return f"{value.name!r} is not a small constant, as the kernel needs it to be"


def _is_transparent(node: Node) -> bool:
    return is_exact_cast(node) or is_float_cast(node)


def _is_optional(step: Node) -> bool:
    """A pattern that casts to half precision by name means that rounding."""
    is_widening = step.op == "Cast" and step.attrs["to"] in (dtypes.FP32, dtypes.FP64)
    return is_widening or step.op in ("CastLike", "Identity")


def _ends_in_cast(result: Value) -> bool:
    step = result.inputs[0]
    while _is_optional(step) and step.inputs[0].producer:
        step = step.inputs[0].producer
    return bool(step.op == "Cast")


def _readings(node: Node) -> Iterator[_Reading]:
    """The node as it is written, then as the other ops that compute the same."""
    operands = list(node.inputs)
    if node.op in _CASTS or has_axes(node):
        del operands[1:]
    while operands and not operands[-1].name:
        operands.pop()
    yield _Reading("Cast" if node.op in _CASTS else node.op, operands, (node,), is_literal=True)
    if node.op == "Pow" and _number(operands[1]) == 2:
        yield _Reading("Mul", [operands[0]] * 2, (node,))
    elif divisor := _inverted(node):
        yield _Reading("Reciprocal", [divisor], (node,))
    elif node.op == "Mul":
        for factor, other in (operands, operands[::-1]):
            inverse, casts = trace(other, _is_transparent)
            if inverse.producer and (divisor := _inverted(inverse.producer)):
                yield _Reading("Div", [factor, divisor], (node, inverse.producer, *casts))


def has_axes(node: Node) -> bool:
    """Whether its axes are an attribute in one opset and an input in another."""
    return node.op.startswith("Reduce") or node.op in ("Squeeze", "Unsqueeze")


def _inverted(node: Node) -> Value | None:
    is_float = node.output.dtype in (*dtypes.FLOATS, dtypes.UNKNOWN) and not node.fault
    is_inverse = node.op == "Reciprocal" or (node.op == "Div" and _number(node.inputs[0]) == 1)
    return node.inputs[-1] if is_float and is_inverse else None


def _number(value: Value) -> object:
    """A pattern's CastLike has no type before it has inputs, so no value either."""
    return value.scalar or trace(value, lambda node: node.op == "CastLike")[0].scalar
