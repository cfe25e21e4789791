"""The interface that `Engine` uses to run a loaded plan."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from trt_fuse.builder.trt.profiles import Ranges

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Input:
    """An input of a plan. The shapes are those of its first profile."""

    dtype: np.dtype[Any]
    min_shape: Shape
    max_shape: Shape
    on_host: bool = False  # its values decide a shape


class Plan(Protocol):
    """Every call is made with the plan's CUDA context current."""

    inputs: dict[str, Input]
    outputs: dict[str, np.dtype[Any]]
    profiles: list[Ranges]

    def set_profile(self, index: int, stream: int) -> None:
        """Switches from the first profile, or the last one set. `set_shapes` must follow."""

    def set_shapes(
        self, shapes: Mapping[str, Shape], host_values: Mapping[str, NDArray[Any]]
    ) -> dict[str, Shape]:
        """Returns the outputs' shapes. The caller keeps `host_values` alive and unchanged."""

    def execute(self, addresses: Mapping[str, int], stream: int) -> None:
        """Enqueues one run. `addresses` has every tensor that is on the device."""
