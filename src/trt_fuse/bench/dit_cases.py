"""The diffusion transformers that are timed: a few blocks of each, at full width and length."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from trt_fuse.bench.model_cases import ModelCase, for_inference, swapped, weights
from trt_fuse.bench.model_report import COMPILED, FUSED, LOSSY

# The classes' other defaults are those of FLUX.1 and Wan 2.1.
_FLUX = {"num_layers": 2, "num_single_layers": 4}
_WAN_1_3B = {"num_attention_heads": 12, "ffn_dim": 8960, "num_layers": 3}
_DTYPE = torch.bfloat16


def flux(
    config: Mapping[str, Any] = _FLUX, side: int = 64, text: int = 512, device: str = "cuda"
) -> ModelCase:
    from diffusers import FluxTransformer2DModel

    torch.manual_seed(0)
    with torch.device(device):
        model = for_inference(FluxTransformer2DModel(**config), _DTYPE)
        inputs = [
            torch.randn(1, side * side, model.config.in_channels),
            torch.randn(1, text, model.config.joint_attention_dim),
            torch.randn(1, model.config.pooled_projection_dim),
            torch.full((1,), 0.5),  # BF16 holds 1000 times this exactly, as FP32 does
            torch.cartesian_prod(torch.arange(1), torch.arange(side), torch.arange(side)),
            torch.zeros(text, 3),
        ]
    blocks = f"{model.config.num_layers} double and {model.config.num_single_layers} single blocks"
    inputs = [x.to(_DTYPE) for x in inputs]
    return _case(
        "flux", f"{blocks}, {side * side} + {text} tokens", model, inputs, {FUSED: 1.03, LOSSY: 1.1}
    )


def wan(
    config: Mapping[str, Any] = _WAN_1_3B,
    size: Sequence[int] = (21, 60, 104),
    text: int = 512,
    device: str = "cuda",
) -> ModelCase:
    from diffusers import WanTransformer3DModel

    torch.manual_seed(0)
    with torch.device(device):
        model = for_inference(WanTransformer3DModel(**config), _DTYPE)
        latents = torch.randn(1, model.config.in_channels, *size, dtype=_DTYPE)
        prompt = torch.randn(1, text, model.config.text_dim, dtype=_DTYPE)
        inputs = [latents, torch.full((1,), 500), prompt]
    shapes = f"{len(model.blocks)} blocks, {'x'.join(map(str, latents.shape))} latents"
    return _case("wan", shapes, model, inputs, {FUSED: 1.02, LOSSY: 1.3})


def _case(
    name: str, shapes: str, model: nn.Module, inputs: list[Tensor], targets: Mapping[str, float]
) -> ModelCase:
    return ModelCase(
        name,
        f"{weights(model)}, BF16, {shapes}",
        model,
        inputs,
        lambda model, *inputs: model(*inputs, return_dict=False)[0],
        {FUSED: swapped(model), LOSSY: swapped(model, "all,attention_8bit")},
        {(variant, COMPILED): least for variant, least in targets.items()},
        _DTYPE,
    )
