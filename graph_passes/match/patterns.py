"""The pattern matcher. It matches a tree of ops backwards from a tensor.

    x = tensor("x")
    silu = op("Mul", x, op("Sigmoid", x))
    if match := find(silu, node.output):
        ...  # match["x"] is the input, and match.nodes are the nodes that a fusion would replace

A pattern needs no alternatives for the order of commutative operands, for casts between float
types, or for these spellings: Mul(a, a) also matches Pow(a, 2), Reciprocal(a) also matches
Div(1, a), and Div(a, b) also matches a Mul of a with either spelling of 1 / b.

The matcher compares op types and edges. Attributes, shapes and types are the caller's to check.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from types import EllipsisType
from typing import Literal, NamedTuple

from trt_fuse.graph_passes.ir import dtypes
from trt_fuse.graph_passes.ir.graph import Node, Value
from trt_fuse.graph_passes.match.walks import is_transparent_cast, origin, trace

_COMMUTATIVE = ("Add", "And", "Equal", "Max", "Mean", "Min", "Mul", "Or", "Sum", "Xor")


class Binding(NamedTuple):
    """A name in the pattern, the tensor that it matched, and the kind of pattern that it names."""

    name: str
    value: Value
    kind: Literal["tensor", "constant", "op", "capture"]


@dataclass(frozen=True)
class Match:
    """A match, or the part of one that has been found so far."""

    bindings: tuple[Binding, ...] = ()
    # From the result back to the inputs, with the casts between them. A node may appear twice.
    nodes: tuple[Node, ...] = ()
    # Why each `tolerate` pattern that failed did so.
    misses: tuple[str, ...] = ()

    def __getitem__(self, name: str) -> Value:
        """Returns the tensor that `name` matched: for a `tensor`, before any widening casts."""
        for binding in self.bindings:
            if binding.name == name:
                return origin(binding.value) if binding.kind == "tensor" else binding.value
        raise KeyError(name)

    def __contains__(self, name: str) -> bool:
        return any(binding.name == name for binding in self.bindings)

    def bind(self, binding: Binding) -> "Match":
        return Match((*self.bindings, binding), self.nodes, self.misses)


# Yields each way in which a tensor extends the match so far.
Pattern = Callable[[Value, Match], Iterator[Match]]


def find(pattern: Pattern, value: Value, **known: Value) -> Match | None:
    """Returns the first match that ends at `value`. `known` fixes some `tensor` names."""
    bindings = tuple(Binding(name, bound, "tensor") for name, bound in known.items())
    return next(pattern(value, Match(bindings)), None)


def op(
    op_type: str,
    *operands: Pattern | EllipsisType,
    name: str = "",
    output: int = 0,
    where: Callable[[Node], bool] = lambda _: True,
    through: Callable[[Node], bool] = is_transparent_cast,
) -> Pattern:
    """Matches a node whose inputs match `operands`. A final `...` allows any further inputs.

    The axes of a reduction, Squeeze or Unsqueeze are not an operand: test `node.axes` in `where`.
    `name` binds the node's `output`. Nodes after it that pass `through` are skipped.
    """
    patterns = [operand for operand in operands if not isinstance(operand, EllipsisType)]
    count = None if len(patterns) == len(operands) else len(patterns)

    def match(value: Value, so_far: Match) -> Iterator[Match]:
        value, skipped = trace(value, through)
        node = value.producer
        if node is None or node.fault or node.outputs.index(value) != output:
            return
        for spelling in spellings(node):
            inputs = spelling.operands[:count]
            if spelling.op != op_type or len(inputs) != len(patterns) or not where(node):
                continue
            found = Match(
                so_far.bindings, (*so_far.nodes, *skipped, *spelling.nodes), so_far.misses
            )
            found = found.bind(Binding(name, value, "op")) if name else found
            yield from _match_all(patterns, inputs, found)
            if op_type in _COMMUTATIVE and len(inputs) == 2 == len(set(inputs)):
                yield from _match_all(patterns, inputs[::-1], found)

    return match


def tensor(name: str) -> Pattern:
    """Matches any tensor. Every use of `name` must match the same one, apart from exact casts."""

    def match(value: Value, so_far: Match) -> Iterator[Match]:
        if value.name and (name not in so_far or so_far[name] is origin(value)):
            yield so_far.bind(Binding(name, value, "tensor"))

    return match


def constant(name: str, where: Callable[[Value], bool] = lambda _: True) -> Pattern:
    """Matches a constant that is small enough for the graph to hold its contents."""

    def match(value: Value, so_far: Match) -> Iterator[Match]:
        if value.constant is not None and where(value):
            yield so_far.bind(Binding(name, value, "constant"))

    return match


def scalar(name: str) -> Pattern:
    """Matches any constant of one element."""
    return constant(name, lambda value: value.scalar is not None)


def number(expected: float) -> Pattern:
    """Matches a constant of one element that equals `expected`."""
    return constant("", lambda value: value.scalar == expected)


def omitted(value: Value, so_far: Match) -> Iterator[Match]:
    """Matches an optional input that is left out, before one that is given."""
    if not value.name:
        yield so_far


def either(*alternatives: Pattern) -> Pattern:
    """Tries each alternative in order."""

    def match(value: Value, so_far: Match) -> Iterator[Match]:
        for alternative in alternatives:
            yield from alternative(value, so_far)

    return match


def capture(name: str, pattern: Pattern) -> Pattern:
    """Matches `pattern`, and binds `name` to its result, after any casts."""
    return lambda value, so_far: pattern(value, so_far.bind(Binding(name, value, "capture")))


def once(name: str, pattern: Pattern) -> Pattern:
    """Matches `pattern`, unless it has bound `name` to this tensor already.

    Without this, each use of a shared sub-pattern repeats its search.
    """

    def match(value: Value, so_far: Match) -> Iterator[Match]:
        if any(b.name == name and b.value is value for b in so_far.bindings):
            return iter([so_far])
        return pattern(value, so_far) if value.name else iter([])

    return match


def tolerate(pattern: Pattern, explain: Callable[[Value, Match], str]) -> Pattern:
    """Goes on where `pattern` fails, and records why in `Match.misses`. Finds near misses."""

    def match(value: Value, so_far: Match) -> Iterator[Match]:
        found = list(pattern(value, so_far))
        return iter(found or [replace(so_far, misses=(*so_far.misses, explain(value, so_far)))])

    return match


def _match_all(
    patterns: Sequence[Pattern], values: Sequence[Value], so_far: Match
) -> Iterator[Match]:
    if not patterns:
        yield so_far
        return
    for match in patterns[0](values[0], so_far):
        yield from _match_all(patterns[1:], values[1:], match)


class Spelling(NamedTuple):
    """`nodes` compute `op` of `operands`."""

    op: str
    operands: Sequence[Value]
    nodes: tuple[Node, ...]


def spellings(node: Node) -> Iterator[Spelling]:
    """Yields the node as it is written, and then as each other op that computes the same."""
    is_cast = node.op in ("Cast", "CastLike")
    operands = list(node.inputs[:1] if is_cast or has_axes(node) else node.inputs)
    while operands and not operands[-1].name:
        operands.pop()
    yield Spelling("Cast" if is_cast else node.op, operands, (node,))
    if node.op == "Pow" and _number(operands[1]) == 2:
        yield Spelling("Mul", [operands[0]] * 2, (node,))
    elif node.op == "Div" and (divisor := _inverted(node)):
        yield Spelling("Reciprocal", [divisor], (node,))
    elif node.op == "Mul":
        for factor, other in (operands, operands[::-1]):
            inverse, casts = trace(other, is_transparent_cast)
            if inverse.producer and (divisor := _inverted(inverse.producer)):
                yield Spelling("Div", [factor, divisor], (node, *casts, inverse.producer))


def has_axes(node: Node) -> bool:
    """Whether the node's axes are an attribute in one opset and an input in another."""
    return node.op.startswith("Reduce") or node.op in ("Squeeze", "Unsqueeze")


def _inverted(node: Node) -> Value | None:
    """Returns x if the node computes 1 / x in floating point."""
    if node.fault or node.output.dtype not in (*dtypes.FLOATS, dtypes.UNKNOWN):
        return None
    is_inverse = node.op == "Reciprocal" or (node.op == "Div" and _number(node.inputs[0]) == 1)
    return node.inputs[-1] if is_inverse else None


def _number(value: Value) -> object:
    # In a user's pattern, a CastLike has no type until the inputs have, and so has no value.
    return value.scalar or trace(value, lambda node: node.op == "CastLike")[0].scalar
