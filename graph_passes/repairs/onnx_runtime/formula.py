"""What the definitions are written with."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, TypeVar

import ml_dtypes

from trt_fuse.graph_passes.ir import dtypes
from trt_fuse.graph_passes.ir.graph import Fault, Node, Value, require
from trt_fuse.graph_passes.ir.writer import Writer

MICROSOFT = "com.microsoft."

Function = TypeVar("Function", bound=Callable[..., Sequence[Value]])


@dataclass(frozen=True)
class Definition:
    """Writes an operator with standard ones.

    The signature of `write` is the operator's schema: a `Formula`, the inputs in order, and then
    the attributes as keywords. It returns the outputs, or raises Fault for a variant that it lacks.
    """

    write: Callable[..., Sequence[Value]]
    only: Mapping[str, Any]  # further attributes, each with the one value that is supported


DEFINITIONS: dict[str, Definition] = {}


def defines(*ops: str, **only: Any) -> Callable[[Function], Function]:
    """Registers a function as the definition of `ops`, named as in `Node.op`."""

    def register(write: Function) -> Function:
        DEFINITIONS.update(dict.fromkeys(ops, Definition(write, only)))
        return write

    return register


class Formula(Writer):
    """A writer that takes plain numbers as operands, and refuses what its opset lacks."""

    def node(
        self, op: str, inputs: Sequence[Value], outputs: int = 1, domain: str = "", **attrs: Any
    ) -> Node:
        node = super().node(op, inputs, outputs, domain, **attrs)
        if not node.output.dtype:
            types = ", ".join(dtypes.name(value.dtype) for value in inputs)
            raise Fault(f"it needs a {op} of {types} that ONNX doesn't define")
        return node

    def __call__(self, op: str, *operands: Value | float, **attrs: Any) -> Value:
        """Writes one node. A number gets the type of the last tensor."""
        dtype = [operand.dtype for operand in operands if isinstance(operand, Value)][-1]
        inputs = (x if isinstance(x, Value) else self.constant(x, dtype) for x in operands)
        return self.op(op, *inputs, **attrs)

    def sum(self, first: Value, *terms: Value | None) -> Value:
        """Adds those of the terms that are present."""
        for term in filter(None, terms):
            first = self("Add", first, term)
        return first

    def scale(self, x: Value, factor: float) -> Value:
        return x if factor == 1 else self("Mul", x, factor)

    def widen(self, x: Value) -> Value:
        """Casts a 16-bit tensor to FP32."""
        return x if x.dtype == dtypes.FP64 else self.cast(x, dtypes.FP32)

    def view(self, x: Value, *shape: Value | int) -> Value:
        """A Reshape, in which 0 copies a size."""
        return self("Reshape", x, self.vector(*shape))

    def vector(self, *items: Value | int) -> Value:
        """Joins numbers and INT64 scalars."""
        known = [item if isinstance(item, int) else item.scalar for item in items]
        if None not in known:
            return self.ints(known)
        parts = (self.ints([i]) if isinstance(i, int) else self.unsqueeze(i, 0) for i in items)
        return self("Concat", *parts, axis=0)

    def unsqueeze(self, x: Value, *axes: int) -> Value:
        return self.along("Unsqueeze", x, axes)

    def transpose(self, x: Value, *perm: int) -> Value:
        return x if perm == tuple(sorted(perm)) else self("Transpose", x, perm=perm)

    def slice(self, x: Value, axis: int, start: Value | int, end: Value | int) -> Value:
        return self("Slice", x, self.vector(start), self.vector(end), self.vector(axis))

    def split(self, x: Value, axis: int, sizes: Sequence[int]) -> list[Value]:
        return [self.slice(x, axis, *ends) for ends in pairwise(accumulate(sizes, initial=0))]

    def pick(self, x: Value, axis: int, index: int) -> Value:
        """Indexes one axis, which is dropped."""
        return self("Gather", x, self.ints(index), axis=axis)

    def range(self, length: Value) -> Value:
        return self("Range", 0, length, 1)

    def scalar(self, x: Value) -> Value:
        """A tensor of one element, as an INT64 scalar."""
        return self.reshape(self.cast(x, dtypes.INT64), [])


def rank_of(x: Value) -> int:
    if x.rank is None:
        raise Fault(f"the rank of {x.name!r} is unknown")
    return x.rank


def fixed_size(x: Value, axis: int) -> int:
    size = x.shape[axis] if x.shape and -len(x.shape) <= axis < len(x.shape) else None
    if not isinstance(size, int):
        raise Fault(f"it needs a fixed size for axis {axis} of {x.name!r}")
    return size


def largest_of(dtype: int) -> float:
    require(dtype in dtypes.FLOATS, "floating-point inputs")
    return float(ml_dtypes.finfo(dtypes.to_numpy(dtype)).max)  # type: ignore[no-untyped-call]
