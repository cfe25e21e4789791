"""Turns parsed JSON back into the dataclasses that `dataclasses.asdict` made it from."""

import dataclasses
import typing
from collections.abc import Mapping, Sequence
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar

T = TypeVar("T")


def from_json(kind: type[T], value: object) -> T:
    """Raises TypeError or ValueError if `value` isn't a `kind`. Unknown fields are ignored."""
    result: T = _convert(kind, value)
    return result


def _convert(kind: Any, value: Any) -> Any:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is UnionType and arguments[1:] == (NoneType,):
        return None if value is None else _convert(arguments[0], value)
    if isinstance(value, dict):
        if isinstance(kind, type) and dataclasses.is_dataclass(kind):
            hints = typing.get_type_hints(kind)
            return kind(**{k: _convert(hints[k], v) for k, v in value.items() if k in hints})
        if origin in (dict, Mapping):
            return {key: _convert(arguments[1], item) for key, item in value.items()}
    if isinstance(value, list) and origin in (tuple, list, Sequence):
        is_fixed = origin is tuple and ... not in arguments
        kinds = arguments if is_fixed else arguments[:1] * len(value)
        items = [_convert(*pair) for pair in zip(kinds, value, strict=True)]
        return tuple(items) if origin is tuple else items
    if kind is Any or (
        origin is None and isinstance(value, int | float if kind is float else kind)
    ):
        return value
    if origin is Literal and value in arguments:
        return value
    raise TypeError(f"expected {kind}, and found {type(value).__name__}")
