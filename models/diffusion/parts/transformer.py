"""What the diffusion transformers have in common."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from trt_fuse.models.diffusion.parts.base import Denoiser

if TYPE_CHECKING:
    from torch import Tensor

    from trt_fuse.models.diffusion.stand_ins import StandIn


class Transformer(Denoiser):
    """By default, the engine's inputs are the model's own keyword arguments."""

    def call(self, model: Any, **tensors: Any) -> Sequence[Tensor]:
        return [model(**tensors).sample]

    def engine_inputs(self, stand_in: StandIn, **arguments: Any) -> dict[str, Any]:
        """Turns the pipeline's arguments into the engine's inputs, and passes on unknown ones."""
        return arguments

    def forward(
        self,
        stand_in: StandIn,
        hidden_states: Tensor,
        *,
        return_dict: bool = True,
        **arguments: Any,
    ) -> Any:
        from diffusers.models.modeling_outputs import Transformer2DModelOutput

        inputs = self.engine_inputs(stand_in, hidden_states=hidden_states, **arguments)
        sample = stand_in.only(stand_in.run(inputs))
        return Transformer2DModelOutput(sample=sample) if return_dict else (sample,)


@contextmanager
def replaced_forward(module: Any, forward: Callable[..., Any]) -> Iterator[None]:
    """Makes a module call `forward`, to keep it out of an export."""
    module.forward = forward
    try:
        yield
    finally:
        del module.forward
