"""Multiplies out elementwise arithmetic, so that the order and grouping of factors don't matter."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from trt_fuse.graph_passes.ir.graph import Node, Value
from trt_fuse.graph_passes.match.walks import CASTS, is_float_cast

Product = tuple[Value, ...]
Terms = Mapping[Product, float]

# These limits fit any activation, and keep matching linear in the graph's size.
_MAX_NODES = 32
_MAX_TERMS = 8
_MAX_DEGREE = 4


@dataclass(frozen=True)
class Polynomial:
    """`nodes` compute the sum of each product of tensors times its coefficient."""

    terms: Terms
    nodes: tuple[Node, ...]

    @property
    def variables(self) -> list[Value]:
        return list(dict.fromkeys(value for product in self.terms for value in product))

    def is_close_to(self, terms: Terms, tolerance: float) -> bool:
        wanted = _collect(terms.items())
        return wanted.keys() == self.terms.keys() and all(
            math.isclose(self.terms[product], wanted[product], rel_tol=tolerance)
            for product in wanted
        )


class _TooLarge(Exception):
    pass


def polynomial(value: Value, keep: Callable[[Node], bool] = lambda _: False) -> Polynomial | None:
    """Expands `value` in the tensors that aren't arithmetic, and in the results of `keep` nodes.

    Returns None if that is too large.
    """
    known: dict[Node, Terms] = {}

    def terms_of(value: Value) -> Terms:
        node = value.producer
        if value.scalar is not None:
            return {(): float(value.scalar)}
        if node is None or not is_arithmetic(node) or keep(node):
            return {(value,): 1.0}
        if node not in known:
            if len(known) >= _MAX_NODES:
                raise _TooLarge
            known[node] = {}  # counts before its operands do, which bounds the depth too
            operands = node.inputs[:1] if node.op in CASTS else node.inputs
            known[node] = _apply(node, *map(terms_of, operands))
        return known[node]

    try:
        return Polynomial(terms_of(value), tuple(known))
    except _TooLarge:
        return None


def is_arithmetic(node: Node) -> bool:
    if node.fault:
        return False
    if node.op == "Div":
        return node.inputs[1].scalar not in (None, 0)
    if node.op == "Pow":
        return node.inputs[1].scalar in (2, 3)
    return node.op in ("Add", "Sub", "Mul", "Neg") or is_float_cast(node)


def _apply(node: Node, a: Terms, b: Terms | None = None) -> Terms:
    if b is None:
        return _times(a, {(): -1.0}) if node.op == "Neg" else a
    if node.op == "Mul":
        return _times(a, b)
    if node.op == "Div":
        return _times(a, {(): 1 / b[()]})
    if node.op == "Pow":
        return _times(a, a if b[()] == 2 else _times(a, a))
    return _collect([*a.items(), *_times(b, {(): -1.0 if node.op == "Sub" else 1.0}).items()])


def _times(a: Terms, b: Terms) -> Terms:
    return _collect(((*p, *q), a[p] * b[q]) for p, q in itertools.product(a, b))


def _collect(terms: Iterable[tuple[Product, float]]) -> Terms:
    """Sums like terms. One that cancels stays, as its tensors may broadcast or hold a NaN."""
    total: dict[Product, float] = defaultdict(float)
    for product, coefficient in terms:
        total[tuple(sorted(product, key=lambda value: value.name))] += coefficient
    if len(total) > _MAX_TERMS or any(len(product) > _MAX_DEGREE for product in total):
        raise _TooLarge
    return dict(total)
