"""Sizes that are known only once an engine has its inputs."""

import numbers
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NoReturn, TypeVar

T = TypeVar("T")

# What each operator of a formula does to integers.
OPERATORS: dict[str, Callable[[int, int], int]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "floor_div": operator.floordiv,
    "ceil_div": lambda a, b: -(-a // b),
    "min": min,
    "max": max,
}


def _method(word: str, reflected: bool = False) -> Callable[["Extent", "Extent | int"], "Extent"]:
    def apply(own: "Extent", other: "Extent | int") -> "Extent":
        left, right = (other, own) if reflected else (own, other)
        return Extent(f"{postfix_of(left)} {postfix_of(right)} {word}")

    return apply


@dataclass(frozen=True)
class Extent:
    """An integer formula over the inputs' shapes, which the plugin evaluates.

    `postfix` is stored in engines: integers, `xI.A` for axis A of input I, and operators.
    """

    postfix: str

    __add__, __radd__ = _method("+"), _method("+", reflected=True)
    __sub__, __rsub__ = _method("-"), _method("-", reflected=True)
    __mul__, __rmul__ = _method("*"), _method("*", reflected=True)
    __floordiv__, __rfloordiv__ = _method("floor_div"), _method("floor_div", reflected=True)
    ceil_div, minimum, maximum = _method("ceil_div"), _method("min"), _method("max")

    def __mod__(self, other: "Extent | int") -> "Extent":
        return self - self // other * other

    def __rmod__(self, other: int) -> "Extent":
        return other - other // self * self

    def __neg__(self) -> "Extent":
        return 0 - self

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


def postfix_of(size: Extent | int) -> str:
    if isinstance(size, Extent):
        return size.postfix
    if not isinstance(size, numbers.Integral) or not -(2**63) <= int(size) < 2**63:
        raise TypeError(f"a size must be a 64-bit integer, not {size!r}")
    return str(int(size))


def evaluate(
    postfix: str, shapes: Sequence[Sequence[T]], apply: Callable[[str, T | int, T | int], T | int]
) -> T | int:
    """Works out a formula for inputs of these shapes. `apply` takes an operator and two sizes."""
    stack: list[T | int] = []
    for word in postfix.split():
        if word in OPERATORS:
            stack[-2:] = [apply(word, *stack[-2:])]
        elif word.startswith("x"):
            index, axis = map(int, word[1:].split("."))
            stack.append(shapes[index][axis])
        else:
            stack.append(int(word))
    return stack[0]
