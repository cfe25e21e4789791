"""Loads a part's model, with its weights or without."""

import importlib
from collections.abc import Mapping
from typing import Any

import torch

from trt_fuse.errors import InputError
from trt_fuse.models.diffusion.parts.base import Part
from trt_fuse.models.diffusion.source import Source


def model_class(part: Part, name: str) -> Any:
    if name not in part.classes:
        raise InputError(f"{part.component} is {name}, not {part.classes[0]}. Build it again.")
    return getattr(importlib.import_module(part.library), name)


def load_part(source: Source, part: Part, dtype: str) -> Any:
    _, folder, variant = source.weights(part.component)
    type_keyword = "dtype" if part.library == "transformers" else "torch_dtype"
    try:
        model, report = model_class(part, source.class_name(part.component)).from_pretrained(
            folder,
            variant=variant,
            local_files_only=True,
            output_loading_info=True,
            **{type_keyword: getattr(torch, dtype)},
        )
    except MemoryError:
        raise
    except Exception as error:  # each file format has errors of its own
        raise InputError(
            f"Cannot load {folder}: {error}\n"
            "Restore its files. For weights named *.fp16.safetensors, pass --variant fp16."
        ) from None
    if missing := sorted(report["missing_keys"]):  # they would be left random
        raise InputError(f"{folder} lacks weights, such as {missing[0]}. Restore it.")
    return model.eval().requires_grad_(False)


def skeleton_of(kind: Any, config: Mapping[str, Any]) -> Any:
    """Returns a model on the meta device, which has its modules and config but no weights."""
    with torch.device("meta"):
        if hasattr(kind, "config_class"):  # transformers' models
            return kind(kind.config_class.from_dict(dict(config))).eval()
        return kind.from_config(dict(config)).eval()
