"""Turns the ranges of batch size and resolution into each part's optimization profile."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from trt_fuse.builder.common.profile import Profile
from trt_fuse.builder.common.shapes import spell_shape
from trt_fuse.errors import InputError

if TYPE_CHECKING:
    import numpy as np

    from trt_fuse.builder.common.signature import ModelInput
    from trt_fuse.models.diffusion.source import Source

RangeSpec = int | str | Sequence[int]


class Range(NamedTuple):
    min: int
    opt: int
    max: int


@dataclass(frozen=True)
class Axis:
    """An axis that is dynamic in the export. Axes of one name are equal."""

    name: str
    range: Range
    option: str | None = None  # the flag that sets the range
    also_fixed_at: tuple[int, ...] = ()  # other sizes at which an ONNX folder may have fixed it
    multiple: int = 1  # of which its sizes are multiples


class Input:
    """An input of a part. An axis of None is one that an ONNX folder's model must fix.

    `dtype` names a PyTorch type, and is the weights' by default. `made_up` gives the checks its
    values for a shape, if a run of the plain pipeline can't.
    """

    def __init__(
        self,
        *axes: Axis | int | None,
        dtype: str | None = None,
        may_be_scalar: bool = False,
        made_up: Callable[[np.random.Generator, Sequence[int]], np.ndarray] | None = None,
    ) -> None:
        self.axes, self.dtype, self.may_be_scalar = axes, dtype, may_be_scalar
        self.made_up = made_up


@dataclass(frozen=True)
class Sizes:
    """The batch size in images or videos, the height and width in pixels, and a video's frames."""

    batch: Range
    height: Range
    width: Range
    frames: Range | None = None

    def batch_axis(self, guided: bool = False) -> Axis:
        """With `guided`, it also holds twice the batch, for classifier-free guidance."""
        low, usual, high = self.batch
        if not guided:
            return Axis("batch", self.batch, "--batch")
        fixed = (low, 2 * low) * (low == high)
        return Axis("batch", Range(low, 2 * usual, 2 * high), "--batch", fixed)

    def sides(self, pixels: int, multiple: int = 1) -> tuple[Axis, ...]:
        """Returns the height and width axes, in units of `pixels`."""
        return tuple(
            Axis(name, Range(*(side // pixels for side in sides)), f"--{name}", multiple=multiple)
            for name, sides in (("height", self.height), ("width", self.width))
        )

    def tokens(self, pixels: int) -> Axis:
        """Returns the axis of an image's patches, which are `pixels` a side."""
        counts = (h * w // pixels**2 for h, w in zip(self.height, self.width, strict=True))
        return Axis("image_tokens", Range(*counts))


def resolve_sizes(
    source: Source,
    batch: RangeSpec,
    height: RangeSpec | None,
    width: RangeSpec | None,
    frames: RangeSpec | None = None,
) -> Sizes:
    native_height, native_width = source.family.native_size(source)
    sizes = Sizes(
        parse_range(batch, "--batch"),
        parse_range(native_height if height is None else height, "--height"),
        parse_range(native_width if width is None else width, "--width"),
        _resolve_frames(source, frames),
    )
    step, largest = source.family.size_step(source), source.family.largest_side(source)
    for option, sides in (("--height", sizes.height), ("--width", sizes.width)):
        if largest and sides.max > largest:
            raise InputError(f"{option} has {sides.max}. This pipeline takes at most {largest}.")
        for side in sides:
            if side % step:
                raise InputError(
                    f"{option} has {side}. Pass multiples of {step} for this pipeline."
                )
    return sizes


def _resolve_frames(source: Source, spec: RangeSpec | None) -> Range | None:
    video = source.family.frames(source)
    if video is None:
        if spec is not None:
            raise InputError(f"{source.family.title} makes no videos. Leave out --frames.")
        return None
    native, step = video
    frames = parse_range(native if spec is None else spec, "--frames")
    for count in frames:
        if (count - 1) % step:
            raise InputError(f"--frames has {count}. Pass 1 more than a multiple of {step}.")
    return frames


def parse_range(spec: RangeSpec, option: str) -> Range:
    words = map(str, spec) if isinstance(spec, list | tuple) else str(spec).split(":")
    sizes = [int(word) if re.fullmatch("[0-9]{1,9}", word) else 0 for word in words]
    if len(sizes) not in (1, 3) or sizes[0] < 1 or sizes != sorted(sizes):
        raise InputError(
            f"{option} is {spec!r}. Pass one positive size, or MIN:OPT:MAX in rising order."
        )
    return Range(*(sizes * 3)[:3])


def profile_of(part: str, inputs: Sequence[ModelInput], declared: Mapping[str, Input]) -> Profile:
    """Returns the profile of a part's ONNX model, or refuses one that a pipeline can't feed."""
    ranges = {}
    for model_input in inputs:
        if model_input.name not in declared:
            raise InputError(
                f"{part} has an input {model_input.name!r}, which its pipeline doesn't fill. "
                f"It may have: {', '.join(declared)}. Build it with `trt-fuse build`."
            )
        ranges[model_input.name] = _ranges(part, model_input, declared[model_input.name])
    low, usual, high = (
        {name: tuple(axis[level] for axis in axes) for name, axes in ranges.items()}
        for level in range(3)
    )
    return Profile(low, usual, high)


def _ranges(part: str, model_input: ModelInput, wanted: Input) -> list[Range]:
    dims, axes = model_input.dims, wanted.axes
    declared = f"{part} declares {model_input.name} as {spell_shape(dims)}"
    if wanted.may_be_scalar and not dims:
        return []
    if len(dims) != len(axes):
        raise InputError(f"{declared}, but a pipeline gives it {len(axes)} axes. Export it again.")
    ranges = []
    for index, (dim, axis) in enumerate(zip(dims, axes, strict=True)):
        if not isinstance(dim, int):
            if axis is None:
                raise InputError(f"{declared}. Export it with a fixed size on axis {index}.")
            ranges.append(axis.range if isinstance(axis, Axis) else Range(axis, axis, axis))
            continue
        fixed = Range(dim, dim, dim)
        if (
            isinstance(axis, Axis)
            and axis.option
            and fixed != axis.range
            and dim not in axis.also_fixed_at
        ):
            raise InputError(
                f"{declared}, but {axis.option} needs {axis.range.min} to {axis.range.max} on "
                f"axis {index}. Change {axis.option}, or export the model with dynamic axes."
            )
        ranges.append(fixed)
    return ranges
