"""Matches a pipeline's ControlNets to the engines in a folder, by their weights."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from trt_fuse.errors import InputError
from trt_fuse.models.diffusion.fingerprint import changed_weight
from trt_fuse.models.diffusion.manifest import Entry
from trt_fuse.models.diffusion.parts.base import Part
from trt_fuse.models.diffusion.parts.controlnet import COMPONENT, ControlNet, same_graph
from trt_fuse.models.diffusion.stand_ins import StandIn, replacement_for, uncompiled


class Match(NamedTuple):
    part: Part
    entry: Entry
    model: Any | None  # the pipeline's, unless it was left out


def match_controlnets(pipeline: Any, entries: Mapping[Part, Entry]) -> list[Match]:
    """Returns a match for each of the pipeline's ControlNets, in the pipeline's order."""
    if (adapter := getattr(pipeline, "adapter", None)) is not None:
        raise InputError(
            f"The engines can't take the pipeline's {type(adapter).__name__}. "
            "Use a ControlNet, or a pipeline without engines."
        )
    if not hasattr(pipeline, COMPONENT):
        return []
    built = {part: entry for part, entry in entries.items() if isinstance(part, ControlNet)}
    whole = uncompiled(getattr(pipeline, COMPONENT))
    if whole is None:
        if len(built) != 1:
            raise InputError(
                f"The pipeline has no ControlNet loaded, and the folder has {len(built)}. Load "
                "those that it should use, and build the engines with --controlnet for each."
            )
        return [Match(part, entry, None) for part, entry in built.items()]
    if not hasattr(whole, "nets"):
        return [_match(whole, COMPONENT, built)]
    return [
        _match(uncompiled(model), f"{COMPONENT}.nets[{index}]", built)
        for index, model in enumerate(whole.nets)
    ]


def _match(model: Any, place: str, built: Mapping[ControlNet, Entry]) -> Match:
    if any(isinstance(module, StandIn) for module in model.modules()):
        raise InputError(f"The pipeline's {place} already uses an engine. Load it again.")
    classes = [base.__name__ for base in type(model).__mro__]
    matches = [
        Match(part, entry, model)
        for part, entry in built.items()
        if entry.class_name in classes
        and same_graph(entry.config or {}, model.config)
        and not changed_weight(model, entry.weights)
    ]
    if len(matches) == 1:
        return matches[0]
    named = f"The pipeline's {place} ({model.config.get('_name_or_path') or classes[0]})"
    if matches:
        raise InputError(
            f"{named} is too like both {matches[0].entry.source} and {matches[1].entry.source} to "
            "tell which engine is its own. Build a folder for each."
        )
    sources = ", ".join(str(entry.source) for entry in built.values()) or "none"
    raise InputError(
        f"{named} has no engine. The folder's ControlNets are: {sources}. Build the engines again "
        "from PyTorch weights, and add it with --controlnet."
    )


def controlnet_replacement(
    pipeline: Any, matches: Sequence[Match], engine_of: Callable[[Part], Any]
) -> Any:
    """Returns the pipeline's new `controlnet`. diffusers' own class still adds several up."""
    nets = [replacement_for(pipeline, *match, engine_of) for match in matches]
    whole = uncompiled(getattr(pipeline, COMPONENT))
    return type(whole)(nets) if hasattr(whole, "nets") else nets[0]
