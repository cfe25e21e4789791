"""Sizes that are known only once an engine has its inputs."""

import numbers
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NoReturn


@dataclass(frozen=True)
class Extent:
    """An integer formula over the inputs' shapes, which the plugin evaluates.

    `postfix` is stored in engines: integers, `xI.A` for axis A of input I, and operators.
    """

    postfix: str

    def __add__(self, other: "Extent | int") -> "Extent":
        return _apply("+", self, other)

    def __radd__(self, other: int) -> "Extent":
        return _apply("+", other, self)

    def __sub__(self, other: "Extent | int") -> "Extent":
        return _apply("-", self, other)

    def __rsub__(self, other: int) -> "Extent":
        return _apply("-", other, self)

    def __mul__(self, other: "Extent | int") -> "Extent":
        return _apply("*", self, other)

    def __rmul__(self, other: int) -> "Extent":
        return _apply("*", other, self)

    def __floordiv__(self, other: "Extent | int") -> "Extent":
        return _apply("floor_div", self, other)

    def __rfloordiv__(self, other: int) -> "Extent":
        return _apply("floor_div", other, self)

    def __mod__(self, other: "Extent | int") -> "Extent":
        return self - self // other * other

    def __rmod__(self, other: int) -> "Extent":
        return other - other // self * self

    def __neg__(self) -> "Extent":
        return 0 - self

    def ceil_div(self, other: "Extent | int") -> "Extent":
        return ceil_div(self, other)

    def minimum(self, other: "Extent | int") -> "Extent":
        return minimum(self, other)

    def maximum(self, other: "Extent | int") -> "Extent":
        return maximum(self, other)

    def _not_known_yet(self, *_: object) -> NoReturn:
        raise TypeError(
            "a size isn't known until the engine runs, so it can't be compared or branched on; "
            "use its minimum() and maximum(), or in `requires` a pair of what must be equal"
        )

    # Without __eq__ here, `1 if size == 1 else 2` would silently take the second branch.
    __bool__ = __index__ = __lt__ = __le__ = __gt__ = __ge__ = _not_known_yet

    def __eq__(self, other: object) -> bool:
        is_same = isinstance(other, Extent) and self.postfix == other.postfix
        if isinstance(other, Extent | numbers.Number) and not is_same:
            self._not_known_yet()
        return is_same

    def __hash__(self) -> int:
        return hash(self.postfix)


def symbolic_shapes(ranks: Iterable[int]) -> list[tuple[Extent, ...]]:
    return [
        tuple(Extent(f"x{index}.{axis}") for axis in range(rank))
        for index, rank in enumerate(ranks)
    ]


def ceil_div(value: Extent | int, divisor: Extent | int) -> Extent:
    return _apply("ceil_div", value, divisor)


def minimum(first: Extent | int, second: Extent | int) -> Extent:
    return _apply("min", first, second)


def maximum(first: Extent | int, second: Extent | int) -> Extent:
    return _apply("max", first, second)


def postfix_of(size: Extent | int) -> str:
    if isinstance(size, Extent):
        return size.postfix
    if not isinstance(size, numbers.Integral) or not -(2**63) <= int(size) < 2**63:
        raise TypeError(f"a size must be a 64-bit integer, not {size!r}")
    return str(int(size))


def _apply(operator: str, left: Extent | int, right: Extent | int) -> Extent:
    return Extent(f"{postfix_of(left)} {postfix_of(right)} {operator}")
