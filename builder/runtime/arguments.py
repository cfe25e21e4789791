"""Checks the arrays of one run against the plan, before anything is enqueued."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trt_fuse.builder.common.shapes import Shape, Shapes, spell_shape
from trt_fuse.builder.runtime.arrays import View, view_of
from trt_fuse.builder.runtime.plan import Input
from trt_fuse.builder.trt.profiles import Ranges, holds, profiles_holding
from trt_fuse.errors import InputError


def input_views(arrays: Mapping[str, Any], inputs: Mapping[str, Input]) -> dict[str, View]:
    """Returns views in the order of `arrays`: the first on the GPU decides the results' library."""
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
        if wanted.on_host and view.on_device:
            raise InputError(f"The values of input {name!r} decide a shape. Pass a NumPy array.")
    return views


def choose_profile(
    profiles: Sequence[Ranges], shapes: Shapes, values: Mapping[str, NDArray[Any]]
) -> int:
    """Returns the index of the best profile for the inputs. `values` has the shape tensors."""
    if indices := profiles_holding(profiles, shapes, values):
        return indices[0]
    faults = [_why_not_in(profile, shapes, values) for profile in profiles]
    if len(faults) == 1:
        problem = f"Input {faults[0][0]}, but the engine takes {faults[0][1]}"
    else:
        problem = "No profile of the engine holds these inputs: " + "; ".join(
            f"{given}, but profile {index} takes {accepted}"
            for index, (given, accepted) in enumerate(faults)
        )
    raise InputError(f"{problem}. Pass such inputs, or build an engine for these.")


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


def _why_not_in(
    profile: Ranges, shapes: Shapes, values: Mapping[str, NDArray[Any]]
) -> tuple[str, str]:
    """Spells the first input that the profile doesn't hold, and what the profile takes for it."""
    given = [(name, "shape", shapes[name], r) for name, r in profile.shapes.items()]
    given += [(n, "values", values[n].ravel().tolist(), r) for n, r in profile.values.items()]
    name, what, sizes, (low, _, high) = next(each for each in given if not holds(each[3], each[2]))
    accepted = spell_shape(low) if low == high else f"{spell_shape(low)} to {spell_shape(high)}"
    return f"{name!r} has the {what} {spell_shape(sizes)}", accepted
