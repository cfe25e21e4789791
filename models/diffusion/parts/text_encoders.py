"""The CLIP and T5 text encoders."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, ClassVar

from trt_fuse.errors import InputError
from trt_fuse.models.diffusion.parts.base import Part
from trt_fuse.models.diffusion.sizes import Axis, Input, Range, Sizes

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module

    from trt_fuse.models.diffusion.source import Source
    from trt_fuse.models.diffusion.stand_ins import StandIn

T5_TOKENS = 512  # the longest max_sequence_length that pipelines take


def clip_tokens(source: Source) -> int:
    """Returns the length that prompts are padded to for CLIP."""
    for name in ("tokenizer", "tokenizer_2"):
        if config := source.config(name, "tokenizer_config.json"):
            return source.positive(config.get("model_max_length", 77), f"{name}'s model_max_length")
    return 77


class TextEncoder(Part):
    library = "transformers"

    def is_wanted(self, pipeline: Any) -> bool:
        """Leaving out the tokenizer too is how SD3 is told to do without T5."""
        return getattr(pipeline, self.name.replace("text_encoder", "tokenizer"), None) is not None

    def _batch(self, sizes: Sizes) -> Axis:
        # One prompt may give several images.
        return Axis("batch", Range(1, sizes.batch.opt, sizes.batch.max), "--batch", (1,))

    def _encode(self, stand_in: StandIn, input_ids: Tensor, **others: Any) -> dict[str, Tensor]:
        # TensorRT reads zeros for an index that is out of range.
        if int(input_ids.max()) >= stand_in.config.get_text_config().vocab_size:
            raise InputError(
                f"The prompt has a token that the engine for {self.name} lacks. "
                "Save the pipeline with its added tokens, and build the engines from that."
            )
        return stand_in.run_in_batches({"input_ids": input_ids, **others})


class Clip(TextEncoder):
    """Makes every hidden state an output, since SDXL, SD3 and clip_skip read earlier ones."""

    classes: ClassVar[tuple[str, ...]] = ("CLIPTextModel", "CLIPTextModelWithProjection")

    def inputs(self, source: Source, sizes: Sizes) -> dict[str, Input]:
        return {"input_ids": Input(self._batch(sizes), clip_tokens(source), dtype="int64")}

    def outputs(self, source: Source) -> list[str]:
        layers = source.number(self.name, "num_hidden_layers", 12)
        return [*_results(source.class_name(self.name)), *_states(layers)]

    def call(self, model: Any, **tensors: Tensor) -> Sequence[Tensor]:
        result = model(**tensors, output_hidden_states=True)
        return (*(result[name] for name in _results(type(model).__name__)), *result.hidden_states)

    def forward(
        self,
        stand_in: StandIn,
        input_ids: Tensor,
        *,
        output_hidden_states: bool = False,
        **others: Any,
    ) -> Any:
        from transformers.modeling_outputs import BaseModelOutput
        from transformers.models.clip.modeling_clip import CLIPTextModelOutput

        names = _results(stand_in.model_class.__name__)
        states = _states(stand_in.config.num_hidden_layers) if output_hidden_states else []
        if missing := [name for name in names + states if name not in stand_in.engine.outputs]:
            raise InputError(
                f"The engine for {self.name} has no output {missing[0]!r}. Export the model with "
                "it, or build the engines from PyTorch weights."
            )
        outputs = self._encode(stand_in, input_ids, **others)
        return (CLIPTextModelOutput if "text_embeds" in names else BaseModelOutput)(
            **{name: outputs[name] for name in names},
            hidden_states=tuple(outputs[name] for name in states) or None,
        )

    def install(self, stand_in: StandIn, original: Any | None) -> Module:
        # For SD 1.5's clip_skip, which applies this norm to an earlier state.
        if original is None:
            norm = stand_in.absent("clip_skip")
        else:
            norm = getattr(original, "text_model", original).final_layer_norm
        stand_in.keep(final_layer_norm=norm, text_model=SimpleNamespace(final_layer_norm=norm))
        return stand_in


def _results(class_name: str) -> list[str]:
    return ["last_hidden_state"] + ["text_embeds"] * class_name.endswith("WithProjection")


def _states(layers: int) -> list[str]:
    return [f"hidden_states.{index}" for index in range(layers + 1)]


@dataclass(frozen=True)
class T5(TextEncoder):
    usual_tokens: int = T5_TOKENS
    masked: bool = False

    classes = ("T5EncoderModel", "UMT5EncoderModel")

    def inputs(self, source: Source, sizes: Sizes) -> dict[str, Input]:
        tokens = Axis("tokens", Range(1, self.usual_tokens, T5_TOKENS))
        names = ["input_ids"] + ["attention_mask"] * self.masked
        return dict.fromkeys(names, Input(self._batch(sizes), tokens, dtype="int64"))

    def outputs(self, source: Source) -> list[str]:
        return ["last_hidden_state"]

    def call(self, model: Any, **tensors: Tensor) -> Sequence[Tensor]:
        return [model(**tensors).last_hidden_state]

    def forward(
        self,
        stand_in: StandIn,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        **others: Any,
    ) -> Any:
        from transformers.modeling_outputs import BaseModelOutput

        outputs = self._encode(stand_in, input_ids, attention_mask=attention_mask, **others)
        return BaseModelOutput(**outputs)
