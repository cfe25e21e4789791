"""Qwen-Image, from text to image."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from trt_fuse.errors import InputError
from trt_fuse.models.diffusion.parts.base import Family
from trt_fuse.models.diffusion.parts.text_encoders import TextEncoder
from trt_fuse.models.diffusion.parts.transformer import Transformer, replaced_forward
from trt_fuse.models.diffusion.parts.vae import VaeDecoder
from trt_fuse.models.diffusion.sizes import Axis, Input, Range, Sizes

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module

    from trt_fuse.models.diffusion.source import Source
    from trt_fuse.models.diffusion.stand_ins import StandIn

_PATCH = 2  # the pipeline packs this many latents a side into a token
_PROMPT_TOKENS = Range(1, 128, 1024)  # prompts are not padded to a fixed length
_MASK = "encoder_hidden_states_mask"
_TEMPLATE_TOKENS = 34  # the system prompt, which only the text encoder sees


def _pixels_per_latent(source: Source) -> int:
    return 1 << len(source.config("vae").get("temperal_downsample", [False, True, True]))


class QwenTextEncoder(TextEncoder):
    """The language model of Qwen2.5-VL, without its vision tower and its head."""

    classes = ("Qwen2_5_VLForConditionalGeneration",)

    def inputs(self, source: Source, sizes: Sizes) -> dict[str, Input]:
        _, usual, most = (count + _TEMPLATE_TOKENS for count in _PROMPT_TOKENS)
        ids = Input(self._batch(sizes), Axis("tokens", Range(1, usual, most)), dtype="int64")
        return {"input_ids": ids, "attention_mask": ids}

    def outputs(self, source: Source) -> list[str]:
        return ["last_hidden_state"]

    def require_exportable(self, source: Source) -> None:
        pipeline = str(source.config(".", "model_index.json").get("_class_name"))
        if "Edit" in pipeline:  # its models have the same classes and configs
            raise InputError(
                f"{source.folder} is a {pipeline}, whose {self.name} reads images, which its "
                "engine would not. Pass Qwen-Image's text-to-image pipeline."
            )

    def call(self, model: Any, **tensors: Tensor) -> Sequence[Tensor]:
        return [model.model.language_model(**tensors, use_cache=False).last_hidden_state]

    def forward(
        self, stand_in: StandIn, input_ids: Tensor, *, output_hidden_states: bool, **others: Any
    ) -> Any:
        from transformers.modeling_outputs import BaseModelOutput

        last = stand_in.only(self._encode(stand_in, input_ids, **others))
        return BaseModelOutput(hidden_states=(last,))  # the pipeline reads hidden_states[-1]


@dataclass(frozen=True)
class _ComplexTable:
    """Turns complex only after the model's `unsqueeze`, which exports for real tensors alone."""

    pairs: Tensor

    def unsqueeze(self, axis: int) -> Tensor:
        import torch

        return torch.view_as_complex(self.pairs.unsqueeze(axis))


class QwenTransformer(Transformer):
    """Takes the RoPE tables as pairs of floats, since ONNX has no complex arithmetic."""

    classes = ("QwenImageTransformer2DModel",)
    layers = (
        r"transformer_blocks\.\d+\.(attn\.(to_(q|k|v|out\.0|add_out)|add_[qkv]_proj)"
        r"|(img|txt)_mlp\.net\.(0\.proj|2))"
    )

    def inputs(self, source: Source, sizes: Sizes) -> dict[str, Input]:
        batch = sizes.batch_axis()
        image = sizes.tokens(_PATCH * _pixels_per_latent(source))
        text = Axis("text_tokens", _PROMPT_TOKENS)
        pairs = source.number(self.name, "attention_head_dim", 128) // 2
        text_width = source.number(self.name, "joint_attention_dim", 3584)
        return {
            "hidden_states": Input(batch, image, source.number(self.name, "in_channels", 64)),
            "encoder_hidden_states": Input(batch, text, text_width),
            _MASK: Input(batch, text, dtype="bool"),
            "timestep": Input(batch, dtype="float32"),
            "image_rope": Input(image, pairs, 2, dtype="float32"),
            "text_rope": Input(text, pairs, 2, dtype="float32"),
        }

    def is_unused(self, layer: str, config: Any) -> bool:
        """Nothing reads the text that the last block writes, but LoRAs have factors for it."""
        last = f"transformer_blocks.{config.num_layers - 1}"
        return layer.startswith((f"{last}.attn.to_add_out", f"{last}.txt_mlp."))

    def require_exportable(self, source: Source) -> None:
        config = source.config(self.name)
        for key in ("guidance_embeds", "zero_cond_t", "use_additional_t_cond", "use_layer3d_rope"):
            if config.get(key):
                raise InputError(
                    f"The {self.name} of {source.folder} has {key}, which its engine would not. "
                    "Pass Qwen-Image's text-to-image pipeline."
                )

    def call(self, model: Any, **tensors: Any) -> Sequence[Tensor]:
        tables = [_ComplexTable(tensors.pop(name)) for name in ("image_rope", "text_rope")]
        # The mask goes straight to the blocks: the model's check of it would fix the text's length.
        mask = {_MASK: tensors.pop(_MASK)}

        def add_mask(block: Module, arguments: Any, keywords: dict[str, Any]) -> Any:
            return arguments, keywords | mask

        with ExitStack() as changes:
            changes.enter_context(replaced_forward(model.pos_embed, lambda *shapes, **more: tables))
            for block in model.transformer_blocks:
                changes.enter_context(block.register_forward_pre_hook(add_mask, with_kwargs=True))
            return super().call(model, **tensors)

    def engine_inputs(self, stand_in: StandIn, **arguments: Any) -> dict[str, Any]:
        import torch

        text = arguments["encoder_hidden_states"]
        if arguments.get(_MASK) is None:  # no prompt is padded
            arguments[_MASK] = text.new_ones(text.shape[:2])
        tables = stand_in.rope(
            arguments.pop("img_shapes"), max_txt_seq_len=text.shape[1], device=text.device
        )
        arguments["image_rope"], arguments["text_rope"] = map(torch.view_as_real, tables)
        return arguments

    def install(self, stand_in: StandIn, original: Any | None) -> Module:
        empty = stand_in.skeleton.pos_embed  # its tables are on the meta device
        stand_in.keep(rope=type(empty)(empty.theta, empty.axes_dim, empty.scale_rope))
        return stand_in


class QwenVaeDecoder(VaeDecoder):
    """A video decoder, of which an image is the first frame."""

    classes = ("AutoencoderKLQwenImage",)

    def inputs(self, source: Source, sizes: Sizes) -> dict[str, Input]:
        sides = sizes.sides(_pixels_per_latent(source))
        return {"latent_sample": Input(1, source.number("vae", "z_dim", 16), 1, *sides)}

    def call(self, model: Any, **tensors: Tensor) -> Sequence[Tensor]:
        # Without a cache, it takes the frames before to be zeros and adds none in between.
        return [model.decoder(model.post_quant_conv(tensors["latent_sample"]))]

    def forward(self, stand_in: StandIn, latents: Tensor, **cache: Any) -> Tensor:
        earlier = cache["feat_cache"]  # a list that the VAE empties before each video or tile
        if earlier:
            raise InputError(f"The engine for {self.name} decodes one frame, and not a video.")
        earlier.append(latents)
        return super().forward(stand_in, latents)


class QwenImage(Family):
    name = "qwen_image"
    title = "Qwen-Image"
    parts = (QwenTextEncoder("text_encoder"), QwenTransformer("transformer"), QwenVaeDecoder())

    def pipeline_class(self, source: Source) -> str:
        return "QwenImagePipeline"

    def native_size(self, source: Source) -> tuple[int, int]:
        return 128 * _pixels_per_latent(source), 128 * _pixels_per_latent(source)

    def size_step(self, source: Source) -> int:
        return _PATCH * _pixels_per_latent(source)
