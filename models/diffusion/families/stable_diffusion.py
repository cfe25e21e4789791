"""Stable Diffusion 1.5, 2 and XL, with Optimum's input and output names.

Sizes default to SD 1.5's, since some ONNX folders have no configs.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from trt_fuse.errors import InputError
from trt_fuse.models.diffusion.parts.base import Denoiser, Family
from trt_fuse.models.diffusion.parts.text_encoders import Clip, clip_tokens
from trt_fuse.models.diffusion.parts.vae import VaeDecoder, downscaling
from trt_fuse.models.diffusion.sizes import Input, Sizes

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module

    from trt_fuse.models.diffusion.source import Source
    from trt_fuse.models.diffusion.stand_ins import StandIn

_ADDED_CONDITIONS = ("text_embeds", "time_ids")


class UNet(Denoiser):
    classes = ("UNet2DConditionModel",)
    layers = r".*\.(attn[12]\.to_(q|k|v|out\.0)|ff\.net\.(0\.proj|2))"

    def inputs(self, source: Source, sizes: Sizes) -> dict[str, Input]:
        batch = sizes.batch_axis(guided=True)
        channels = source.number(self.name, "in_channels", 4)
        sides = sizes.sides(downscaling(source), multiple=downscaling(source, self.name))
        shared = dataclasses.replace(batch, also_fixed_at=(1, *batch.also_fixed_at))
        inputs = {
            "sample": Input(batch, channels, *sides),
            # Floats, since some schedulers step between integers.
            "timestep": Input(shared, dtype="float32", may_be_scalar=True),
        }
        widths = self._widths(source)
        text = Input(batch, clip_tokens(source), widths.pop("encoder_hidden_states"))
        return (
            inputs
            | {"encoder_hidden_states": text}
            | {name: Input(batch, width) for name, width in widths.items()}
        )

    def _widths(self, source: Source) -> dict[str, int | None]:
        """Returns the last axis of each condition. An ONNX model declares its own."""
        if source.is_onnx:
            return dict.fromkeys(["encoder_hidden_states", *_ADDED_CONDITIONS, "timestep_cond"])
        config = source.config(self.name)
        text = config.get("cross_attention_dim", 1280)
        widths = {"encoder_hidden_states": text[0] if isinstance(text, list) else text}
        if config.get("addition_embed_type"):
            pooled = source.number("text_encoder_2", "projection_dim", 1280)
            both = source.number(self.name, "projection_class_embeddings_input_dim")
            each = source.number(self.name, "addition_time_embed_dim")
            widths |= {"text_embeds": pooled, "time_ids": (both - pooled) // each}
        if config.get("time_cond_proj_dim"):
            widths["timestep_cond"] = source.number(self.name, "time_cond_proj_dim")
        return widths

    def require_exportable(self, source: Source) -> None:
        config = source.config(self.name)
        others = ("class_embed_type", "num_class_embeds", "encoder_hid_dim")
        added = config.get("addition_embed_type")
        if any(map(config.get, others)) or added not in (None, "text_time"):
            raise InputError(
                f"The UNet of {source.folder} takes class labels or image embeddings, which its "
                "engine would not. Pass a pipeline of Stable Diffusion 1.5, 2 or XL."
            )

    def call(self, model: Any, **tensors: Tensor) -> Sequence[Tensor]:
        added = {name: tensors.pop(name) for name in _ADDED_CONDITIONS if name in tensors}
        return [model(**tensors, added_cond_kwargs=added or None).sample]

    def forward(
        self,
        stand_in: StandIn,
        sample: Tensor,
        timestep: Any,
        encoder_hidden_states: Tensor,
        *,
        added_cond_kwargs: Mapping[str, Any] | None = None,
        return_dict: bool = True,
        **others: Any,
    ) -> Any:
        from diffusers.models.unets.unet_2d_condition import UNet2DConditionOutput

        step = 2 ** (len(stand_in.config.block_out_channels) - 1)
        if any(side % step for side in sample.shape[2:]):
            raise InputError(
                f"The latents are {sample.shape[2]} by {sample.shape[3]}, and the engine takes "
                f"multiples of {step}. Choose another height or width."
            )
        tensors = {
            "sample": sample,
            "timestep": _timesteps(stand_in, timestep, len(sample)),
            "encoder_hidden_states": encoder_hidden_states,
            **(added_cond_kwargs or {}),
            **others,
        }
        noise = stand_in.only(stand_in.run(tensors))
        return UNet2DConditionOutput(sample=noise) if return_dict else (noise,)

    def install(self, stand_in: StandIn, original: Any | None) -> Module:
        if stand_in.config.addition_embed_type:  # SDXL's pipeline checks this width
            first = SimpleNamespace(
                in_features=stand_in.config.projection_class_embeddings_input_dim
            )
            stand_in.keep(add_embedding=SimpleNamespace(linear_1=first))
        return stand_in


def _timesteps(stand_in: StandIn, given: Any, batch: int) -> Tensor:
    """Shapes the timestep as the export wants it: a scalar, one value or one per sample."""
    import torch

    timestep, wanted = torch.as_tensor(given), stand_in.engine.inputs["timestep"]
    if wanted.dtype.kind == "i" and timestep.is_floating_point() and timestep.frac().any():
        raise InputError(
            f"The UNet's engine takes whole timesteps, and the scheduler gave {timestep}. "
            "Use another scheduler, or export the UNet with a float timestep."
        )
    if wanted.max_shape in ((), (1,)) and timestep.numel() == 1:
        return timestep.reshape(wanted.max_shape)
    return timestep.expand(batch)


class Vae(VaeDecoder):
    def why_not_fp16(self, source: Source) -> str | None:
        # Every VAE has force_upcast on by default, but diffusers honours it only for SDXL.
        if not (_is_xl(source) and source.config("vae").get("force_upcast", True)):
            return None
        return (
            "SDXL's VAE overflows in FP16, so it is in FP32. --precision bf16 converts it, and so "
            "does fp16 if the VAE's config turns force_upcast off."
        )


_SECOND_ENCODER = Clip("text_encoder_2", optional=True)


def _is_xl(source: Source) -> bool:
    return _SECOND_ENCODER in source.parts


class StableDiffusion(Family):
    name = "stable_diffusion"
    title = "Stable Diffusion 1.5, 2 or XL"
    # SDXL's refiner has only the second encoder.
    parts = (Clip("text_encoder", optional=True), _SECOND_ENCODER, UNet("unet"), Vae())

    def pipeline_class(self, source: Source) -> str:
        return "StableDiffusionXLPipeline" if _is_xl(source) else "StableDiffusionPipeline"

    def native_size(self, source: Source) -> tuple[int, int]:
        size = source.config("unet").get("sample_size") or 64
        sides = size if isinstance(size, list) and len(size) == 2 else [size, size]
        height, width = (source.positive(side, "sample_size of unet") for side in sides)
        return height * downscaling(source), width * downscaling(source)

    def size_step(self, source: Source) -> int:
        return downscaling(source) * downscaling(source, "unet")
