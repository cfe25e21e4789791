"""Optimization profiles as TensorRT holds them, and the choice of one for a set of inputs."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from numpy.typing import NDArray

from trt_fuse.builder.common.profile import Profile
from trt_fuse.builder.common.shapes import Shapes

Range = tuple[Sequence[int], Sequence[int], Sequence[int]]  # min, opt, max


@dataclass(frozen=True)
class Ranges:
    """One optimization profile: each input's min, opt and max shapes."""

    shapes: Mapping[str, Range]
    values: Mapping[str, Range] = field(default_factory=dict)  # of the shape tensors

    @classmethod
    def of(cls, profile: Profile, values: Mapping[str, Range] | None = None) -> Self:
        shapes = {
            name: (profile.min[name], opt, profile.max[name]) for name, opt in profile.opt.items()
        }
        return cls(shapes, values or {})


def holds(limits: Range, sizes: Sequence[int]) -> bool:
    low, _, high = limits
    return len(sizes) == len(low) and all(
        a <= size <= b for a, size, b in zip(low, sizes, high, strict=True)
    )


def profiles_holding(
    profiles: Sequence[Ranges], shapes: Shapes, values: Mapping[str, NDArray[Any]]
) -> list[int]:
    """Returns the indices of the profiles that hold the inputs, with the best one first.

    TensorRT tunes a profile for its opt shapes, so the best has those nearest to the inputs, by
    ratio. A decode step then runs in its own profile even if the prefill profile holds it too.
    """

    def pairs(profile: Ranges) -> Iterator[tuple[Range, Sequence[int]]]:
        yield from ((limits, shapes[name]) for name, limits in profile.shapes.items())
        yield from ((limits, values[n].ravel().tolist()) for n, limits in profile.values.items())

    distances = {
        index: sum(
            abs(math.log1p(abs(size)) - math.log1p(abs(usual)))
            for (_, opt, _), sizes in pairs(profile)
            for size, usual in zip(sizes, opt, strict=True)
        )
        for index, profile in enumerate(profiles)
        if all(holds(*pair) for pair in pairs(profile))
    }
    return sorted(distances, key=distances.__getitem__)


def read_profiles(trt: Any, engine: Any) -> list[Ranges]:
    """Reads the profiles of a loaded ICudaEngine."""
    names = map(engine.get_tensor_name, range(engine.num_io_tensors))
    inputs = [name for name in names if engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT]
    profiles = []
    for index in range(max(engine.num_optimization_profiles, 1)):
        shapes, values = {}, {}
        for name in inputs:
            shape = tuple(engine.get_tensor_shape(name))
            levels = engine.get_tensor_profile_shape(name, index) if -1 in shape else [shape] * 3
            shapes[name] = _as_range(levels)
            # The index comes first here, although the binding's keywords say the opposite.
            if engine.is_shape_inference_io(name) and (
                levels := engine.get_tensor_profile_values(index, name)
            ):
                values[name] = _as_range(levels)
        profiles.append(Ranges(shapes, values))
    return profiles


def _as_range(levels: Sequence[Sequence[int]]) -> Range:
    low, opt, high = map(tuple, levels)
    return low, opt, high
