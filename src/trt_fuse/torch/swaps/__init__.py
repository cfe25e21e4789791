"""Swaps the operators into a model."""

import importlib
import pkgutil
import sys
import warnings
from collections.abc import Iterable

from torch import nn
from torch.torch_version import TorchVersion

from trt_fuse.errors import InputError
from trt_fuse.plugins.ops import SPECS
from trt_fuse.torch.swaps import images, layers  # noqa: F401 (images has an operator)
from trt_fuse.torch.swaps.swap import Rule, Swapper, restore

_ALL = (*(name for name, spec in SPECS.items() if not spec.opt_in), "pointwise")
_OPT_IN = tuple(name for name, spec in SPECS.items() if spec.opt_in)
# Every file in a library's folder is imported for its RULES, so a new family needs no listing.
_FOLDER_BY_LIBRARY = {
    "diffusers": "diffusers",
    "transformers": "transformers",
    "trt_fuse.models.transformer": "samples",
}
_RELEASES = {"diffusers": ("0.43", "1"), "transformers": ("5.17", "6")}


def use_plugins(model: nn.Module, fusions: str | Iterable[str] = "all") -> dict[str, int]:
    """Makes `model` call the operators, in place, and returns the sites that each fusion took.

    `fusions` is a list of names or a string of them, as for `--fusions`. It replaces the choice of
    an earlier call, so an empty list restores the model. Parameters and their names don't change.
    """
    if not isinstance(model, nn.Module):
        raise InputError(
            f"use_plugins takes a torch.nn.Module, not a {type(model).__name__}. "
            "Of a pipeline, pass its unet."
        )
    named = (
        [name.strip() for name in fusions.split(",")] if isinstance(fusions, str) else [*fusions]
    )
    chosen, rules = _chosen(named), _rules(model)
    for module in model.modules():
        restore(module)
    swapper = Swapper(frozenset(chosen), frozenset(named))
    for module in model.modules():  # parents first, as they may take their children's sites
        for rule in rules:
            if module not in swapper.taken:
                rule(module, swapper)
    return {name: swapper.sites[name] for name in chosen}


def _chosen(named: list[str]) -> list[str]:
    chosen: list[str] = []
    for name in named:
        if name not in (*_ALL, *_OPT_IN, "all", "none"):
            known = ", ".join(("all", "none", *_ALL, *_OPT_IN))
            raise InputError(f"There is no fusion {name!r}. Choose from {known}.")
        chosen += {"all": _ALL, "none": ()}.get(name, (name,))
    return chosen


def _rules(model: nn.Module) -> list[Rule]:
    """Imports the rules of only those libraries whose classes the model has."""
    packages = {f"{type(module).__module__}." for module in model.modules()}
    rules: list[Rule] = []
    for library, folder in _FOLDER_BY_LIBRARY.items():
        if any(name.startswith(f"{library}.") for name in packages) and _is_known_release(library):
            package = importlib.import_module(f"{__name__}.{folder}")
            for family in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
                rules += importlib.import_module(family.name).RULES
    return [*rules, *layers.RULES]


def _is_known_release(library: str) -> bool:
    """Whether the library's version is one whose forwards the swaps reimplement. Warns if not."""
    if library not in _RELEASES:
        return True
    version, (oldest, beyond) = sys.modules[library].__version__, _RELEASES[library]
    if TorchVersion(version) >= oldest and TorchVersion(version) < beyond:
        return True
    warnings.warn(
        f"use_plugins leaves the blocks of {library} {version} as they are. "
        f"Install '{library}>={oldest},<{beyond}' to swap them.",
        stacklevel=4,
    )
    return False
