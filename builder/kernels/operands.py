"""The types and ranks that a kernel takes."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from trt_fuse.errors import InputError
from trt_fuse.graph_passes.fusions.compiled_node import BOUNDARY_TYPES
from trt_fuse.graph_passes.ir import dtypes
from trt_fuse.graph_passes.ir.graph import Value
from trt_fuse.graph_passes.user_ops.agreement import Mismatch
from trt_fuse.plugins.spec import MAX_RANK

FLOATS = ("float32", "float16", "bfloat16")
RANKS = range(1, MAX_RANK + 1)

Types = list[np.dtype[Any]]


class Operands:
    """Reads `dtypes` and `ranks`. Each is one list for all inputs, or a dict by input name."""

    def __init__(self, names: Sequence[str], types: object, ranks: object) -> None:
        self._names = list(names)
        self._types = [list(map(_type, t)) for t in self._per_input("dtypes", types, FLOATS)]
        self._ranks = [list(map(_rank, r)) for r in self._per_input("ranks", ranks, RANKS)]

    def check(self, inputs: Sequence[Value]) -> None:
        for value in inputs:
            if value.dtype not in BOUNDARY_TYPES:
                reason = f"{value.name!r} is {dtypes.name(value.dtype)}, which no plugin takes"
                raise Mismatch("dtype", reason)
            if value.shape is None:
                raise Mismatch("shape", f"the rank of {value.name!r} isn't known")
        types = [dtypes.to_numpy(value.dtype) for value in inputs]
        self.check_types(types, [value.rank or 0 for value in inputs])

    def check_types(self, types: Sequence[np.dtype[Any]], ranks: Sequence[int]) -> None:
        for index, name in enumerate(self._names):
            if types[index] not in self._types[index]:
                taken = _either(self._types[index])
                raise Mismatch("dtype", f"the kernel takes {name} as {taken}, not {types[index]}")
            if ranks[index] not in self._ranks[index]:
                taken = _either(self._ranks[index])
                reason = f"the kernel takes {name} of rank {taken}, not {ranks[index]}"
                raise Mismatch("shape", reason)

    def describe(self) -> str:
        return repr((self._types, self._ranks))

    def sample_signatures(self) -> Iterator[tuple[Types, list[int]]]:
        """Yields a few signatures that cover every type and rank of every input."""
        for turn in range(max(map(len, self._types))):
            types = [choices[turn % len(choices)] for choices in self._types]
            for rank in range(MAX_RANK + 1):
                ranks = [min(choices, key=lambda r: abs(r - rank)) for choices in self._ranks]
                yield types, ranks
                yield types, [ranks[0], *map(min, self._ranks[1:])]

    def _per_input(self, option: str, given: object, default: Sequence[Any]) -> list[list[Any]]:
        by_name = given if isinstance(given, Mapping) else dict.fromkeys(self._names, given)
        if unknown := [name for name in by_name if name not in self._names]:
            known = ", ".join(self._names)
            raise InputError(f"`{option}` names {unknown[0]!r}, and the inputs are {known}.")
        chosen = [by_name.get(name, default) for name in self._names]
        lists = [list(c) if isinstance(c, list | tuple | range) else [c] for c in chosen]
        if not all(lists):
            raise InputError(f"`{option}` must allow each input at least one choice.")
        return lists


def _type(given: Any) -> np.dtype[Any]:
    known = [dtypes.to_numpy(dtype) for dtype in BOUNDARY_TYPES]
    for dtype in known:
        if given in (dtype.name, dtype.type) or given is dtype:
            return dtype
    raise InputError(f"`dtypes` can have {_either(known)}, not {given!r}.")


def _rank(given: object) -> int:
    if not isinstance(given, int) or not 0 <= given <= MAX_RANK:
        raise InputError(f"`ranks` can have 0 to {MAX_RANK}, not {given!r}.")
    return given


def _either(choices: Sequence[object]) -> str:
    *others, last = map(str, choices)
    return f"{', '.join(others)} or {last}" if others else last
