"""FLUX.1, dev and schnell."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from trt_fuse.models.diffusion.parts.base import Family
from trt_fuse.models.diffusion.parts.text_encoders import T5, T5_TOKENS, Clip
from trt_fuse.models.diffusion.parts.transformer import Transformer, replaced_forward
from trt_fuse.models.diffusion.parts.vae import VaeDecoder, downscaling
from trt_fuse.models.diffusion.sizes import Axis, Input, Range, Sizes

if TYPE_CHECKING:
    from torch import Tensor

    from trt_fuse.models.diffusion.source import Source
    from trt_fuse.models.diffusion.stand_ins import StandIn

_PATCH = 2  # the pipeline packs this many latents a side into a token


class PooledClip(Clip):
    classes = ("CLIPTextModel",)

    def outputs(self, source: Source) -> list[str]:
        return ["pooler_output"]

    def call(self, model: Any, **tensors: Tensor) -> Sequence[Tensor]:
        return [model(**tensors).pooler_output]

    def forward(self, stand_in: StandIn, input_ids: Tensor, **others: Any) -> Any:
        from transformers.modeling_outputs import BaseModelOutputWithPooling

        return BaseModelOutputWithPooling(**self._encode(stand_in, input_ids, **others))


class FluxTransformer(Transformer):
    """Takes the RoPE tables as inputs, since their angles need FP64, which TensorRT lacks.

    A table's row is a token's cosines and then its sines.
    """

    classes = ("FluxTransformer2DModel",)
    layers = (
        r"(single_)?transformer_blocks\.\d+\.(attn\.(to_(q|k|v|out\.0|add_out)|add_[qkv]_proj)"
        r"|ff(_context)?\.net\.(0\.proj|2)|proj_(mlp|out))"
    )

    def inputs(self, source: Source, sizes: Sizes) -> dict[str, Input]:
        batch = sizes.batch_axis()
        image = sizes.tokens(_PATCH * downscaling(source))
        text = Axis("text_tokens", Range(1, T5_TOKENS, T5_TOKENS))
        table = 2 * source.number(self.name, "attention_head_dim", 128)
        text_width = source.number(self.name, "joint_attention_dim", 4096)
        pooled = source.number(self.name, "pooled_projection_dim", 768)
        inputs = {
            "hidden_states": Input(batch, image, source.number(self.name, "in_channels", 64)),
            "encoder_hidden_states": Input(batch, text, text_width),
            "pooled_projections": Input(batch, pooled),
            "timestep": Input(batch, dtype="float32"),
            "image_rope": Input(image, table, dtype="float32"),
            "text_rope": Input(text, table, dtype="float32"),
        }
        if source.config(self.name).get("guidance_embeds"):
            inputs["guidance"] = Input(batch, dtype="float32")
        return inputs

    def call(self, model: Any, **tensors: Any) -> Sequence[Tensor]:
        # The model joins the two streams' ids for `pos_embed`, so the tables travel as the ids.
        tensors |= {"img_ids": tensors.pop("image_rope"), "txt_ids": tensors.pop("text_rope")}
        with replaced_forward(model.pos_embed, lambda tables: tables.chunk(2, dim=-1)):
            return super().call(model, **tensors)

    def engine_inputs(self, stand_in: StandIn, **arguments: Any) -> dict[str, Any]:
        import torch

        for table, name in (("image_rope", "img_ids"), ("text_rope", "txt_ids")):
            ids = arguments.pop(name)
            ids = ids[0] if ids.ndim == 3 else ids  # a batch shares its ids
            arguments[table] = torch.cat(stand_in.skeleton.pos_embed(ids), dim=-1)
        return arguments


class Flux(Family):
    name = "flux"
    title = "FLUX.1"
    parts = (
        PooledClip("text_encoder"),
        T5("text_encoder_2"),
        FluxTransformer("transformer"),
        VaeDecoder(),
    )

    def pipeline_class(self, source: Source) -> str:
        return "FluxPipeline"

    def native_size(self, source: Source) -> tuple[int, int]:
        return 128 * downscaling(source), 128 * downscaling(source)

    def size_step(self, source: Source) -> int:
        return _PATCH * downscaling(source)
