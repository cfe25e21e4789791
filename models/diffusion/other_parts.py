"""Finds the models in a pipeline's folder that get no engine."""

import re
from collections.abc import Mapping

from trt_fuse.models.diffusion.parts.controlnet import NAME as CONTROLNET_NAME
from trt_fuse.models.diffusion.source import Source, read_json

_WEIGHT_SUFFIXES = (".onnx", ".safetensors", ".bin", ".ckpt", ".pt", ".pth")
_NOT_A_MODEL = re.compile(r"Tokenizer|Scheduler|Processor|FeatureExtractor")


def unbuilt_parts(source: Source) -> dict[str, str | None]:
    """Maps each such model's name to its class, or to None if model_index.json lacks it."""
    found: dict[str, str | None] = {
        file.parent.name: None
        for file in sorted(source.folder.glob("[!.]*/*"))
        if file.suffix in _WEIGHT_SUFFIXES
    }
    found |= {file.name: None for file in sorted(source.folder.glob("*lora*.safetensors"))}
    index = source.folder / "model_index.json"
    for name, entry in (read_json(index) if index.is_file() else {}).items():
        match entry:
            case [str(), str(class_name)] if not _NOT_A_MODEL.search(class_name):
                found[name] = class_name
    built = {name for part in source.parts for name in (part.name, part.component)}
    if source.controlnets:  # a repeated one has no engine of its own name
        built |= set(filter(CONTROLNET_NAME.fullmatch, found))
    return {name: class_name for name, class_name in found.items() if name not in built}


def unbuilt_warnings(source: Source, parts: Mapping[str, str | None]) -> list[str]:
    reasons = source.family.in_pytorch
    warnings = [f"{name} stays in PyTorch: {reasons[name]}" for name in parts if name in reasons]
    others = [f"{n} ({kind})" if kind else n for n, kind in parts.items() if n not in reasons]
    if others:
        warnings.append(
            f"No engine is built for these parts of the pipeline: {', '.join(others)}. A safety "
            "checker or a VAE encoder can run beside the engines, but the denoiser's engine takes "
            "nothing from the others."
        )
    return warnings
