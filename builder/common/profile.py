"""Optimization profiles: completes the shapes that the user gave, and validates them."""

from __future__ import annotations

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from trt_fuse.builder.common.shapes import (
    LEVELS,
    RequestedProfile,
    Shape,
    Shapes,
    ShapeSpec,
    parse_shapes,
    spell_shape,
    spell_shapes,
)
from trt_fuse.errors import InputError

if TYPE_CHECKING:  # a build from the cache reads profiles, and imports no onnx
    from trt_fuse.builder.common.signature import ModelInput, Tensors


@dataclass(frozen=True)
class Profile:
    """An optimization profile: the min, opt and max shape of every input."""

    min: Shapes
    opt: Shapes
    max: Shapes

    def distinct(self) -> dict[str, Shapes]:
        """The opt shapes, and the min and max shapes where they differ from those."""
        extremes = {"min": self.min, "max": self.max}
        return {"opt": self.opt} | {k: v for k, v in extremes.items() if v != self.opt}

    def holds(self, shapes: Mapping[str, Shape]) -> bool:
        return all(_between(self.min[n], shape, self.max[n]) for n, shape in shapes.items())

    def holds_feed(self, feed: Tensors) -> bool:
        return self.holds({name: array.shape for name, array in feed.items()})

    def suits(self, inputs: Sequence[ModelInput]) -> bool:
        """Whether it could be the profile of a model with these inputs."""
        return self.opt.keys() == {i.name for i in inputs} and all(
            i.accepts(shapes[i.name]) for i in inputs for shapes in (self.min, self.opt, self.max)
        )

    def __str__(self) -> str:
        return "; ".join(f"{k} {spell_shapes(shapes)}" for k, shapes in self.distinct().items())


def envelope(profiles: Sequence[Profile]) -> Profile:
    """Returns the narrowest profile that holds all of `profiles`, with the first one's opt."""
    opt = profiles[0].opt
    low = {n: tuple(map(min, zip(*(p.min[n] for p in profiles), strict=True))) for n in opt}
    high = {n: tuple(map(max, zip(*(p.max[n] for p in profiles), strict=True))) for n in opt}
    return Profile(low, opt, high)


def resolve_profiles(
    inputs: Sequence[ModelInput], requested: Sequence[RequestedProfile], numbered: bool
) -> tuple[Profile, ...]:
    """Resolves each requested profile. A model with static shapes needs none.

    `numbered` says that they came from --profile, so that errors don't name --opt-shapes.
    """
    return tuple(
        resolve_profile(inputs, *map(shapes.get, LEVELS), number=number if numbered else None)
        for number, shapes in enumerate(requested or [{}])
    )


def resolve_profile(
    inputs: Sequence[ModelInput],
    min_shapes: ShapeSpec | None,
    opt_shapes: ShapeSpec | None,
    max_shapes: ShapeSpec | None,
    *,
    number: int | None = None,
) -> Profile:
    """Completes the given shapes from the model, and refuses any that contradict it.

    `number` names the profile in errors, if it came from --profile.
    """
    min_flag, opt_flag, max_flag = (
        f"--{level}-shapes" if number is None else f"Profile {number}'s {level}" for level in LEVELS
    )
    low = _given(inputs, min_shapes, min_flag)
    usual = _given(inputs, opt_shapes, opt_flag)
    high = _given(inputs, max_shapes, max_flag)
    opt = _complete(inputs, usual, opt_flag, fallback=low | high)
    profile = Profile(
        _complete(inputs, low, min_flag, fallback=opt),
        opt,
        _complete(inputs, high, max_flag, fallback=opt),
    )
    place = "" if number is None else f" in profile {number}"
    for name in opt:
        smallest, largest = profile.min[name], profile.max[name]
        if not _between(smallest, opt[name], largest):
            raise InputError(
                f"The shapes of {name!r}{place} contradict each other: "
                f"min {spell_shape(smallest)}, "
                f"opt {spell_shape(opt[name])}, max {spell_shape(largest)}. "
                "Each size must satisfy min <= opt <= max."
            )
    return profile


def profile_around(inputs: Sequence[ModelInput], feeds: Sequence[Tensors]) -> Profile:
    """The narrowest profile that holds every feed. The first feed gives the opt shapes."""
    shapes = [{i.name: feed[i.name].shape for i in inputs} for feed in feeds]
    around = envelope([Profile(each, each, each) for each in shapes])
    return resolve_profile(inputs, around.min, around.opt, around.max)


def require_within(
    profiles: Sequence[Profile], feeds: Sequence[Tensors], numbered: bool = False
) -> None:
    """Refuses a feed that no one profile holds."""
    for feed in feeds:
        if any(profile.holds_feed(feed) for profile in profiles):
            continue
        shapes = {name: array.shape for name, array in feed.items()}
        if numbered:
            raise InputError(
                f"--inputs has the shapes {spell_shapes(shapes)}, outside every profile "
                f"({spell_profiles(profiles)}). Pass other inputs, or widen a --profile."
            )
        name = next(name for name in shapes if not profiles[0].holds({name: shapes[name]}))
        raise InputError(
            f"--inputs gives {name!r} the shape {spell_shape(shapes[name])}, outside the "
            f"profile ({profiles[0]}). Pass other inputs, or widen the profile with "
            "--min-shapes and --max-shapes."
        )


def spell_profiles(profiles: Sequence[Profile]) -> str:
    return " | ".join(map(str, profiles))


def _between(low: Shape, shape: Shape, high: Shape) -> bool:
    return all(a <= size <= b for a, size, b in zip(low, shape, high, strict=True))


def _given(inputs: Sequence[ModelInput], spec: ShapeSpec | None, flag: str) -> Shapes:
    shapes = parse_shapes(spec, flag)
    by_name = {i.name: i for i in inputs}
    for name, shape in shapes.items():
        if name not in by_name:
            raise InputError(
                f"{flag} names {name!r}, which is not an input of the model. "
                f"Its inputs are: {', '.join(by_name) or 'none'}."
            )
        if not by_name[name].accepts(shape):
            raise InputError(
                f"{flag} gives {name!r} the shape {spell_shape(shape)}, but the model declares "
                f"{spell_shape(by_name[name].dims)}. Match its rank and its fixed sizes."
            )
    return shapes


def _complete(inputs: Sequence[ModelInput], given: Shapes, flag: str, fallback: Shapes) -> Shapes:
    """Fills in each size from the model, `given`, an axis of the same name, or `fallback`."""
    named = _named_sizes(inputs, given, flag)
    rest = {name: shape for name, shape in fallback.items() if name not in given}
    named = _named_sizes(inputs, rest, "The profile") | named

    def size(model_input: ModelInput, axis: int) -> int | None:
        dim = model_input.dims[axis]
        if dim is not None:
            return dim if isinstance(dim, int) else named.get(dim)
        shape = given.get(model_input.name, fallback.get(model_input.name))
        return None if shape is None else shape[axis]

    sizes = {i.name: [size(i, axis) for axis in range(len(i.dims))] for i in inputs}
    if any(None in shape for shape in sizes.values()):
        raise _missing_shapes(inputs, sizes, flag)
    return {name: tuple(s for s in shape if s is not None) for name, shape in sizes.items()}


def _named_sizes(inputs: Sequence[ModelInput], shapes: Shapes, source: str) -> dict[str, int]:
    first: dict[str, tuple[int, str]] = {}
    for model_input in inputs:
        for dim, size in zip(model_input.dims, shapes.get(model_input.name, ()), strict=False):
            if not isinstance(dim, str):
                continue
            other_size, other_input = first.setdefault(dim, (size, model_input.name))
            if other_size != size:
                raise InputError(
                    f"{source} makes the axis {dim!r} {other_size} in {other_input!r} but {size} "
                    f"in {model_input.name!r}. TensorRT requires axes of one name to be equal: "
                    "give them one size, or export them under different names."
                )
    return {dim: size for dim, (size, _) in first.items()}


def _missing_shapes(
    inputs: Sequence[ModelInput], sizes: Mapping[str, Sequence[int | None]], flag: str
) -> InputError:
    missing = [i for i in inputs if None in sizes[i.name]]
    template = {
        i.name: [
            f"<{dim or 'size'}>" if size is None else size
            for dim, size in zip(i.dims, sizes[i.name], strict=True)
        ]
        for i in inputs
        if i.is_dynamic
    }
    shapes = shlex.quote(spell_shapes(template))
    remedy = f"pass {flag} {shapes} (and --min-shapes and --max-shapes for a range)"
    if not flag.startswith("--"):
        remedy = f"give {flag.lower()} as {shapes}"
    return InputError(
        f"No shape is given for the dynamic input{'s' * (len(missing) > 1)} "
        f"{', '.join(f'{i.name} {spell_shape(i.dims)}' for i in missing)}. Fill in the sizes and "
        f"{remedy}."
    )
