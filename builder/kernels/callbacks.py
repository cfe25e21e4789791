"""Calls a kernel's `requires`, `outputs` and launch functions with symbolic shapes."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from trt_fuse.builder.kernels.user_code import LocatedError, Location, running_user_code
from trt_fuse.graph_passes.user_ops.agreement import Mismatch
from trt_fuse.graph_passes.user_ops.formula import Parameters
from trt_fuse.plugins.jit.extent import Extent, symbolic_shapes
from trt_fuse.plugins.jit.program import Launch, Requirement, Size

# A function of the op's inputs, and of those of its attributes that it names.
Callback = Callable[..., Any]


@dataclass(frozen=True)
class Operand:
    """An input as the callbacks see it: its type and rank are known, and its sizes symbolic."""

    dtype: np.dtype[Any]
    shape: tuple[Extent, ...]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Size:
        return math.prod(self.shape, start=Extent("1"))  # so that a scalar's has the methods too


def same_type_and_shape(*inputs: Operand) -> dict[str, Any]:
    """The default `requires`: all inputs have the same type and shape."""
    shapes = {
        f"input {index} shaped as input 0": (x.shape, inputs[0].shape)
        for index, x in enumerate(inputs[1:], 1)
    }
    return {"inputs of one type": len({x.dtype for x in inputs}) == 1, **shapes}


@dataclass(frozen=True)
class Callbacks:
    kernel: str
    place: Location
    requires: Callback
    outputs: Callback
    blocks: Callback | int
    threads: Callback | int
    shared_bytes: Callback | int
    output_count: int

    @property
    def files(self) -> list[str]:
        callbacks = (self.requires, self.outputs, self.blocks, self.threads, self.shared_bytes)
        return sorted({self.place.file, *(self._location_of(each).file for each in callbacks)})

    def evaluate(
        self, types: Sequence[np.dtype[Any]], ranks: Sequence[int], parameters: Parameters
    ) -> Launch:
        """Raises Mismatch if these types and ranks alone fail a requirement."""
        inputs = list(map(Operand, types, symbolic_shapes(ranks)))

        def call(name: str, read: Callable[[Any], Any]) -> Any:
            callback = getattr(self, name)
            subject = f"`{name}` of kernel {self.kernel!r} fails for inputs of rank {list(ranks)}"
            with running_user_code(subject, otherwise=self._location_of(callback)):
                result = _call(callback, inputs, parameters)
            try:
                return read(result)
            except TypeError as error:
                message = f"`{name}` of kernel {self.kernel!r} must give {error}."
                raise LocatedError(message, self._location_of(callback)) from None

        return Launch(
            # First, so that the others can rely on it.
            call("requires", lambda given: _requirements(given, inputs)),
            call("outputs", lambda given: _shapes(given, self.output_count)),
            *(call(name, _size) for name in ("blocks", "threads", "shared_bytes")),
        )

    def _location_of(self, callback: object) -> Location:
        code = getattr(callback, "__code__", None)
        return Location(code.co_filename, code.co_firstlineno) if code else self.place


def _call(callback: Callback | int, inputs: Sequence[Operand], parameters: Parameters) -> Any:
    if not callable(callback):
        return callback
    named = inspect.signature(callback).parameters
    return callback(*inputs, **{name: value for name, value in parameters.items() if name in named})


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


def _requirements(given: Any, inputs: Sequence[Operand]) -> tuple[Requirement, ...]:
    expected = "a dict from what it needs to a bool, or to a pair of sizes or shapes to be equal"
    if not isinstance(given, Mapping):
        raise TypeError(expected)
    gets = ", ".join(f"{x.dtype} of rank {x.ndim}" for x in inputs)
    found = []
    for need, condition in given.items():
        if isinstance(condition, bool | np.bool_):
            if not condition:
                raise Mismatch("operand", f"the kernel needs {need}, and gets {gets}")
            continue
        pair = condition if isinstance(condition, list | tuple) else ()
        sides = [(side,) if _is_size(side) else side for side in pair]
        if len(sides) != 2 or not all(map(_is_shape, sides)):
            raise TypeError(f"{expected}, unlike that of {need!r}")
        if len(sides[0]) != len(sides[1]):
            raise Mismatch("operand", f"the kernel needs {need}, and gets {gets}")
        found.append(Requirement(need, *_shapes(sides, 2)))
    return tuple(found)
