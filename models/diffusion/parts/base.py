"""What a family declares: its parts, and how each is exported and then stood in for."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module

    from trt_fuse.models.diffusion.parts.controlnet import ControlNet
    from trt_fuse.models.diffusion.sizes import Input, Sizes
    from trt_fuse.models.diffusion.source import Source
    from trt_fuse.models.diffusion.stand_ins import StandIn


@dataclass(frozen=True)
class Part(ABC):
    """A model of a pipeline that gets an engine.

    `call` and `forward` are two halves of the model's own forward method. `call` is exported, and
    `forward` stays in Python to turn the pipeline's arguments into the engine's inputs.
    """

    name: str  # of the engine
    optional: bool = False

    library: ClassVar[str] = "diffusers"
    classes: ClassVar[tuple[str, ...]]

    @property
    def component(self) -> str:
        """The pipeline's attribute, and the folder of the weights."""
        return self.name

    @abstractmethod
    def inputs(self, source: Source, sizes: Sizes) -> dict[str, Input]:
        """Declares the engine's inputs, from which the export and the profile follow."""

    @abstractmethod
    def outputs(self, source: Source) -> list[str]:
        """Names the results of `call`."""

    @abstractmethod
    def call(self, model: Any, **tensors: Tensor) -> Sequence[Tensor]:
        """Computes the engine's outputs from its inputs, in PyTorch."""

    @abstractmethod
    def forward(self, stand_in: StandIn, *arguments: Any, **keywords: Any) -> Any:
        """Answers the pipeline's call with `stand_in.run`, which refuses unknown inputs."""

    def require_exportable(self, source: Source) -> None:  # noqa: B027
        """Refuses a config that `call` would not honour."""

    def why_not_fp16(self, source: Source) -> str | None:
        """Returns the warning for a part that overflows in FP16, and so stays in FP32."""
        return None

    def is_wanted(self, pipeline: Any) -> bool:
        """Whether a pipeline that lacks this model means to use its engine."""
        return True

    def install(self, stand_in: StandIn, original: Any | None) -> Module:
        """Returns the pipeline's new component, with whatever else pipelines read from it."""
        return stand_in


class Denoiser(Part):
    """The part that runs at every step."""

    # Matches the whole module names of the attention and feed-forward layers.
    layers: ClassVar[str]

    def outputs(self, source: Source) -> list[str]:
        return ["out_sample"]

    def is_unused(self, layer: str, config: Any) -> bool:
        """Whether a layer's result never reaches the output, so that the export drops it."""
        return False


class Family(ABC):
    """Pipelines that have the same parts."""

    name: ClassVar[str]  # in pipeline.json
    title: ClassVar[str]
    parts: ClassVar[tuple[Part, ...]]
    controlnet: ClassVar[type[ControlNet] | None] = None  # if the denoiser takes residuals
    in_pytorch: ClassVar[Mapping[str, str]] = {}  # why a component gets no engine
    recorded_steps: ClassVar[int] = 2  # enough for the pipeline to call every part

    @property
    def denoiser(self) -> Denoiser:
        """The first denoiser, whose class tells the family."""
        return next(part for part in self.parts if isinstance(part, Denoiser))

    @abstractmethod
    def pipeline_class(self, source: Source) -> str:
        """Names diffusers' pipeline that needs nothing but a prompt."""

    @abstractmethod
    def native_size(self, source: Source) -> tuple[int, int]:
        """Returns the default height and width, in pixels."""

    @abstractmethod
    def size_step(self, source: Source) -> int:
        """Returns what the height and width must be multiples of."""

    def largest_side(self, source: Source) -> int | None:
        """Returns the most pixels that the model's table of positions covers, if it has one."""
        return None

    def frames(self, source: Source) -> tuple[int, int] | None:
        """Returns a video's default number of frames, and the step between valid numbers."""
        return None
