"""Stable Diffusion 3 and 3.5."""

from __future__ import annotations

from typing import TYPE_CHECKING

from trt_fuse.models.diffusion.parts.base import Family
from trt_fuse.models.diffusion.parts.text_encoders import T5, T5_TOKENS, Clip, clip_tokens
from trt_fuse.models.diffusion.parts.transformer import Transformer
from trt_fuse.models.diffusion.parts.vae import VaeDecoder, downscaling
from trt_fuse.models.diffusion.sizes import Axis, Input, Range, Sizes

if TYPE_CHECKING:
    from trt_fuse.models.diffusion.source import Source

_USUAL_T5_TOKENS = 256


class Sd3Transformer(Transformer):
    classes = ("SD3Transformer2DModel",)
    layers = (
        r"transformer_blocks\.\d+\.(attn2?\.(to_(q|k|v|out\.0|add_out)|add_[qkv]_proj)"
        r"|ff(_context)?\.net\.(0\.proj|2))"
    )

    def inputs(self, source: Source, sizes: Sizes) -> dict[str, Input]:
        batch = sizes.batch_axis(guided=True)
        patch = source.number(self.name, "patch_size", 2)
        sides = sizes.sides(downscaling(source), multiple=patch)
        clip = clip_tokens(source)
        text = Axis("text_tokens", Range(clip + 1, clip + _USUAL_T5_TOKENS, clip + T5_TOKENS))
        text_width = source.number(self.name, "joint_attention_dim", 4096)
        pooled = source.number(self.name, "pooled_projection_dim", 2048)
        return {
            "hidden_states": Input(batch, source.number(self.name, "in_channels", 16), *sides),
            "encoder_hidden_states": Input(batch, text, text_width),
            "pooled_projections": Input(batch, pooled),
            "timestep": Input(batch, dtype="float32"),
        }


class Sd3(Family):
    name = "sd3"
    title = "Stable Diffusion 3 or 3.5"
    parts = (
        Clip("text_encoder"),
        Clip("text_encoder_2"),
        T5("text_encoder_3", optional=True, usual_tokens=_USUAL_T5_TOKENS),
        Sd3Transformer("transformer"),
        VaeDecoder(),
    )

    def pipeline_class(self, source: Source) -> str:
        return "StableDiffusion3Pipeline"

    def native_size(self, source: Source) -> tuple[int, int]:
        side = source.number("transformer", "sample_size", 128) * downscaling(source)
        return side, side

    def size_step(self, source: Source) -> int:
        return source.number("transformer", "patch_size", 2) * downscaling(source)

    def largest_side(self, source: Source) -> int:
        return source.number("transformer", "pos_embed_max_size", 96) * self.size_step(source)
