"""Matches a tree of ops backwards from a tensor, through Casts and in either operand order."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

from trt_fuse.graph_passes.ir.graph import Node, Value
from trt_fuse.graph_passes.match.walks import is_exact_cast, is_float_cast, origin, trace

_COMMUTATIVE = ("Add", "Mul", "Equal")


@dataclass(frozen=True)
class Match:
    bound: Mapping[str, Value] = field(default_factory=dict)
    nodes: tuple[Node, ...] = ()


Pattern = Callable[[Value, Match], Iterator[Match]]


def find(pattern: Pattern, value: Value, **bound: Value) -> Match | None:
    return next(pattern(value, Match({name: origin(v) for name, v in bound.items()})), None)


def op(name: str, *operands: Pattern, where: Callable[[Node], bool] = lambda _: True) -> Pattern:
    """A node whose leading inputs match `operands`."""

    def match(value: Value, so_far: Match) -> Iterator[Match]:
        value, casts = trace(
            value, lambda n: n.op != name and (is_exact_cast(n) or is_float_cast(n))
        )
        node = value.made_by(name)
        if node is None or node.fault or len(node.inputs) < len(operands) or not where(node):
            return
        so_far = Match(so_far.bound, (*so_far.nodes, *casts, node))
        yield from _all(operands, node.inputs, so_far)
        if name in _COMMUTATIVE:
            yield from _all(operands, node.inputs[::-1], so_far)

    return match


def tensor(name: str) -> Pattern:
    """Any tensor, but the same numbers wherever `name` appears."""

    def match(value: Value, so_far: Match) -> Iterator[Match]:
        value = origin(value)
        if so_far.bound.get(name, value) is value:
            yield Match({**so_far.bound, name: value}, so_far.nodes)

    return match


def scalar(name: str) -> Pattern:
    """Any constant of one element."""

    def match(value: Value, so_far: Match) -> Iterator[Match]:
        if value.scalar is not None:
            yield Match({**so_far.bound, name: value}, so_far.nodes)

    return match


def number(expected: float) -> Pattern:
    def match(value: Value, so_far: Match) -> Iterator[Match]:
        if value.scalar == expected:
            yield so_far

    return match


def either(*spellings: Pattern) -> Pattern:
    def match(value: Value, so_far: Match) -> Iterator[Match]:
        for spelling in spellings:
            yield from spelling(value, so_far)

    return match


def _all(patterns: tuple[Pattern, ...], values: list[Value], so_far: Match) -> Iterator[Match]:
    if not patterns:
        yield so_far
        return
    for match in patterns[0](values[0], so_far):
        yield from _all(patterns[1:], values[1:], match)
