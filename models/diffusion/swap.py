"""Swaps a folder of engines into a diffusers pipeline."""

import functools
import inspect
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from trt_fuse.builder.artifacts.record import plan_backend
from trt_fuse.builder.common.paths import StrPath
from trt_fuse.builder.runtime.engine import Engine
from trt_fuse.errors import InputError
from trt_fuse.models.diffusion.families import FAMILIES
from trt_fuse.models.diffusion.fingerprint import changed_weight
from trt_fuse.models.diffusion.manifest import Entry, engine_path, read_entries, read_lora_layout
from trt_fuse.models.diffusion.parts.base import Denoiser, Part
from trt_fuse.models.diffusion.parts.controlnet import COMPONENT, ControlNet
from trt_fuse.models.diffusion.source import require_diffusers

_REBUILD = "save the pipeline, and build the engines from that"
# The attention processors of diffusers that compute what the export does.
_PLAIN_PROCESSOR = re.compile(
    r"(Fused|Sliced|XFormers)?(Joint|Flux|Wan|QwenDoubleStream)?AttnProcessor(2_0)?"
)


def use_engines(
    pipeline: Any, folder: StrPath, *, one_at_a_time: bool = False, **engine_options: Any
) -> None:
    """Replaces the pipeline's models with the engines in `folder`. It need not have loaded them.

    They load onto the pipeline's GPU, or the current one if the pipeline is still on the CPU.
    With `one_at_a_time`, each is loaded when it is called, in place of the one before. The
    denoiser and the ControlNets stay together, since each step calls them all.
    `engine_options` go to each `Engine`. After an error, the pipeline is as it was.
    """
    entries = read_entries(Path(folder))
    require_diffusers("To swap engines in")
    from trt_fuse.models.diffusion.controlnet_swap import controlnet_replacement, match_controlnets
    from trt_fuse.models.diffusion.stand_ins import swap_in

    matches = match_controlnets(pipeline, entries)
    for match in matches:
        if match.model is not None:
            _require_match(match.model, COMPONENT, match.entry)
    entries = {
        part: entry
        for part, entry in entries.items()
        if not isinstance(part, ControlNet) and _is_replaced(pipeline, part, entry)
    }
    kinds = _lora_stand_ins(Path(folder), entries)
    device = pipeline.device.index if pipeline.device.type == "cuda" else None
    engine_options.setdefault("device", device)
    engine_options.setdefault("shared_scratch", True)
    parts = [*entries, *(match.part for match in matches)]
    paths = {part: engine_path(Path(folder), part.name) for part in parts}
    together = [part for part in parts if matches and isinstance(part, Denoiser | ControlNet)]
    engines = _Engines(paths, one_at_a_time, together, engine_options)
    controlnet = controlnet_replacement(pipeline, matches, engines.__getitem__) if matches else None
    swap_in(pipeline, entries, engines.__getitem__, kinds)
    if matches:
        setattr(pipeline, COMPONENT, controlnet)
    if kinds:
        from trt_fuse.models.diffusion.lora_files import read_only_whole_loras

        read_only_whole_loras(pipeline)


def _lora_stand_ins(folder: Path, parts: Iterable[Part]) -> dict[Part, Callable[..., Any]]:
    """Returns what makes the stand-in of each part whose engine takes LoRAs."""
    layouts = {part: read_lora_layout(folder, part.name) for part in parts}
    if not any(layouts.values()):
        return {}
    require_diffusers("For engines that take LoRAs", "peft")
    from trt_fuse.models.diffusion.lora import LoraStandIn

    return {part: functools.partial(LoraStandIn, each) for part, each in layouts.items() if each}


class _Engines:
    """The parts' engines. A missing file is refused at once, even if it would load later."""

    def __init__(
        self,
        paths: Mapping[Part, Path],
        one_at_a_time: bool,
        together: Collection[Part],
        options: Mapping[str, Any],
    ) -> None:
        self._paths, self._one_at_a_time, self._options = paths, one_at_a_time, options
        self._together = set(together)
        self._loaded: dict[Part, Engine] = {}
        for path in paths.values():
            plan_backend(path)
        try:
            for part in list(paths)[: 1 if one_at_a_time else None]:
                self[part]
        except BaseException:
            self._close()
            raise

    def __getitem__(self, part: Part) -> Engine:
        if part not in self._loaded:
            if self._one_at_a_time and not {part, *self._loaded} <= self._together:
                self._close()
            self._loaded[part] = Engine(self._paths[part], **self._options)
        return self._loaded[part]

    def _close(self) -> None:
        while self._loaded:
            self._loaded.popitem()[1].close()


def _is_replaced(pipeline: Any, part: Part, entry: Entry) -> bool:
    """Whether the pipeline wants the part's engine. Refuses a model that it wouldn't match."""
    from trt_fuse.models.diffusion.stand_ins import uncompiled

    name = part.component
    if not hasattr(pipeline, name):
        raise InputError(f"The pipeline has no {name}. Load the one that the engines are from.")
    if (model := getattr(pipeline, name)) is not None:
        _require_match(uncompiled(model), name, entry)
        return True
    _require_family(pipeline, part)
    if part.is_wanted(pipeline) and entry.config is None:
        raise InputError(
            f"The pipeline has no {name}, and the folder has no config for it. Load the pipeline "
            f"with its {name}, or build the engines again from PyTorch weights."
        )
    return part.is_wanted(pipeline)


def _require_family(pipeline: Any, part: Part) -> None:
    """Refuses another family's denoiser. With none loaded, only the pipeline's type hints tell."""
    hint = str(inspect.signature(type(pipeline)).parameters.get(part.component))
    named = {name for each in FAMILIES.values() for name in each.denoiser.classes if name in hint}
    if named and named.isdisjoint(part.classes):
        raise InputError(
            f"The pipeline's {part.component} is a {min(named)}, and its engine was built from a "
            f"{part.classes[0]}. Load the pipeline that the engines are from."
        )


def _require_match(model: Any, name: str, entry: Entry) -> None:
    from trt_fuse.models.diffusion.stand_ins import StandIn

    modules = list(model.modules())
    if any(isinstance(module, StandIn) for module in modules):
        raise InputError(f"The pipeline's {name} already uses an engine. Load the pipeline again.")
    if any(hasattr(m, "_hf_hook") or _has_diffusers_hooks(m) for m in modules):
        raise InputError(
            f"The pipeline's {name} has hooks, as for offloading or a cache. Turn those off."
        )
    if getattr(model, "peft_config", None):
        raise InputError(
            f"The pipeline's {name} has a LoRA. Call unload_lora_weights(). Engines that were "
            "built with --lora-rank can load it after use_engines."
        )
    if any(getattr(block, "s1", None) for block in getattr(model, "up_blocks", ())):
        raise InputError("The pipeline uses FreeU, and the engine does not. Call disable_freeu().")
    for processor in getattr(model, "attn_processors", {}).values():
        if not _PLAIN_PROCESSOR.fullmatch(kind := type(processor).__name__):
            raise InputError(
                f"The pipeline's {name} has the attention processor {kind}, and its engine has "
                "not. Load the pipeline again, without it."
            )
    differs = changed_weight(model, entry.weights)
    if entry.class_name not in (None, *(base.__name__ for base in type(model).__mro__)):
        differs = "its class"
    if differs:
        raise InputError(
            f"The pipeline's {name} is not the model that its engine was built from: {differs} "
            f"differs. Load that model, or {_REBUILD}."
        )


def _has_diffusers_hooks(module: Any) -> bool:
    """A transformer that has run has a registry of hooks, which is usually empty."""
    return bool(getattr(getattr(module, "_diffusers_hook", None), "hooks", None))
