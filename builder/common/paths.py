"""Helpers for file paths, and the guard that keeps a command's outputs off its inputs."""

import hashlib
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from trt_fuse.errors import InputError

StrPath = str | os.PathLike[str]


def as_paths(paths: StrPath | Iterable[StrPath]) -> list[Path]:
    """Returns one path, or several, as a list."""
    return [Path(paths)] if isinstance(paths, str | os.PathLike) else list(map(Path, paths))


def beside(path: Path, suffix: str) -> Path:
    """Appends `suffix`: model.engine and ".json" give model.engine.json."""
    return path.parent / f"{path.name}{suffix}"


def record_path(engine: Path) -> Path:
    return beside(engine, ".json")


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def input_files(path: Path) -> list[Path]:
    """The files that `--inputs` names. Polygraphy may save a folder with a file for each feed."""
    if not os.path.isdir(path):  # noqa: PTH112
        return [path]
    # Hidden ones are not feeds: they include the drafts of a build that writes to this folder.
    return sorted(file for file in path.glob("*.json") if not file.name.startswith("."))


def protect_inputs(
    outputs: Iterable[Path],
    model: Path,
    others: Iterable[Path] = (),
    data: Iterable[Path] | None = None,
) -> None:
    """Raises InputError if an output is `model`, its data or one of `others`.

    Unless `data` names the model's data files, the model must load.
    """
    existing = [output for output in outputs if os.path.isfile(output)]  # noqa: PTH113
    if not existing:
        return
    if data is None:
        from trt_fuse.graph_passes.io.external_data import data_files

        data = data_files(model)
    roles = {
        **{file: "an input" for other in others for file in input_files(other)},
        **dict.fromkeys(data, "the input model's external data"),
        model: "the input model",
    }
    for output in existing:
        for file, role in roles.items():
            with suppress(OSError):  # an input may be missing, and another writer moves outputs
                if output.samefile(file):
                    raise InputError(f"Cannot write {output}: it is {role}. Choose another path.")
