"""Turns the ranges of batch size and resolution into each model's optimization profile."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from trt_fuse.builder.common.profile import Profile
from trt_fuse.builder.common.shapes import spell_shape
from trt_fuse.builder.common.signature import ModelInput
from trt_fuse.errors import InputError
from trt_fuse.models.diffusion.source import TEXT_ENCODERS, UNET, VAE_DECODER, Source

RangeSpec = int | str | Sequence[int]


class Range(NamedTuple):
    min: int
    opt: int
    max: int


@dataclass(frozen=True)
class Sizes:
    """The batch size in images, and the height and width in pixels."""

    batch: Range
    height: Range
    width: Range


@dataclass(frozen=True)
class _Axis:
    range: Range
    option: str | None = None
    also_fixed_at: tuple[int, ...] = ()  # other sizes at which an export may have fixed it


def resolve_sizes(
    source: Source, batch: RangeSpec, height: RangeSpec | None, width: RangeSpec | None
) -> Sizes:
    native_height, native_width = source.native_size
    sizes = Sizes(
        parse_range(batch, "--batch"),
        parse_range(native_height if height is None else height, "--height"),
        parse_range(native_width if width is None else width, "--width"),
    )
    for option, sides in (("--height", sizes.height), ("--width", sizes.width)):
        for side in sides:
            if side % source.size_step:
                raise InputError(
                    f"{option} has {side}. Pass multiples of {source.size_step} for this pipeline."
                )
    return sizes


def parse_range(spec: RangeSpec, option: str) -> Range:
    words = map(str, spec) if isinstance(spec, list | tuple) else str(spec).split(":")
    sizes = [int(word) if re.fullmatch("[0-9]{1,9}", word) else 0 for word in words]
    if len(sizes) not in (1, 3) or sizes[0] < 1 or sizes != sorted(sizes):
        raise InputError(
            f"{option} is {spec!r}. Pass one positive size, or MIN:OPT:MAX in rising order."
        )
    return Range(*(sizes * 3)[:3])


def profile_of(part: str, inputs: Sequence[ModelInput], source: Source, sizes: Sizes) -> Profile:
    known = _axes_by_input(part, source, sizes)
    ranges = {}
    for model_input in inputs:
        if model_input.name not in known:
            raise InputError(
                f"{part} has an input {model_input.name!r}, which a Stable Diffusion pipeline "
                f"doesn't fill. It may have: {', '.join(known)}. Build it with `trt-fuse build`."
            )
        ranges[model_input.name] = _ranges(part, model_input, known[model_input.name])
    low, usual, high = (
        {name: tuple(axis[level] for axis in axes) for name, axes in ranges.items()}
        for level in range(3)
    )
    return Profile(low, usual, high)


def _axes_by_input(part: str, source: Source, sizes: Sizes) -> dict[str, list[_Axis | None]]:
    """Returns the axes of each possible input. None is an axis that must be static."""

    def single(size: int) -> _Axis:
        return _Axis(Range(size, size, size))

    low, usual, high = sizes.batch
    tokens = single(source.tokens)
    height, width = (
        _Axis(Range(*(side // source.pixels_per_latent for side in sides)), option)
        for sides, option in ((sizes.height, "--height"), (sizes.width, "--width"))
    )
    if part in TEXT_ENCODERS:  # one prompt may give several images
        return {"input_ids": [_Axis(Range(1, usual, high), "--batch", (1,)), tokens]}
    if part == VAE_DECODER:  # an image at a time: at full size, each takes gigabytes
        channels = single(source.number(part, "latent_channels", 4))
        return {"latent_sample": [_Axis(Range(1, 1, 1), "--batch"), channels, height, width]}
    # Classifier-free guidance doubles the batch.
    batch = _Axis(Range(low, 2 * usual, 2 * high), "--batch", (low, 2 * low) * (low == high))
    return {
        "sample": [batch, single(source.number(UNET, "in_channels", 4)), height, width],
        "timestep": [_Axis(batch.range, "--batch", (1, *batch.also_fixed_at))],
        "encoder_hidden_states": [batch, tokens, None],
        "text_embeds": [batch, None],
        "time_ids": [batch, None],
        "timestep_cond": [batch, None],
    }


def _ranges(part: str, model_input: ModelInput, axes: Sequence[_Axis | None]) -> list[Range]:
    dims = model_input.dims
    declared = f"{part} declares {model_input.name} as {spell_shape(dims)}"
    if model_input.name == "timestep" and not dims:
        return []
    if len(dims) != len(axes):
        raise InputError(f"{declared}, but a pipeline gives it {len(axes)} axes. Export it again.")
    ranges = []
    for index, (dim, axis) in enumerate(zip(dims, axes, strict=True)):
        if not isinstance(dim, int):
            if axis is None:
                raise InputError(f"{declared}. Export it with a fixed size on axis {index}.")
            ranges.append(axis.range)
            continue
        fixed = Range(dim, dim, dim)
        if axis and axis.option and fixed != axis.range and dim not in axis.also_fixed_at:
            raise InputError(
                f"{declared}, but {axis.option} needs {axis.range.min} to {axis.range.max} on "
                f"axis {index}. Change {axis.option}, or export the model with dynamic axes."
            )
        ranges.append(fixed)
    return ranges
