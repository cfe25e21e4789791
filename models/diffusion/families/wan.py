"""Wan 2.1 and 2.2, from text to video."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar

from trt_fuse.errors import InputError
from trt_fuse.models.diffusion.parts.base import Family
from trt_fuse.models.diffusion.parts.text_encoders import T5, T5_TOKENS
from trt_fuse.models.diffusion.parts.transformer import Transformer
from trt_fuse.models.diffusion.sizes import Axis, Input, Range, Sizes

if TYPE_CHECKING:
    from trt_fuse.models.diffusion.source import Source
    from trt_fuse.models.diffusion.stand_ins import StandIn

_PATCH = [1, 2, 2]  # frames, height and width


def _pixels_per_latent(source: Source) -> int:
    return source.number("vae", "scale_factor_spatial", 8)


def _frames_per_latent(source: Source) -> int:
    """The first frame has a latent of its own."""
    return source.number("vae", "scale_factor_temporal", 4)


class WanTransformer(Transformer):
    classes = ("WanTransformer3DModel",)
    layers = r"blocks\.\d+\.(attn[12]\.to_(q|k|v|out\.0)|ffn\.net\.(0\.proj|2))"

    def inputs(self, source: Source, sizes: Sizes) -> dict[str, Input]:
        assert sizes.frames is not None
        batch = sizes.batch_axis()
        counts = (1 + (count - 1) // _frames_per_latent(source) for count in sizes.frames)
        frames = Axis("frames", Range(*counts), "--frames")
        sides = sizes.sides(_pixels_per_latent(source), multiple=_PATCH[1])
        channels = source.number(self.name, "in_channels", 16)
        text = Axis("text_tokens", Range(1, T5_TOKENS, T5_TOKENS))
        return {
            "hidden_states": Input(batch, channels, frames, *sides),
            "timestep": Input(batch, dtype="float32"),
            "encoder_hidden_states": Input(batch, text, source.number(self.name, "text_dim", 4096)),
        }

    def require_exportable(self, source: Source) -> None:
        config = source.config(self.name)
        if config.get("image_dim") or config.get("patch_size", _PATCH) != _PATCH:
            raise InputError(
                f"The {self.name} of {source.folder} takes image embeddings, or patches other "
                "than 1 by 2 by 2, which its engine would not. Pass a text-to-video pipeline."
            )

    def engine_inputs(self, stand_in: StandIn, **arguments: Any) -> dict[str, Any]:
        timestep = arguments["timestep"]
        if timestep.ndim == 2:  # the 5B model gets one for each token
            if (timestep != timestep[:, :1]).any():
                raise InputError(
                    f"The engine for {self.name} takes one timestep for a whole video, so it "
                    "can't start from an image. Use a pipeline without engines."
                )
            arguments["timestep"] = timestep[:, 0]
        return arguments


class Wan(Family):
    name = "wan"
    title = "Wan 2.1 or 2.2"
    parts = (
        T5("text_encoder", masked=True),
        WanTransformer("transformer"),
        WanTransformer("transformer_2", optional=True),  # 2.2 switches to it for the later steps
    )
    in_pytorch: ClassVar = {
        "vae": "it decodes a few frames at a time and carries its convolutions' inputs between "
        "them. One graph for a whole video would not fit in a GPU's memory."
    }
    recorded_steps = 4  # to reach the second transformer

    def pipeline_class(self, source: Source) -> str:
        return "WanPipeline"

    def native_size(self, source: Source) -> tuple[int, int]:
        return 480, 832

    def size_step(self, source: Source) -> int:
        return _PATCH[1] * _pixels_per_latent(source)

    def largest_side(self, source: Source) -> int:
        return source.number("transformer", "rope_max_seq_len", 1024) * self.size_step(source)

    def frames(self, source: Source) -> tuple[int, int]:
        return 81, _frames_per_latent(source)
