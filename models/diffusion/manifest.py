"""pipeline.json: which engines a folder holds, and what they were built from."""

import dataclasses
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trt_fuse.builder.common.paths import record_path
from trt_fuse.builder.common.typed_json import from_json
from trt_fuse.errors import InputError
from trt_fuse.graph_passes.lora.layout import Layout
from trt_fuse.models.diffusion.families import DEFAULT_FAMILY, FAMILIES
from trt_fuse.models.diffusion.fingerprint import Fingerprint
from trt_fuse.models.diffusion.parts.base import Part
from trt_fuse.models.diffusion.parts.controlnet import NAME as CONTROLNET_NAME
from trt_fuse.models.diffusion.sizes import Sizes
from trt_fuse.models.diffusion.source import Source, read_json

FILE_NAME = "pipeline.json"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class Entry:
    """The model that an engine was built from. An ONNX folder tells nothing about it."""

    weights: Fingerprint = dataclasses.field(default_factory=dict)
    class_name: str | None = None
    config: Mapping[str, Any] | None = None
    source: str | None = None  # a ControlNet's folder or hub name
    build_id: str | None = None  # a digest of the cache key and the engine

    @classmethod
    def of(cls, source: Source, part: Part, weights: Fingerprint) -> "Entry":
        name = part.component
        given = source.controlnets[name].name if name in source.controlnets else None
        return cls(weights, source.class_name(name), source.config(name), given)


def engine_path(folder: Path, part: str) -> Path:
    return folder / f"{part}.engine"


def manifest_text(
    name: str, source: Source, sizes: Sizes, parts: Mapping[str, Entry], not_built: Iterable[str]
) -> str:
    manifest = {
        "format_version": FORMAT_VERSION,
        "source": name,
        "family": source.family.name,
        **dataclasses.asdict(sizes),
        "parts": {part: dataclasses.asdict(entry) for part, entry in parts.items()},
        "not_built": list(not_built),
    }
    return json.dumps(manifest, indent=2) + "\n"


def read_entries(folder: Path) -> dict[Part, Entry]:
    path = folder / FILE_NAME
    if not path.is_file():
        raise InputError(f"{folder} has no {FILE_NAME}. Pass a folder from `trt-fuse pipeline`.")
    manifest = read_json(path)
    try:
        if manifest["format_version"] > FORMAT_VERSION:
            raise InputError(
                f"{path} has format version {manifest['format_version']}, and this trt-fuse reads "
                f"up to {FORMAT_VERSION}. Upgrade trt-fuse."
            )
        family = manifest.get("family", DEFAULT_FAMILY.name)
        if family not in FAMILIES:
            raise InputError(f"{path} is of an unknown family, {family!r}. Upgrade trt-fuse.")
        parts = {part.name: part for part in FAMILIES[family].parts}
        if any(not part.optional and name not in manifest["parts"] for name, part in parts.items()):
            raise ValueError("a part is missing")
        if kind := FAMILIES[family].controlnet:
            parts |= {n: kind(n) for n in manifest["parts"] if CONTROLNET_NAME.fullmatch(n)}
        return {parts[name]: _entry(**fields) for name, fields in manifest["parts"].items()}
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} is not a readable manifest. Build the engines again.") from error


def _entry(
    weights: Any,
    class_name: Any = None,
    config: Any = None,
    source: Any = None,
    build_id: Any = None,
    **newer: Any,
) -> Entry:
    fingerprint = {name: (int(size), float(first)) for name, (size, first) in weights.items()}
    return Entry(
        fingerprint, class_name, None if config is None else dict(config), source, build_id
    )


def read_lora_layout(folder: Path, part: str) -> Layout | None:
    """Reads an engine's record without the engine's digest, which `Engine` checks as it loads."""
    path = record_path(engine_path(folder, part))
    fields = read_json(path).get("lora") if path.exists() else None
    try:
        return None if fields is None else from_json(Layout, fields)
    except (TypeError, ValueError) as error:
        raise InputError(f"{path} is not a readable record. Build the engines again.") from error


def read_parts(folder: Path) -> dict[str, Fingerprint]:
    """Returns the fingerprint of each part."""
    return {part.name: entry.weights for part, entry in read_entries(folder).items()}
