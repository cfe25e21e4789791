"""The models that are timed. Their weights are random, and made on the device."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from trt_fuse.bench.model_report import COMPILED, EAGER, FUSED
from trt_fuse.errors import TrtFuseError
from trt_fuse.models.transformer import Config, FusedTransformer, Transformer
from trt_fuse.torch import use_plugins

# Makes a version of the model, and says how many sites each fusion took in it.
Variant = Callable[[], tuple[nn.Module, Mapping[str, int]]]

_GPT2_SMALL = Config()
# The class's other defaults are those of Stable Diffusion 1.5.
_SD15 = {"sample_size": 64, "cross_attention_dim": 768}
_PROMPT_TOKENS = 77


@dataclass(frozen=True)
class ModelCase:
    name: str
    description: str
    model: nn.Module
    inputs: Sequence[torch.Tensor]
    call: Callable[..., torch.Tensor]  # takes a version of the model, then the inputs
    fused: Mapping[str, Variant]
    targets: Mapping[str, float] = field(default_factory=dict)

    def stock(self) -> tuple[nn.Module, Mapping[str, int]]:
        return self.model, {}


def transformer(config: Config = _GPT2_SMALL, batch: int = 8, device: str = "cuda") -> ModelCase:
    torch.manual_seed(0)
    with torch.device(device):
        model = _for_inference(Transformer(config))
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
    from diffusers import UNet2DConditionModel

    torch.manual_seed(0)
    size = config["sample_size"]
    with torch.device(device):
        model = _for_inference(UNet2DConditionModel(**config)).to(memory_format=torch.channels_last)
        latents = torch.randn(batch, 4, size, size).half().to(memory_format=torch.channels_last)
        timesteps = torch.full((batch,), 500)
        prompts = torch.randn(batch, _PROMPT_TOKENS, config["cross_attention_dim"]).half()

    def swapped(**options: Any) -> tuple[nn.Module, Mapping[str, int]]:
        version = copy.deepcopy(model)
        sites = {name: count for name, count in use_plugins(version, **options).items() if count}
        if not sites:
            raise TrtFuseError("no fusion found a site, so it is the stock model.")
        return version, sites

    weights = sum(parameter.numel() for parameter in model.parameters())
    return ModelCase(
        "unet",
        f"{weights / 1e6:.0f}M weights, FP16, channels_last, batch {batch}, {size}x{size} latents",
        model,
        [latents, timesteps, prompts],
        lambda model, *inputs: model(*inputs, return_dict=False)[0],
        {
            f"{FUSED}, transpose_layernorm alone": lambda: swapped(fusions=["transpose_layernorm"]),
            FUSED: swapped,
        },
        targets={EAGER: 1.25, COMPILED: 1.0},
    )


def _for_inference(model: Any) -> Any:
    model.eval().requires_grad_(False)
    # A fresh norm scales by 1 and adds 0, which would hide a fusion that drops or swaps them.
    for norm in model.modules():
        if isinstance(norm, nn.LayerNorm | nn.GroupNorm):
            norm.weight.normal_(1, 0.2)
            norm.bias.normal_(0, 0.2)
    return model.half()
