"""The models that are timed. Their weights are random, and made on the device."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from trt_fuse.bench.model_report import COMPILED, EAGER, FUSED, Targets
from trt_fuse.errors import TrtFuseError
from trt_fuse.models.transformer import Config, FusedTransformer, Transformer
from trt_fuse.torch import use_plugins

# Makes a version of the model, and says how many sites each fusion took in it.
Variant = Callable[[], tuple[nn.Module, Mapping[str, int]]]

_GPT2_SMALL = Config()
# The class's other defaults are those of Stable Diffusion 1.5.
_SD15 = {"sample_size": 64, "cross_attention_dim": 768}
_SDXL = {
    "sample_size": 128,
    "block_out_channels": (320, 640, 1280),
    "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
    "up_block_types": ("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
    "transformer_layers_per_block": (1, 2, 10),
    "attention_head_dim": (5, 10, 20),
    "cross_attention_dim": 2048,
    "use_linear_projection": True,
    "addition_embed_type": "text_time",
    "addition_time_embed_dim": 256,
    "projection_class_embeddings_input_dim": 2816,
}
_FLUX_VAE = {
    "latent_channels": 16,
    "block_out_channels": (128, 256, 512, 512),
    "down_block_types": ("DownEncoderBlock2D",) * 4,
    "up_block_types": ("UpDecoderBlock2D",) * 4,
    "layers_per_block": 2,
}
_PROMPT_TOKENS = 77


@dataclass(frozen=True)
class ModelCase:
    name: str
    description: str
    model: nn.Module
    inputs: Sequence[torch.Tensor]
    call: Callable[..., torch.Tensor]  # takes a version of the model, then the inputs
    fused: Mapping[str, Variant]
    targets: Targets = field(default_factory=dict)
    dtype: torch.dtype = torch.float16  # which bounds the error

    def stock(self) -> tuple[nn.Module, Mapping[str, int]]:
        return self.model, {}


def transformer(config: Config = _GPT2_SMALL, batch: int = 8, device: str = "cuda") -> ModelCase:
    torch.manual_seed(0)
    with torch.device(device):
        model = for_inference(Transformer(config))
        text = torch.randint(config.vocabulary, (batch, config.positions + 1))

    def fused() -> tuple[nn.Module, Mapping[str, int]]:
        version = FusedTransformer.sharing_weights(model)
        return version, version.sites

    description = (
        f"{config.layers} layers of width {config.width} and each token's loss, "
        f"{config.vocabulary} classes, FP16, {batch}x{config.positions} tokens"
    )
    inputs = [text[:, :-1].contiguous(), text[:, 1:].contiguous()]
    return ModelCase(
        "transformer", description, model, inputs, lambda model, *x: model(*x), {FUSED: fused}
    )


def unet(config: Mapping[str, Any] = _SD15, batch: int = 2, device: str = "cuda") -> ModelCase:
    case = _unet_case("unet", config, batch, device)
    alone = {f"{FUSED}, transpose_layernorm alone": swapped(case.model, "transpose_layernorm")}
    return replace(
        case, fused={**alone, **case.fused}, targets={(FUSED, EAGER): 1.25, **case.targets}
    )


def sdxl(config: Mapping[str, Any] = _SDXL, batch: int = 2, device: str = "cuda") -> ModelCase:
    return _unet_case("sdxl", config, batch, device)


def _unet_case(name: str, config: Mapping[str, Any], batch: int, device: str) -> ModelCase:
    from diffusers import UNet2DConditionModel

    torch.manual_seed(0)
    size = config["sample_size"]
    with torch.device(device):
        model = for_inference(UNet2DConditionModel(**config)).to(memory_format=torch.channels_last)
        latents = torch.randn(batch, 4, size, size).half().to(memory_format=torch.channels_last)
        prompts = torch.randn(batch, _PROMPT_TOKENS, config["cross_attention_dim"]).half()
        inputs = [latents, torch.full((batch,), 500), prompts]
        if config.get("addition_embed_type") == "text_time":
            crop = torch.tensor([8 * size, 8 * size, 0, 0, 8 * size, 8 * size]).repeat(batch, 1)
            width = config["projection_class_embeddings_input_dim"]
            width -= crop.shape[1] * config["addition_time_embed_dim"]
            inputs += [torch.randn(batch, width).half(), crop.half()]

    def call(model: nn.Module, *inputs: torch.Tensor) -> Any:
        added = dict(zip(("text_embeds", "time_ids"), inputs[3:], strict=False))
        return model(*inputs[:3], added_cond_kwargs=added or None, return_dict=False)[0]

    description = f"{weights(model)}, FP16, channels_last, batch {batch}, {size}x{size} latents"
    fused = {FUSED: swapped(model, "all,linear_glu")}
    return ModelCase(name, description, model, inputs, call, fused, {(FUSED, COMPILED): 1.08})


def vae(config: Mapping[str, Any] = _FLUX_VAE, size: int = 128, device: str = "cuda") -> ModelCase:
    from diffusers import AutoencoderKL

    torch.manual_seed(0)
    dtype, layout = torch.bfloat16, torch.channels_last
    with torch.device(device):
        model = for_inference(AutoencoderKL(**config).decoder, dtype).to(memory_format=layout)
        latents = torch.randn(1, config["latent_channels"], size, size)
    return ModelCase(
        "vae",
        f"the decoder, {weights(model)}, BF16, channels_last, {size}x{size} latents",
        model,
        [latents.to(dtype, memory_format=layout)],
        lambda model, latents: model(latents),
        {FUSED: swapped(model)},
        {(FUSED, COMPILED): 1.2},
        dtype,
    )


def swapped(model: nn.Module, fusions: str = "all") -> Variant:
    """Returns the variant that is a copy of `model` after `use_plugins`."""

    def make() -> tuple[nn.Module, Mapping[str, int]]:
        version = copy.deepcopy(model)
        sites = {name: count for name, count in use_plugins(version, fusions).items() if count}
        if not sites:
            raise TrtFuseError("no fusion found a site, so it is the stock model.")
        return version, sites

    return make


def weights(model: nn.Module) -> str:
    return f"{sum(parameter.numel() for parameter in model.parameters()) / 1e6:.0f}M weights"


def for_inference(model: nn.Module, dtype: torch.dtype = torch.float16) -> Any:
    model.eval().requires_grad_(False)
    # A fresh norm scales by 1 and adds 0, which would hide a fusion that drops or swaps them.
    for norm in model.modules():
        if isinstance(norm, nn.LayerNorm | nn.GroupNorm | nn.RMSNorm):
            for name, parameter in norm.named_parameters():
                parameter.normal_(1 if name == "weight" else 0, 0.2)
    return nn.Module.to(model, dtype)  # diffusers' own `to` warns about every cast
