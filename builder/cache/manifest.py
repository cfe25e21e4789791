"""entry.json: what an entry was made from, and the digest of each of its files."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from trt_fuse.builder.common.paths import file_digest

FORMAT_VERSION = 1
FILES = "files"

_FILE_NAME = "entry.json"

JSON: TypeAlias = "Mapping[str, JSON] | Sequence[JSON] | str | int | float | bool | None"


@dataclass(frozen=True)
class Key:
    kind: str
    description: Mapping[str, JSON]

    @property
    def header(self) -> dict[str, JSON]:
        return {
            "format_version": FORMAT_VERSION,
            "kind": self.kind,
            "description": self.description,
        }

    @property
    def digest(self) -> str:
        """Names the entry's folder. `holds` then compares the whole description."""
        return hashlib.sha256(canonical(self.header).encode()).hexdigest()[:32]


def canonical(value: JSON) -> str:
    """Serializes a value for comparison. Unlike ==, the text tells 1 from 1.0 and from True."""
    return json.dumps(value, sort_keys=True, separators=(",", ":"), default=dict)


def write_manifest(entry: Path, key: Key, label: str) -> None:
    manifest = key.header | {"label": label, "files": _digests(entry / FILES)}
    (entry / _FILE_NAME).write_text(json.dumps(manifest, indent=1, default=dict) + "\n")


def read_manifest(entry: Path) -> dict[str, Any]:
    """Returns an entry's manifest, or {} if it is missing or damaged."""
    path = entry / _FILE_NAME
    try:
        manifest = json.loads(path.read_bytes()) if path.is_file() else None
    except (OSError, ValueError, RecursionError):
        return {}
    return manifest if isinstance(manifest, dict) else {}


def holds(entry: Path, key: Key) -> bool:
    """Whether the entry has this format and description, and its files match their digests."""
    manifest = read_manifest(entry)
    if canonical({field: manifest.get(field) for field in key.header}) != canonical(key.header):
        return False
    return (entry / FILES).is_dir() and manifest.get("files") == _digests(entry / FILES)


def _digests(folder: Path) -> dict[str, str]:
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): file_digest(path) for path in files}
