"""pipeline.json: which engines a folder holds, and what they were built from."""

import dataclasses
import json
from collections.abc import Iterable, Mapping
from pathlib import Path

from trt_fuse.errors import InputError
from trt_fuse.models.diffusion.fingerprint import Fingerprint
from trt_fuse.models.diffusion.sizes import Sizes
from trt_fuse.models.diffusion.source import PARTS, UNET, VAE_DECODER, read_json

FILE_NAME = "pipeline.json"
FORMAT_VERSION = 1


def engine_path(folder: Path, part: str) -> Path:
    return folder / f"{part}.engine"


def manifest_text(
    source: str, sizes: Sizes, parts: Mapping[str, Fingerprint], not_built: Iterable[str] = ()
) -> str:
    manifest = {
        "format_version": FORMAT_VERSION,
        "source": source,
        **dataclasses.asdict(sizes),
        "parts": {part: {"weights": fingerprint} for part, fingerprint in parts.items()},
        "not_built": list(not_built),
    }
    return json.dumps(manifest, indent=2) + "\n"


def read_parts(folder: Path) -> dict[str, Fingerprint]:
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
        if not {UNET, VAE_DECODER} <= manifest["parts"].keys() <= set(PARTS):
            raise ValueError("other parts than a pipeline has")
        return {
            part: {name: (int(n), float(first)) for name, (n, first) in entry["weights"].items()}
            for part, entry in manifest["parts"].items()
        }
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} is not a readable manifest. Build the engines again.") from error
