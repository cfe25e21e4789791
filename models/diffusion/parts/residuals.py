"""How a denoiser's engine takes a ControlNet's residuals: as tables with a row for each position.

The engine reads a table's rows in order, and starts again when they run out. So one row of zeros
stands for no ControlNet, no shape depends on which ControlNet runs, and the checks can use small
tables at any image size.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from trt_fuse.errors import InputError
from trt_fuse.models.diffusion.sizes import Axis, Input, Range

if TYPE_CHECKING:
    from torch import Tensor

    from trt_fuse.models.diffusion.stand_ins import StandIn

_MOST_VALUES = 2**31 - 1  # that every version of TensorRT takes in one tensor
_CHECKED_ROWS = 1021  # a prime, so that each block and sample starts at another row
# Enough for the checks to see, and too little to move what --precision measures.
_CHECKED_DEVIATION = 0.1


def table_input(axis: str, usual_rows: int, most_rows: int, channels: int) -> Input:
    """Declares a table. Its values for the checks are noise, since a real ControlNet's would make
    the denoiser's build depend on that ControlNet."""

    def noise(random: np.random.Generator, shape: Sequence[int]) -> np.ndarray:
        return random.normal(0, _CHECKED_DEVIATION, (min(shape[0], _CHECKED_ROWS), channels))

    most_rows = min(most_rows, _MOST_VALUES // channels)
    rows = Axis(axis, Range(1, min(usual_rows, most_rows), most_rows))
    return Input(rows, channels, made_up=noise)


@dataclass(frozen=True)
class Residual:
    """Takes a residual's place in the exported call, and the shape of whatever it is added to.

    `index` says which of the table's residuals it is.
    """

    table: Tensor
    index: Tensor | None = None
    channel_axis: int = -1

    def __radd__(self, states: Tensor) -> Tensor:
        import torch

        shape = list(states.shape)
        del shape[self.channel_axis]
        count = math.prod(shape)
        rows = torch.arange(count, device=states.device)
        if self.index is not None:
            rows = rows + self.index * count
        # A tensor, since the exporter can't take the remainder by a dynamic size.
        length = torch.full((), self.table.shape[0], dtype=rows.dtype, device=rows.device)
        found = torch.nn.functional.embedding((rows % length).view(shape), self.table)
        return states + (found if self.channel_axis == -1 else found.movedim(-1, self.channel_axis))


def table_of(
    stand_in: StandIn,
    name: str,
    residuals: Sequence[Tensor] = (),
    positions: Sequence[int] = (),
) -> dict[str, Any]:
    """Returns the input `name`, if the engine has it, for residuals whose channels come last.

    `positions` is the shape, without the channels, of what they are added to.
    """
    import torch

    wanted = stand_in.engine.inputs.get(name)
    if wanted is None:
        if residuals:
            raise InputError(
                f"The engine for {stand_in.part.name} takes nothing from a ControlNet. Build the "
                "engines again from PyTorch weights, with --controlnet."
            )
        return {}
    shape = (*positions, wanted.max_shape[1])
    if not residuals:
        return {name: stand_in.anchor.new_zeros(1, shape[-1])}
    try:
        whole = [residual.expand(shape) for residual in residuals]
    except RuntimeError as error:
        raise InputError(f"A ControlNet's residual doesn't fit {name}: {error}") from None
    return {name: torch.stack(whole).flatten(0, -2)}
