"""Calls a kernel's Python with symbolic shapes, to learn its outputs, launch and requirements."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from trt_fuse.builder.kernels.user_code import Place, PlacedError, running_user_code
from trt_fuse.graph_passes.user_ops.formula import Parameters
from trt_fuse.plugins.jit.extent import Extent, symbolic_shapes
from trt_fuse.plugins.jit.program import Size

# A function of the op's inputs, and of those of its attributes that it names.
Rule = Callable[..., Any]


@dataclass(frozen=True)
class Operand:
    """An input as a kernel's Python sees it. Its type and rank are known, and its sizes aren't."""

    dtype: np.dtype[Any]
    shape: tuple[Extent, ...]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Size:
        return math.prod(self.shape, start=Extent("1"))  # so that a scalar's has the methods too


@dataclass(frozen=True)
class Requirement:
    need: str
    left: tuple[Size, ...]
    right: tuple[Size, ...]


@dataclass(frozen=True)
class Plan:
    requirements: tuple[Requirement, ...]
    output_shapes: tuple[tuple[Size, ...], ...]
    blocks: Size
    threads: Size
    shared_bytes: Size


@dataclass
class Unmet(Exception):
    """A requirement that types and ranks alone rule out."""

    need: str


def alike(*inputs: Operand) -> dict[str, Any]:
    """What a kernel is taken to require unless it says otherwise."""
    shapes = {
        f"input {index} shaped as input 0": (x.shape, inputs[0].shape)
        for index, x in enumerate(inputs[1:], 1)
    }
    return {"inputs of one type": len({x.dtype for x in inputs}) == 1, **shapes}


@dataclass(frozen=True)
class Rules:
    kernel: str
    place: Place
    requires: Rule
    outputs: Rule
    blocks: Rule | int
    threads: Rule | int
    shared_bytes: Rule | int

    @property
    def files(self) -> list[str]:
        rules = (self.requires, self.outputs, self.blocks, self.threads, self.shared_bytes)
        return sorted({self.place.file, *(self._place_of(rule).file for rule in rules)})

    def plan(
        self,
        types: Sequence[np.dtype[Any]],
        ranks: Sequence[int],
        parameters: Parameters,
        outputs: int,
    ) -> Plan:
        inputs = list(map(Operand, types, symbolic_shapes(ranks)))

        def evaluate(name: str, read: Callable[[Any], Any]) -> Any:
            rule = getattr(self, name)
            subject = f"`{name}` of kernel {self.kernel!r} fails for inputs of rank {list(ranks)}"
            with running_user_code(subject, otherwise=self._place_of(rule)):
                result = _call(rule, inputs, parameters)
            try:
                return read(result)
            except TypeError as error:
                message = f"`{name}` of kernel {self.kernel!r} must give {error}."
                raise PlacedError(message, self._place_of(rule)) from None

        return Plan(
            evaluate("requires", _requirements),  # first, so that the others can rely on it
            evaluate("outputs", lambda given: _shapes(given, outputs)),
            *(evaluate(name, _size) for name in ("blocks", "threads", "shared_bytes")),
        )

    def _place_of(self, rule: object) -> Place:
        code = getattr(rule, "__code__", None)
        return Place(code.co_filename, code.co_firstlineno) if code else self.place


def _call(rule: Rule | int, inputs: Sequence[Operand], parameters: Parameters) -> Any:
    if not callable(rule):
        return rule
    named = inspect.signature(rule).parameters
    return rule(*inputs, **{name: value for name, value in parameters.items() if name in named})


def _is_size(given: object) -> bool:
    return isinstance(given, Extent | int | np.integer) and not isinstance(given, bool)


def _is_shape(given: object) -> bool:
    return isinstance(given, list | tuple) and all(map(_is_size, given))


def _size(given: Any) -> Size:
    if not _is_size(given):
        raise TypeError(f"one integer, not a {type(given).__name__}")
    return given if isinstance(given, Extent) else int(given)


def _shapes(given: Any, count: int) -> tuple[tuple[Size, ...], ...]:
    if not isinstance(given, list | tuple) or len(given) != count or not all(map(_is_shape, given)):
        raise TypeError(f"a list of {count} shape(s), one for each output, such as [x.shape]")
    return tuple(tuple(map(_size, shape)) for shape in given)


def _requirements(given: Any) -> tuple[Requirement, ...]:
    expected = "a dict from what it needs to a bool, or to a pair of sizes or shapes to be equal"
    if not isinstance(given, Mapping):
        raise TypeError(expected)
    found = []
    for need, condition in given.items():
        if isinstance(condition, bool | np.bool_):
            if not condition:
                raise Unmet(need)
            continue
        pair = condition if isinstance(condition, list | tuple) else ()
        sides = [(side,) if _is_size(side) else side for side in pair]
        if len(sides) != 2 or not all(map(_is_shape, sides)):
            raise TypeError(f"{expected}, unlike that of {need!r}")
        if len(sides[0]) != len(sides[1]):
            raise Unmet(need)
        found.append(Requirement(need, *_shapes(sides, 2)))
    return tuple(found)
