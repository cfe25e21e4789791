"""The decoder of an image VAE."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from trt_fuse.errors import TrtFuseError
from trt_fuse.models.diffusion.parts.base import Part
from trt_fuse.models.diffusion.sizes import Input, Sizes

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module

    from trt_fuse.models.diffusion.source import Source
    from trt_fuse.models.diffusion.stand_ins import StandIn


def downscaling(source: Source, component: str = "vae") -> int:
    """Returns how much smaller the last level of a VAE or a UNet is than its first."""
    blocks = source.config(component).get("block_out_channels", [0] * 4)
    levels = len(blocks) if isinstance(blocks, list) else blocks
    return 1 << (source.positive(levels, f"block_out_channels of {component}") - 1)


@dataclass(frozen=True)
class VaeDecoder(Part):
    """Decodes one image at a time: at full size, each takes gigabytes."""

    name: str = "vae_decoder"

    classes = ("AutoencoderKL",)

    @property
    def component(self) -> str:
        return "vae"

    def inputs(self, source: Source, sizes: Sizes) -> dict[str, Input]:
        channels = source.number("vae", "latent_channels", 4)
        return {"latent_sample": Input(1, channels, *sizes.sides(downscaling(source)))}

    def outputs(self, source: Source) -> list[str]:
        return ["sample"]

    def call(self, model: Any, **tensors: Tensor) -> Sequence[Tensor]:
        return [model.decode(tensors["latent_sample"]).sample]

    def forward(self, stand_in: StandIn, latents: Tensor) -> Tensor:
        image = stand_in.only(stand_in.run_in_batches({"latent_sample": latents}))
        if not image.isfinite().all():  # diffusers would make a black image of it
            culprit = "the VAE" if latents.isfinite().all() else "the denoiser or a text encoder"
            raise TrtFuseError(
                f"The image is not finite: {culprit} overflowed. "
                "Build the engines with --precision bf16, or from FP32 weights with none."
            )
        return image

    def install(self, stand_in: StandIn, original: Any | None) -> Module:
        """Returns a shallow copy of the VAE that decodes with the engine and keeps the encoder."""
        import torch

        vae: Module = copy.copy(stand_in.skeleton if original is None else original)
        if original is None:
            vae._modules = {name: stand_in.absent("Encoding an image") for name in vae._modules}
        else:
            vae._modules = original._modules.copy()
        vae.decoder = stand_in
        # The engine includes this convolution, but SDXL's pipeline asks its parameters for a type.
        vae.post_quant_conv = torch.nn.Identity()
        vae.post_quant_conv.anchor = stand_in.anchor
        return vae
