"""Stable Diffusion 1.5, 2 and XL, with Optimum's input and output names.

Sizes default to SD 1.5's, since some ONNX folders have no configs.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple

from trt_fuse.errors import InputError
from trt_fuse.models.diffusion.parts.base import Denoiser, Family
from trt_fuse.models.diffusion.parts.controlnet import ControlNet
from trt_fuse.models.diffusion.parts.residuals import Residual, table_input, table_of
from trt_fuse.models.diffusion.parts.text_encoders import Clip, clip_tokens
from trt_fuse.models.diffusion.parts.vae import VaeDecoder, downscaling
from trt_fuse.models.diffusion.sizes import Input, Sizes

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module

    from trt_fuse.models.diffusion.source import Source
    from trt_fuse.models.diffusion.stand_ins import StandIn

_ADDED_CONDITIONS = ("text_embeds", "time_ids")
_RESIDUAL = "residual_"  # and its index, as a ControlNet's output and as the UNet's input
_DOWN, _MIDDLE = "down_block_additional_residuals", "mid_block_additional_residual"


def _shared_inputs(source: Source, name: str, sizes: Sizes) -> dict[str, Input]:
    """Declares what the UNet and a ControlNet both take."""
    batch = sizes.batch_axis(guided=True)
    channels = source.number(name, "in_channels", 4)
    sides = sizes.sides(downscaling(source), multiple=downscaling(source, name))
    shared = dataclasses.replace(batch, also_fixed_at=(1, *batch.also_fixed_at))
    inputs = {
        "sample": Input(batch, channels, *sides),
        # Floats, since some schedulers step between integers.
        "timestep": Input(shared, dtype="float32", may_be_scalar=True),
    }
    widths = _widths(source, name)
    text = Input(batch, clip_tokens(source), widths.pop("encoder_hidden_states"))
    return (
        inputs
        | {"encoder_hidden_states": text}
        | {condition: Input(batch, width) for condition, width in widths.items()}
    )


def _widths(source: Source, name: str) -> dict[str, int | None]:
    """Returns the last axis of each condition. An ONNX model declares its own."""
    if source.is_onnx:
        return dict.fromkeys(["encoder_hidden_states", *_ADDED_CONDITIONS, "timestep_cond"])
    config = source.config(name)
    text = config.get("cross_attention_dim", 1280)
    widths = {"encoder_hidden_states": text[0] if isinstance(text, list) else text}
    if config.get("addition_embed_type"):
        pooled = source.number("text_encoder_2", "projection_dim", 1280)
        both = source.number(name, "projection_class_embeddings_input_dim")
        each = source.number(name, "addition_time_embed_dim")
        widths |= {"text_embeds": pooled, "time_ids": (both - pooled) // each}
    if config.get("time_cond_proj_dim"):
        widths["timestep_cond"] = source.number(name, "time_cond_proj_dim")
    return widths


def _require_plain_conditions(source: Source, name: str, model: str) -> None:
    config = source.config(name)
    others = ("class_embed_type", "num_class_embeds", "encoder_hid_dim")
    if any(map(config.get, others)) or config.get("addition_embed_type") not in (None, "text_time"):
        raise InputError(
            f"{model} takes class labels or image embeddings, which its engine would not. "
            "Pass one for Stable Diffusion 1.5, 2 or XL."
        )


class _Skip(NamedTuple):
    channels: int
    stride: int  # in latents


def _skips(config: Mapping[str, Any]) -> list[_Skip]:
    """Lists what a ControlNet adds to: each skip connection, and then the middle block's result."""
    if not set(config.get("down_block_types", ())) <= {"DownBlock2D", "CrossAttnDownBlock2D"}:
        return []  # other blocks have other skip connections
    widths = config.get("block_out_channels", (320, 640, 1280, 1280))
    layers = config.get("layers_per_block", 2)
    skips = [_Skip(widths[0], 1)]
    for level, width in enumerate(widths):
        count = layers if isinstance(layers, int) else layers[level]
        # A level ends by downsampling, and the last by the middle block, which keeps its size.
        skips += [_Skip(width, 1 << level)] * count
        skips.append(_Skip(width, 1 << min(level + 1, len(widths) - 1)))
    return skips


def _call(model: Any, **tensors: Any) -> Any:
    added = {name: tensors.pop(name) for name in _ADDED_CONDITIONS if name in tensors}
    return model(**tensors, added_cond_kwargs=added or None, return_dict=False)


def _engine_inputs(
    stand_in: StandIn, sample: Tensor, timestep: Any, text: Tensor
) -> dict[str, Any]:
    step = 2 ** (len(stand_in.config.block_out_channels) - 1)
    if any(side % step for side in sample.shape[2:]):
        raise InputError(
            f"The latents are {sample.shape[2]} by {sample.shape[3]}, and the engine takes "
            f"multiples of {step}. Choose another height or width."
        )
    timestep = _timesteps(stand_in, timestep, len(sample))
    return {"sample": sample, "timestep": timestep, "encoder_hidden_states": text}


class UNet(Denoiser):
    classes = ("UNet2DConditionModel",)
    layers = r".*\.(attn[12]\.to_(q|k|v|out\.0)|ff\.net\.(0\.proj|2))"

    def inputs(self, source: Source, sizes: Sizes) -> dict[str, Input]:
        inputs = _shared_inputs(source, self.name, sizes)
        batch = sizes.batch_axis(guided=True).range
        for index, skip in enumerate([] if source.is_onnx else _skips(source.config(self.name))):
            pixels = sizes.tokens(skip.stride * downscaling(source)).range
            usual, most = batch.opt * pixels.opt, batch.max * pixels.max
            table = table_input(f"rows_{skip.stride}", usual, most, skip.channels)
            inputs[f"{_RESIDUAL}{index}"] = table
        return inputs

    def require_exportable(self, source: Source) -> None:
        _require_plain_conditions(source, self.name, f"The UNet of {source.folder}")

    def call(self, model: Any, **tensors: Any) -> Sequence[Tensor]:
        if names := [name for name in tensors if name.startswith(_RESIDUAL)]:
            *down, middle = (Residual(tensors.pop(name), channel_axis=1) for name in names)
            tensors |= {_DOWN: down, _MIDDLE: middle}
        return [_call(model, **tensors)[0]]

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

        tensors = _engine_inputs(stand_in, sample, timestep, encoder_hidden_states)
        # Either alone is no ControlNet's, and is left for `run` to refuse.
        has_both = all(others.get(name) is not None for name in (_DOWN, _MIDDLE))
        residuals = [*others.pop(_DOWN), others.pop(_MIDDLE)] if has_both else []
        tensors |= _tables(stand_in, sample, residuals)
        noise = stand_in.only(stand_in.run({**tensors, **(added_cond_kwargs or {}), **others}))
        return UNet2DConditionOutput(sample=noise) if return_dict else (noise,)

    def install(self, stand_in: StandIn, original: Any | None) -> Module:
        if stand_in.config.addition_embed_type:  # SDXL's pipeline checks this width
            first = SimpleNamespace(
                in_features=stand_in.config.projection_class_embeddings_input_dim
            )
            stand_in.keep(add_embedding=SimpleNamespace(linear_1=first))
        return stand_in


def _tables(stand_in: StandIn, sample: Tensor, residuals: Sequence[Tensor]) -> dict[str, Any]:
    skips, (batch, _, height, width) = _skips(stand_in.config), sample.shape
    if residuals and len(residuals) != len(skips):
        raise InputError(
            f"The ControlNet gave {len(residuals)} residuals, and the UNet's engine takes "
            f"{len(skips)}. Use a ControlNet that was trained for this model."
        )
    tables: dict[str, Any] = {}
    for index, (_, stride) in enumerate(skips):
        own = [residuals[index].movedim(1, -1)] if residuals else []
        positions = (batch, height // stride, width // stride)
        tables |= table_of(stand_in, f"{_RESIDUAL}{index}", own, positions)
    return tables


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


class UNetControlNet(ControlNet):
    """Takes its image with each latent's pixels as channels, so that the two have the same axes."""

    classes = ("ControlNetModel",)

    def require_exportable(self, source: Source) -> None:
        _require_plain_conditions(
            source, self.name, f"The ControlNet {source.controlnets[self.name].name}"
        )
        unet, config = source.family.denoiser.name, source.config(self.name)
        wanted = _widths(source, unet)
        for name, width in _widths(source, self.name).items():
            self.require_equal(source, f"the width of {name}", width, wanted.get(name))
        try:
            own, theirs = ([s.channels for s in _skips(c)] for c in (config, source.config(unet)))
            levels = len(config.get("conditioning_embedding_out_channels", range(4)))
        except (LookupError, TypeError):
            raise InputError(
                f"The config of the ControlNet {source.controlnets[self.name].name} has no "
                "readable list of blocks. Restore it."
            ) from None
        self.require_equal(source, "the residuals' channels", own, theirs or "none")
        self.require_equal(source, "the pixels to a latent", 2 ** (levels - 1), downscaling(source))
        channels = source.number(self.name, "in_channels", 4)
        if channels != source.number(unet, "in_channels", 4):  # an inpainting UNet has more
            latents = source.number("vae", "latent_channels", 4)
            self.require_equal(source, "in_channels", channels, latents)

    def inputs(self, source: Source, sizes: Sizes) -> dict[str, Input]:
        inputs = _shared_inputs(source, self.name, sizes)
        batch, _, *sides = inputs["sample"].axes
        channels = source.number(self.name, "conditioning_channels", 3) * downscaling(source) ** 2
        image = Input(batch, channels, *sides, made_up=lambda random, shape: random.random(shape))
        return inputs | {"controlnet_cond": image}

    def outputs(self, source: Source) -> list[str]:
        return [f"{_RESIDUAL}{index}" for index in range(len(_skips(source.config(self.name))))]

    def call(self, model: Any, **tensors: Tensor) -> Sequence[Tensor]:
        from torch.nn.functional import pixel_shuffle

        image = pixel_shuffle(tensors.pop("controlnet_cond"), _pixels_per_latent(model.config))
        model.register_to_config(global_pool_conditions=False)  # `forward` pools
        down, middle = _call(model, **tensors, controlnet_cond=image)
        return [*down, middle]

    def forward(
        self,
        stand_in: StandIn,
        sample: Tensor,
        timestep: Any,
        encoder_hidden_states: Tensor,
        controlnet_cond: Tensor,
        conditioning_scale: float = 1.0,
        *,
        added_cond_kwargs: Mapping[str, Any] | None = None,
        guess_mode: bool = False,
        return_dict: bool = True,
        **others: Any,
    ) -> Any:
        from diffusers.models.controlnets.controlnet import ControlNetOutput
        from torch.nn.functional import pixel_unshuffle

        config, factor = stand_in.config, _pixels_per_latent(stand_in.config)
        tensors = _engine_inputs(stand_in, sample, timestep, encoder_hidden_states)
        sides = [factor * side for side in sample.shape[2:]]
        if list(controlnet_cond.shape[2:]) != sides:
            raise InputError(f"The control image must be {sides[0]} by {sides[1]}. Resize it.")
        image = pixel_unshuffle(controlnet_cond, factor)
        tensors["controlnet_cond"] = image.expand(len(sample), -1, -1, -1)
        if config.addition_embed_type:
            tensors |= added_cond_kwargs or {}
        results = stand_in.run(tensors | others)
        residuals = []
        for index in range(len(results)):
            residual = results[f"{_RESIDUAL}{index}"] * conditioning_scale
            if config.global_pool_conditions:
                residual = residual.mean((2, 3), keepdim=True)
            elif guess_mode:  # from a tenth at the first skip connection, to 1 in the middle
                residual = residual * 10 ** (index / (len(results) - 1) - 1)
            residuals.append(residual)
        *down, middle = residuals
        return ControlNetOutput(down, middle) if return_dict else (down, middle)


def _pixels_per_latent(config: Any) -> int:
    return 1 << (len(config.conditioning_embedding_out_channels) - 1)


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
    controlnet = UNetControlNet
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
