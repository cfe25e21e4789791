"""FLUX.1, dev and schnell."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from trt_fuse.errors import InputError
from trt_fuse.models.diffusion.parts.base import Family
from trt_fuse.models.diffusion.parts.controlnet import ControlNet
from trt_fuse.models.diffusion.parts.residuals import Residual, table_input, table_of
from trt_fuse.models.diffusion.parts.text_encoders import T5, T5_TOKENS, Clip
from trt_fuse.models.diffusion.parts.transformer import Transformer, replaced_forward
from trt_fuse.models.diffusion.parts.vae import VaeDecoder, downscaling
from trt_fuse.models.diffusion.sizes import Axis, Input, Range, Sizes

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module

    from trt_fuse.models.diffusion.source import Source
    from trt_fuse.models.diffusion.stand_ins import StandIn

_PATCH = 2  # the pipeline packs this many latents a side into a token
# By kind of block: the config's key for their number, and its default.
_BLOCKS = {"block": ("num_layers", 19), "single_block": ("num_single_layers", 38)}
_USUAL_GUIDANCE = 3.5


class PooledClip(Clip):
    classes = ("CLIPTextModel",)

    def outputs(self, source: Source) -> list[str]:
        return ["pooler_output"]

    def call(self, model: Any, **tensors: Tensor) -> Sequence[Tensor]:
        return [model(**tensors).pooler_output]

    def forward(self, stand_in: StandIn, input_ids: Tensor, **others: Any) -> Any:
        from transformers.modeling_outputs import BaseModelOutputWithPooling

        return BaseModelOutputWithPooling(**self._encode(stand_in, input_ids, **others))


def _block_counts(source: Source, name: str) -> dict[str, int]:
    """Returns the number of each kind of block that the model has."""
    return {
        kind: source.number(name, key, default)
        for kind, (key, default) in _BLOCKS.items()
        if source.config(name).get(key) != 0
    }


def _widths(source: Source, name: str) -> dict[str, int]:
    defaults = {"in_channels": 64, "joint_attention_dim": 4096, "pooled_projection_dim": 768}
    heads = source.number(name, "num_attention_heads", 24)
    widths = {key: source.number(name, key, default) for key, default in defaults.items()}
    return widths | {"the blocks' width": heads * source.number(name, "attention_head_dim", 128)}


def _shared_inputs(source: Source, name: str, sizes: Sizes) -> dict[str, Input]:
    """Declares what the transformer and a ControlNet both take.

    That includes the RoPE tables, since their angles need FP64, which TensorRT lacks. A table's row
    is a token's cosines and then its sines.
    """
    batch, widths = sizes.batch_axis(), _widths(source, name)
    image = sizes.tokens(_PATCH * downscaling(source))
    text = Axis("text_tokens", Range(1, T5_TOKENS, T5_TOKENS))
    table = 2 * source.number(name, "attention_head_dim", 128)
    inputs = {
        "hidden_states": Input(batch, image, widths["in_channels"]),
        "encoder_hidden_states": Input(batch, text, widths["joint_attention_dim"]),
        "pooled_projections": Input(batch, widths["pooled_projection_dim"]),
        "timestep": Input(batch, dtype="float32"),
        "image_rope": Input(image, table, dtype="float32"),
        "text_rope": Input(text, table, dtype="float32"),
    }
    if source.config(name).get("guidance_embeds"):
        inputs["guidance"] = Input(batch, dtype="float32")
    return inputs


def _call_with_tables(model: Any, image_rope: Any, text_rope: Any, **others: Any) -> Any:
    # The model joins the two streams' ids for `pos_embed`, so the tables travel as the ids.
    with replaced_forward(model.pos_embed, lambda tables: tables.chunk(2, dim=-1)):
        return model(**others, img_ids=image_rope, txt_ids=text_rope)


def _with_tables(stand_in: StandIn, **arguments: Any) -> dict[str, Any]:
    """Replaces the tokens' ids with their RoPE tables."""
    import torch

    for table, name in (("image_rope", "img_ids"), ("text_rope", "txt_ids")):
        ids = arguments.pop(name)
        ids = ids[0] if ids.ndim == 3 else ids  # a batch shares its ids
        arguments[table] = torch.cat(stand_in.skeleton.pos_embed(ids), dim=-1)
    return arguments


class FluxTransformer(Transformer):
    """For each kind of block, it takes a table of residuals and the index of each block's own."""

    classes = ("FluxTransformer2DModel",)
    layers = (
        r"(single_)?transformer_blocks\.\d+\.(attn\.(to_(q|k|v|out\.0|add_out)|add_[qkv]_proj)"
        r"|ff(_context)?\.net\.(0\.proj|2)|proj_(mlp|out))"
    )

    def inputs(self, source: Source, sizes: Sizes) -> dict[str, Input]:
        inputs = _shared_inputs(source, self.name, sizes)
        tokens = sizes.tokens(_PATCH * downscaling(source)).range
        usual, most = sizes.batch.opt * tokens.opt, sizes.batch.max * tokens.max
        width = _widths(source, self.name)["the blocks' width"]
        for kind, count in _block_counts(source, self.name).items():
            inputs[f"{kind}_residuals"] = table_input(f"{kind}_rows", usual, count * most, width)
            inputs[f"{kind}_indices"] = Input(
                count, dtype="int64", made_up=lambda _, shape: np.arange(*shape)
            )
        return inputs

    def call(self, model: Any, **tensors: Any) -> Sequence[Tensor]:
        for kind in _BLOCKS:
            if (table := tensors.pop(f"{kind}_residuals", None)) is not None:
                indices = tensors.pop(f"{kind}_indices")
                residuals = [Residual(table, indices[block]) for block in range(len(indices))]
                tensors[f"controlnet_{kind}_samples"] = residuals
        return [_call_with_tables(model, **tensors).sample]

    def engine_inputs(self, stand_in: StandIn, **arguments: Any) -> dict[str, Any]:
        import torch

        repeat = arguments.pop("controlnet_blocks_repeat", False)
        positions = arguments["hidden_states"].shape[:2]
        for kind, (key, _) in _BLOCKS.items():
            given, blocks = arguments.pop(f"controlnet_{kind}_samples", None), stand_in.config[key]
            residuals = [] if given is None else list(given)[:blocks]
            if table := table_of(stand_in, f"{kind}_residuals", residuals, positions):
                # Too few residuals are taken in turn, or else each by a run of blocks.
                order, count = torch.arange(blocks, device=stand_in.device), len(residuals) or 1
                in_turn = repeat and kind == "block"
                indices = order % count if in_turn else order // math.ceil(blocks / count)
                arguments |= table | {f"{kind}_indices": indices}
        return _with_tables(stand_in, **arguments)


class FluxControlNet(ControlNet):
    """Takes its image as tokens. XLabs' ControlNets make those with a few small convolutions, which
    stay in PyTorch, and the others get them from the VAE."""

    classes = ("FluxControlNetModel",)

    def require_exportable(self, source: Source) -> None:
        wanted = _widths(source, source.family.denoiser.name)
        for what, own in _widths(source, self.name).items():
            self.require_equal(source, what, own, wanted[what])

    def inputs(self, source: Source, sizes: Sizes) -> dict[str, Input]:
        inputs, batch = _shared_inputs(source, self.name, sizes), sizes.batch_axis()
        inputs["controlnet_cond"] = Input(
            *inputs["hidden_states"].axes, made_up=lambda random, shape: random.normal(size=shape)
        )
        if "guidance" in inputs:  # schnell's transformer gets none
            inputs["guidance"].made_up = lambda _, shape: np.full(shape, _USUAL_GUIDANCE)
        if source.config(self.name).get("num_mode") is not None:
            modes = source.number(self.name, "num_mode")
            inputs["controlnet_mode"] = Input(
                batch, 1, dtype="int64", made_up=lambda random, shape: random.choice(modes, shape)
            )
        return inputs

    def outputs(self, source: Source) -> list[str]:
        counts = _block_counts(source, self.name)
        return [f"{kind}_{index}" for kind, count in counts.items() for index in range(count)]

    def call(self, model: Any, **tensors: Tensor) -> Sequence[Tensor]:
        hint, model.input_hint_block = model.input_hint_block, None
        try:
            double, single = _call_with_tables(model, **tensors, return_dict=False)
        finally:
            model.input_hint_block = hint
        return [*(double or ()), *(single or ())]

    def forward(
        self,
        stand_in: StandIn,
        hidden_states: Tensor,
        controlnet_cond: Tensor,
        controlnet_mode: Tensor | None = None,
        conditioning_scale: float = 1.0,
        *,
        joint_attention_kwargs: dict[str, Any] | None = None,
        return_dict: bool = True,
        **others: Any,
    ) -> Any:
        from diffusers.models.controlnets.controlnet_flux import FluxControlNetOutput
        from torch.nn.functional import pixel_unshuffle

        config = stand_in.config
        if stand_in.input_hint_block is not None:
            hint = stand_in.input_hint_block(controlnet_cond)
            controlnet_cond = pixel_unshuffle(hint, config.patch_size).flatten(2).mT
        if (modes := config.num_mode) is not None:
            # An engine would read outside its table of modes, with no error.
            if (
                controlnet_mode is None
                or controlnet_mode.min() < 0
                or controlnet_mode.max() >= modes
            ):
                raise InputError(f"This union ControlNet needs a control_mode of 0 to {modes - 1}.")
            others["controlnet_mode"] = controlnet_mode
        # The scale is for the transformer's LoRAs.
        options = {k: v for k, v in (joint_attention_kwargs or {}).items() if k != "scale"}
        others |= {"controlnet_cond": controlnet_cond, "joint_attention_kwargs": options}
        results = stand_in.run(_with_tables(stand_in, hidden_states=hidden_states, **others))
        both = tuple(
            [results[f"{kind}_{index}"] * conditioning_scale for index in range(config[key])]
            or None
            for kind, (key, _) in _BLOCKS.items()
        )
        return FluxControlNetOutput(*both) if return_dict else both

    def install(self, stand_in: StandIn, original: Any | None) -> Module:
        hint = (stand_in.skeleton if original is None else original).input_hint_block
        if hint is not None and original is None:
            hint = stand_in.absent("Reading the control image")
        stand_in.keep(input_hint_block=hint)
        shell = super().install(stand_in, original)
        vars(shell)["input_hint_block"] = hint  # pipelines ask whether it has one
        return shell


class Flux(Family):
    name = "flux"
    title = "FLUX.1"
    controlnet = FluxControlNet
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
