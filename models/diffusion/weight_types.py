"""Decides the type in which a part is exported, and the conversion that follows."""

import json
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from trt_fuse.models.diffusion.parts.base import Denoiser, Part
from trt_fuse.models.diffusion.source import Source

_BY_PRECISION = {"fp16": "float16", "bf16": "bfloat16"}
_BY_SAFETENSORS = {"F16": "float16", "BF16": "bfloat16"}
_LARGEST_HEADER = 100_000_000  # safetensors' own limit


class Types(NamedTuple):
    export: str  # PyTorch's name
    precision: str | None  # for the build
    warnings: tuple[str, ...] = ()


def choose_types(source: Source, part: Part, precision: str | None) -> Types:
    """Keeps the weights' own type, unless `precision` asks for the other 16-bit type.

    That goes by way of FP32, since the conversion measures what must stay there. FP8 is for
    the denoiser, and gives the other parts a 16-bit type.
    """
    stored = "float32" if source.is_onnx else _stored_type(source, part)
    if precision == "fp8":
        if isinstance(part, Denoiser):
            return Types(stored, precision)
        precision = "bf16" if stored == "bfloat16" or part.why_not_fp16(source) else "fp16"
    wanted = _BY_PRECISION.get(precision or "", stored)
    if wanted == "float16" and (warning := part.why_not_fp16(source)):
        return Types("float32", None, (warning,))
    if wanted != stored:
        return Types("float32", precision)
    return Types(stored, None)


def _stored_type(source: Source, part: Part) -> str:
    """Returns the type of most of the weights. Only safetensors files tell it without a load."""
    sizes: Counter[str] = Counter()
    weights = source.weights(part.component)
    for file in weights.folder.glob("*.safetensors"):
        # As in model.fp16.safetensors and model.fp16-00001-of-00002.safetensors.
        variant = file.stem.partition(".")[2].partition("-")[0]
        if variant == (weights.variant or ""):
            sizes += _bytes_by_type(file)
    return _BY_SAFETENSORS.get(max(sizes, key=sizes.__getitem__, default=""), "float32")


def _bytes_by_type(file: Path) -> Counter[str]:
    sizes: Counter[str] = Counter()
    try:
        with file.open("rb") as stream:
            length = min(int.from_bytes(stream.read(8), "little"), _LARGEST_HEADER)
            header = json.loads(stream.read(length))
        header.pop("__metadata__", None)
        for tensor in header.values():
            start, end = tensor["data_offsets"]
            sizes[tensor["dtype"]] += end - start
    except (OSError, AttributeError, KeyError, TypeError, ValueError):
        return Counter()  # the load will say what is wrong
    return sizes
