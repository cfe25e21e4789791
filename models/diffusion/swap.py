"""Swaps a folder of engines into a diffusers pipeline."""

from pathlib import Path
from typing import Any

from trt_fuse.builder.common.paths import StrPath
from trt_fuse.builder.runtime.engine import Engine
from trt_fuse.errors import InputError
from trt_fuse.models.diffusion.fingerprint import Fingerprint, changed_weight
from trt_fuse.models.diffusion.manifest import engine_path, read_parts
from trt_fuse.models.diffusion.source import UNET, VAE_DECODER, require_diffusers

_REBUILD = "save the pipeline, and build the engines from that"


def use_engines(pipeline: Any, folder: StrPath, **engine_options: Any) -> None:
    """Replaces the pipeline's text encoders, UNet and VAE decoder with the engines in `folder`.

    They load onto the pipeline's GPU, or the current one if the pipeline is still on the CPU.
    `engine_options` go to each `Engine`. After an error, the pipeline is as it was.
    """
    parts = read_parts(Path(folder))
    require_diffusers("To swap engines in")
    from trt_fuse.models.diffusion import stand_ins

    originals = {part: _original(pipeline, part, weights) for part, weights in parts.items()}
    device = pipeline.device.index if pipeline.device.type == "cuda" else None
    engine_options.setdefault("device", device)
    makers = {UNET: stand_ins.UNet, VAE_DECODER: stand_ins.vae_with_engine}
    replacements = {}
    for part, original in originals.items():
        engine = Engine(engine_path(Path(folder), part), **engine_options)
        replacements[part] = makers.get(part, stand_ins.TextEncoder)(part, engine, original)
    for part, replacement in replacements.items():
        setattr(pipeline, _attribute(part), replacement)


def _attribute(part: str) -> str:
    return "vae" if part == VAE_DECODER else part


def _original(pipeline: Any, part: str, weights: Fingerprint) -> Any:
    """Returns the pipeline's own model, or refuses one that the engine wouldn't match."""
    name = _attribute(part)
    model = getattr(pipeline, name, None)
    if model is None:
        raise InputError(f"The pipeline has no {name}. Load the one that the engines are from.")
    modules = list(model.modules())
    if any(isinstance(getattr(module, "engine", None), Engine) for module in modules):
        raise InputError(f"The pipeline's {name} already uses an engine. Load the pipeline again.")
    if any(hasattr(m, "_hf_hook") or hasattr(m, "_diffusers_hook") for m in modules):
        raise InputError(f"The pipeline's {name} has hooks, as for offloading. Turn those off.")
    if getattr(model, "peft_config", None):
        raise InputError(
            f"The pipeline's {name} has a LoRA, and its engine has not. Call fuse_lora() and "
            f"unload_lora_weights(), {_REBUILD}."
        )
    if any(getattr(block, "s1", None) for block in getattr(model, "up_blocks", ())):
        raise InputError("The pipeline uses FreeU, and the engine does not. Call disable_freeu().")
    if weight := changed_weight(model, weights):
        raise InputError(
            f"The pipeline's {name} is not the model that its engine was built from: {weight} "
            f"differs. Load that model, or {_REBUILD}."
        )
    return model
