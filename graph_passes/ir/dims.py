"""Dimensions that can be compared and multiplied before they are known.

An unknown dimension is a product of symbols, as text so that it passes through ONNX's shape
inference. Equal texts prove equal sizes. Different texts prove nothing.
"""

import itertools
import math
from collections import Counter
from collections.abc import Iterable
from urllib.parse import quote, unquote

from trt_fuse.graph_passes.io.axis_names import is_placeholder

Dim = int | str
Shape = tuple[Dim, ...]

_NAMED = "@"
_LONGEST = 256  # a longer expression is forgotten, which keeps the cost of a node constant
_serial = itertools.count()


def unknown() -> Dim:
    """Returns a new dimension that is equal to no other."""
    return f"?{next(_serial)}"


def named(name: str) -> Dim:
    return unknown() if is_placeholder(name) else _NAMED + quote(name, safe="")


def declarable(dim: Dim) -> int | str | None:
    """Returns the dimension as value_info would hold it: a size, the model's name, or None."""
    if isinstance(dim, int):
        return dim
    return unquote(dim[1:]) if dim.startswith(_NAMED) and "*" not in dim else None


def differ(a: Dim, b: Dim) -> bool:
    """Whether the two are known to be unequal."""
    return isinstance(a, int) and isinstance(b, int) and a != b


def conflict(a: Shape | None, b: Shape | None) -> bool:
    """Whether no tensor can have both shapes."""
    return a is not None and b is not None and (len(a) != len(b) or any(map(differ, a, b)))


def without(shape: Shape, axis: int) -> Shape:
    return (*shape[:axis], *shape[axis + 1 :])


def product(dims: Iterable[Dim]) -> Dim:
    parts = [_split(dim) for dim in dims]
    return _join(math.prod(size for size, _ in parts), sum((s for _, s in parts), Counter()))


def total(dims: Iterable[Dim]) -> Dim:
    """Returns the sum, which is the same in any order of its terms."""
    terms = list(dims)
    size = sum(dim for dim in terms if isinstance(dim, int))
    symbols = sorted(dim for dim in terms if isinstance(dim, str))
    if len(symbols) + bool(size) <= 1:
        return symbols[0] if symbols else size
    return _join(1, Counter([f"({'+'.join(map(quote, symbols))}+{size})"]))


def quotient(dividend: Dim, divisor: Dim) -> Dim | None:
    """Returns None unless the division is known to be exact."""
    (size, symbols), (by_size, by_symbols) = _split(dividend), _split(divisor)
    if by_size == 0 or size % by_size or by_symbols - symbols:
        return None
    return _join(size // by_size, symbols - by_symbols)


def shortened(dim: Dim, count: int) -> Dim:
    """Returns max(dim - count, 0), so that x[1:] and x[:-1] get the same length."""
    if isinstance(dim, int):
        return max(dim - count, 0)
    return _join(1, Counter([f"({quote(dim)}-{count})"])) if count else dim


def broadcast(*shapes: Shape) -> Shape:
    """The shape of an elementwise result. Broadcasting it with an operand again changes nothing."""
    columns = itertools.zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1)
    return tuple(map(_largest, columns))[::-1]


def describe(shape: Shape | None) -> str:
    if shape is None:
        return "unknown"
    return f"[{','.join('?' if (d := declarable(dim)) is None else str(d) for dim in shape)}]"


def _largest(dims: Iterable[Dim]) -> Dim:
    symbols: set[str] = set()
    for dim in dims:
        if isinstance(dim, str):
            is_set = dim.startswith("{") and "*" not in dim
            symbols.update(map(unquote, dim[1:-1].split("|")) if is_set else [dim])
        elif dim != 1:
            return dim
    if len(symbols) <= 1:
        return symbols.pop() if symbols else 1
    text = "{" + "|".join(map(quote, sorted(symbols))) + "}"
    return text if len(text) <= _LONGEST else unknown()


def _split(dim: Dim) -> tuple[int, Counter[str]]:
    if isinstance(dim, int):
        return dim, Counter()
    first, *rest = dim.split("*")
    return (int(first), Counter(rest)) if first.isdigit() else (1, Counter([first, *rest]))


def _join(size: int, symbols: Counter[str]) -> Dim:
    if size == 0 or not symbols:
        return size
    text = "*".join([str(size)] * (size != 1) + sorted(symbols.elements()))
    return text if len(text) <= _LONGEST else unknown()
