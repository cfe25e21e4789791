"""Finds or downloads a pipeline's folder, and tells its family."""

import importlib.util
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from trt_fuse.builder.common.child import Progress, run_in_child
from trt_fuse.errors import InputError
from trt_fuse.install import install_command
from trt_fuse.models.diffusion.families import DEFAULT_FAMILY, FAMILIES
from trt_fuse.models.diffusion.parts.base import Family, Part
from trt_fuse.models.diffusion.parts.text_encoders import TextEncoder

HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_INDEX = "model_index.json"
_SUPPORTED = f"Pass a pipeline of {'; '.join(family.title for family in FAMILIES.values())}."


class Weights(NamedTuple):
    """Where a model's config and weights are."""

    name: str  # as the user gave it
    folder: Path
    variant: str | None


@dataclass(frozen=True)
class Source:
    """A pipeline's folder, those of its family's parts that it has, and the build's ControlNets."""

    folder: Path
    family: Family
    parts: tuple[Part, ...]
    is_onnx: bool = False
    variant: str | None = None
    controlnets: Mapping[str, Weights] = field(default_factory=dict)  # by the part's name

    def weights(self, component: str) -> Weights:
        own = Weights(component, self.folder / component, self.variant)
        return self.controlnets.get(component, own)

    def onnx_file(self, part: Part) -> Path:
        return self.folder / part.name / "model.onnx"

    def config(self, component: str, file: str = "config.json") -> dict[str, Any]:
        """Reads a component's config, which is empty if there is none."""
        # An ONNX folder has a part's config beside its model.
        names = [*(part.name for part in self.parts if part.component == component), component]
        paths = (self.weights(name).folder / file for name in names)
        return next((read_json(path) for path in paths if path.is_file()), {})

    def lists(self, component: str) -> bool:
        return _class_in(read_json(self.folder / _INDEX), component) is not None

    def class_name(self, component: str) -> str:
        if component in self.controlnets:
            return str(self.config(component)["_class_name"])
        return str(_class_in(read_json(self.folder / _INDEX), component))

    def number(self, component: str, key: str, default: int | None = None) -> int:
        return self.positive(self.config(component).get(key, default), f"{key} of {component}")

    def positive(self, value: object, what: str) -> int:
        if type(value) is not int or not 0 < value < 1 << 16:
            raise InputError(f"In {self.folder}, {what} is {value!r}. {_SUPPORTED}")
        return value


def find_source(name: str | Path, variant: str | None, progress: Progress) -> Source:
    try:
        return _source_at(name, variant, progress)
    except OSError as error:
        raise InputError(f"Cannot read {name}: {error.strerror}. Check the folder.") from error


def _source_at(name: str | Path, variant: str | None, progress: Progress) -> Source:
    folder = Path(name)
    if not folder.exists() and HUB_NAME.fullmatch(str(name)):
        require_diffusers(f"There is no folder {name}, and to download it from the hub")
        progress(f"Downloading {name}", None)
        folder = run_in_child(_Download(str(name), variant))
    if not folder.is_dir():
        raise InputError(f"There is no folder {name}. Pass a pipeline's folder or its hub name.")
    # SDXL's repository holds both kinds. Our own export is the one that has been tested.
    denoisers = {family.denoiser.component for family in FAMILIES.values()}
    files = (path for name in denoisers for path in (folder / name).glob("*"))
    if any(path.suffix in (".safetensors", ".bin") for path in files):
        require_utf8(folder)
        source = _with_weights(folder, variant)
        require_diffusers(f"{folder} holds PyTorch weights, and to export them", "onnxscript")
        return source
    family = DEFAULT_FAMILY
    parts = tuple(part for part in family.parts if (folder / part.name / "model.onnx").is_file())
    if not {part for part in family.parts if not part.optional} < set(parts):
        raise InputError(
            f"{folder} holds neither weights in {'/ or '.join(sorted(denoisers))}/, nor a "
            f"model.onnx in each of unet/, vae_decoder/ and text_encoder/. {_SUPPORTED}"
        )
    return Source(folder, family, parts, is_onnx=True)


def require_utf8(folder: Path) -> None:
    """Refuses a folder that safetensors couldn't read, or PyTorch's exporter write to."""
    if str(folder).encode(errors="replace").decode() != str(folder):
        raise InputError(
            f"PyTorch can't use {folder}, because that path is not UTF-8. Rename or move it."
        )


def require_diffusers(purpose: str, *more: str) -> None:
    for module in ("torch", "diffusers", "transformers", *more):
        if importlib.util.find_spec(module) is None:
            raise InputError(f"{purpose}, {module} is needed: {install_command('diffusion')}")


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the folder.") from error
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        raise InputError(f"{path} is not a JSON object. Restore the file.")
    return value


def _class_in(index: dict[str, Any], component: str) -> object:
    entry = index.get(component)
    return entry[-1] if isinstance(entry, list) and entry else entry


def _with_weights(folder: Path, variant: str | None) -> Source:
    index = read_json(folder / _INDEX)
    family = _family_of(folder, index)
    parts = []
    for part in family.parts:
        found = _class_in(index, part.component)
        if found is None and part.optional:
            continue
        if found not in part.classes:
            raise InputError(
                f"In {folder}, {part.component} is {found}, not {part.classes[0]}. {_SUPPORTED}"
            )
        read_json(folder / part.component / "config.json")
        parts.append(part)
    if not any(isinstance(part, TextEncoder) for part in parts):
        raise InputError(f"{folder} has no text encoder. {_SUPPORTED}")
    source = Source(folder, family, tuple(parts), variant=variant)
    for part in parts:
        part.require_exportable(source)
    return source


def _family_of(folder: Path, index: dict[str, Any]) -> Family:
    found = {}
    for family in FAMILIES.values():
        denoiser = family.denoiser
        found[denoiser.component] = _class_in(index, denoiser.component)
        if found[denoiser.component] in denoiser.classes:
            return family
    denoisers = " and ".join(f"{name} is {kind}" for name, kind in found.items() if kind)
    raise InputError(f"In {folder}, {denoisers or f'{_INDEX} names no denoiser'}. {_SUPPORTED}")


@dataclass(frozen=True)
class _Download:
    name: str
    variant: str | None

    def __call__(self, progress: Progress) -> Path:
        from diffusers import DiffusionPipeline

        with on_hub_error(self.name):
            folder = DiffusionPipeline.download(
                self.name, variant=self.variant, safety_checker=None
            )
        return Path(folder)


@contextmanager
def on_hub_error(name: str) -> Iterator[None]:
    """Turns a failed download of `name` into an InputError."""
    try:
        yield
    except (OSError, ValueError) as error:
        raise InputError(
            f"There is no folder {name}, and it can't be had from the hub: {error}"
        ) from None
