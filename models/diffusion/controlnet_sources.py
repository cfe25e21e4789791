"""Finds or downloads the ControlNets of a build, and adds them to its source as parts."""

import dataclasses
import filecmp
import itertools
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from trt_fuse.builder.common.child import Progress, run_in_child
from trt_fuse.builder.common.paths import StrPath
from trt_fuse.errors import InputError
from trt_fuse.models.diffusion.families import FAMILIES
from trt_fuse.models.diffusion.parts.controlnet import COMPONENT, controlnet_name, same_graph
from trt_fuse.models.diffusion.source import (
    HUB_NAME,
    Source,
    Weights,
    on_hub_error,
    read_json,
    require_utf8,
)

_CONFIG = "config.json"


def with_controlnets(
    source: Source, given: StrPath | Sequence[StrPath] | None, progress: Progress
) -> Source:
    """Adds the pipeline's own ControlNets and then `given`. One that is repeated counts once."""
    listed = [given] if isinstance(given, str | os.PathLike) else given or ()
    names = [*_own_folders(source), *(os.fspath(each) for each in listed)]
    if not names:
        return source
    if source.is_onnx:
        raise InputError(
            f"{source.folder} holds ONNX models, whose UNet takes nothing from a ControlNet. "
            "Pass the pipeline's PyTorch weights."
        )
    kind = source.family.controlnet
    if kind is None:
        families = "; ".join(family.title for family in FAMILIES.values() if family.controlnet)
        raise InputError(
            f"The engines of {source.family.title} can't take the ControlNet {names[0]}. Build "
            f"from a pipeline without it. ControlNets work with {families}."
        )
    found: list[Weights] = []
    for name in names:
        try:
            weights = _find(name, kind.classes, source.variant, progress)
        except OSError as error:
            raise InputError(f"Cannot read {name}: {error.strerror}. Check the folder.") from error
        if not any(_are_same(weights, other) for other in found):
            found.append(weights)
    by_name = {controlnet_name(index): weights for index, weights in enumerate(found)}
    parts = [kind(name) for name in by_name]
    source = dataclasses.replace(source, parts=(*source.parts, *parts), controlnets=by_name)
    for part in parts:
        part.require_exportable(source)
    return source


def _own_folders(source: Source) -> list[str]:
    if source.is_onnx or not source.lists(COMPONENT):
        return []
    further = (source.folder / controlnet_name(index) for index in itertools.count(1))
    return [*map(str, (source.folder / COMPONENT, *itertools.takewhile(Path.is_dir, further)))]


def _find(name: str, classes: Sequence[str], variant: str | None, progress: Progress) -> Weights:
    folder = Path(name)
    if not folder.exists() and HUB_NAME.fullmatch(name):
        progress(f"Downloading {name}", None)
        folder = run_in_child(_Download(name, classes, variant))
    if not folder.is_dir():
        raise InputError(
            f"There is no folder {name}. Pass a ControlNet's diffusers folder or its hub name."
        )
    require_utf8(folder)
    _require_class(name, folder, classes)
    for own_variant, patterns in _weight_patterns(variant):
        if _files(folder, patterns):
            return Weights(name, folder, own_variant)
    raise InputError(
        f"The ControlNet {name} has no diffusion_pytorch_model.safetensors. Restore it. For "
        "weights named *.fp16.safetensors, pass --variant fp16."
    )


def _require_class(name: str, folder: Path, classes: Sequence[str]) -> None:
    found = read_json(folder / _CONFIG).get("_class_name")
    if found not in classes:
        raise InputError(
            f"{name} is {found}, and this pipeline's engines take only a {classes[0]}. "
            "Leave it out, or use a pipeline without engines."
        )


def _weight_patterns(variant: str | None) -> Iterator[tuple[str | None, list[str]]]:
    """Yields the files to look for, best first. Many ControlNets lack the pipeline's variant."""
    for own in dict.fromkeys((variant, None)):
        infix = f".{own}" if own else ""
        for suffix in ("safetensors", "bin"):
            ends = (f"{infix}.{suffix}", f"{infix}-*.{suffix}", f".{suffix}.index{infix}.json")
            yield own, [f"diffusion_pytorch_model{end}" for end in ends]


def _files(folder: Path, patterns: Sequence[str]) -> list[Path]:
    return sorted(file for pattern in patterns for file in folder.glob(pattern))


def _are_same(first: Weights, second: Weights) -> bool:
    def files(weights: Weights) -> list[Path]:
        choices = (_files(weights.folder, each) for _, each in _weight_patterns(weights.variant))
        return next(filter(None, choices))

    return (
        same_graph(read_json(first.folder / _CONFIG), read_json(second.folder / _CONFIG))
        and len(files(first)) == len(files(second))
        and all(filecmp.cmp(a, b, False) for a, b in zip(files(first), files(second), strict=True))
    )


@dataclass(frozen=True)
class _Download:
    """Fetches the config and one set of weights. Repositories often hold several."""

    name: str
    classes: Sequence[str]
    variant: str | None

    def __call__(self, progress: Progress) -> Path:
        folder = self._fetch([_CONFIG])
        _require_class(self.name, folder, self.classes)
        for _, patterns in _weight_patterns(self.variant):
            folder = self._fetch([_CONFIG, *patterns])
            if _files(folder, patterns):
                break
        return folder

    def _fetch(self, patterns: list[str]) -> Path:
        from huggingface_hub import snapshot_download

        with on_hub_error(self.name):
            return Path(snapshot_download(self.name, allow_patterns=patterns))
