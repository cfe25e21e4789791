"""Swaps the operators into a model."""

import importlib
import sys
from collections.abc import Iterable

from torch import nn

from trt_fuse.errors import InputError
from trt_fuse.torch.swaps import layers
from trt_fuse.torch.swaps.swap import Rule, Swapper, restore

_ALL = (
    "transpose_layernorm",
    "softmax_cross_entropy",
    "groupnorm",
    "add_layernorm",
    "geglu",
    "pointwise",
)
# The first changes what a model returns, and PyTorch's own kernels are good at the others.
_BY_NAME_ONLY = ("linear_cross_entropy", "softmax", "transpose", "matmul", "bmm")
_RULES_BY_LIBRARY = {"diffusers": "diffusion", "transformers": "language"}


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
    chosen = _chosen(fusions)
    rules = _rules()
    for module in model.modules():
        restore(module)
    swapper = Swapper(frozenset(chosen))
    for module in model.modules():  # parents first, as they may take their children's sites
        for rule in rules:
            if module not in swapper.taken:
                rule(module, swapper)
    return {name: swapper.sites[name] for name in chosen}


def _chosen(fusions: str | Iterable[str]) -> list[str]:
    chosen: list[str] = []
    for name in map(str.strip, fusions.split(",")) if isinstance(fusions, str) else fusions:
        if name not in (*_ALL, *_BY_NAME_ONLY, "all", "none"):
            known = ", ".join(("all", "none", *_ALL, *_BY_NAME_ONLY))
            raise InputError(f"There is no fusion {name!r}. Choose from {known}.")
        chosen += {"all": _ALL, "none": ()}.get(name, (name,))
    return chosen


def _rules() -> list[Rule]:
    """A model can't hold the modules of a library that hasn't been imported."""
    names = [name for library, name in _RULES_BY_LIBRARY.items() if library in sys.modules]
    modules = [importlib.import_module(f"{__name__}.{name}") for name in names]
    return [*(rule for module in modules for rule in module.RULES), *layers.RULES]
