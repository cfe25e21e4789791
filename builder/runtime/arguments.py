"""Checks the arrays of one run against the plan, before anything is enqueued."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from trt_fuse.builder.common.shapes import spell_shape
from trt_fuse.builder.runtime.arrays import View, view_of
from trt_fuse.builder.runtime.plan import Input, Shape
from trt_fuse.errors import InputError


def input_views(arrays: Mapping[str, Any], inputs: Mapping[str, Input]) -> dict[str, View]:
    """In the order of `arrays`, whose first device array decides the library of the results."""
    _require_known(arrays, inputs, "input")
    if missing := [name for name in inputs if name not in arrays]:
        raise InputError(
            f"No array is given for the engine's input {', '.join(map(repr, missing))}."
        )
    views = {}
    for name, array in arrays.items():
        label, wanted = f"Input {name!r}", inputs[name]
        view = views[name] = view_of(array, label)
        _require_type(view, wanted.dtype, label)
        _require_within(view.shape, wanted, label)
        if wanted.on_host and view.on_device:
            raise InputError(f"The values of input {name!r} decide a shape. Pass a NumPy array.")
    return views


def output_views(
    arrays: Mapping[str, Any],
    dtypes: Mapping[str, np.dtype[Any]],
    shapes: Mapping[str, Shape],
    inputs: Mapping[str, View],
) -> dict[str, View]:
    _require_known(arrays, dtypes, "output")
    views: dict[str, View] = {}
    for name, array in arrays.items():
        label = f"Output {name!r}"
        view = view_of(array, label, writable=True)
        _require_type(view, dtypes[name], label)
        if view.shape != shapes[name]:
            raise InputError(
                f"{label} has the shape {spell_shape(view.shape)}, but these inputs give "
                f"{spell_shape(shapes[name])}."
            )
        for other_name, other in (*inputs.items(), *views.items()):
            if view.overlaps(other):
                raise InputError(f"{label} shares memory with {other_name!r}. Give it its own.")
        views[name] = view
    return views


def _require_known(arrays: object, known: Mapping[str, object], role: str) -> None:
    names = ", ".join(known) or "none"
    if not isinstance(arrays, Mapping):
        raise InputError(f"Pass the {role}s as a dict by name. The engine's are: {names}.")
    for name in arrays:
        if name not in known:
            raise InputError(f"The engine has no {role} {name!r}. Its {role}s are: {names}.")


def _require_type(view: View, dtype: np.dtype[Any], label: str) -> None:
    if view.dtype != dtype:
        raise InputError(f"{label} is {view.dtype}, but the engine's is {dtype}. Convert it.")


def _require_within(shape: Shape, wanted: Input, label: str) -> None:
    low, high = wanted.min_shape, wanted.max_shape
    if len(shape) == len(low) and all(
        a <= size <= b for a, size, b in zip(low, shape, high, strict=True)
    ):
        return
    accepted = spell_shape(low) if low == high else f"{spell_shape(low)} to {spell_shape(high)}"
    raise InputError(
        f"{label} has the shape {spell_shape(shape)}, but the engine takes {accepted}. "
        "Pass such a shape, or build an engine for this one."
    )
