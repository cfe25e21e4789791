"""Replaces a module's forward, restores it, and tells when it is safe to bypass one."""

import functools
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import nn
from torch.nn.modules import module as torch_module

Fusions = frozenset[str]
_SWAPPED = "_trt_fuse_swapped"  # on a module, each attribute that was set, and what it replaced
_CLASS = "_trt_fuse_class"  # on a module, the class whose forward was swapped


@dataclass
class Swapper:
    fusions: Fusions
    named: Fusions  # those that were chosen by name, not by "all"
    sites: Counter[str] = field(default_factory=Counter)
    taken: set[nn.Module] = field(default_factory=set)

    def swap(
        self,
        module: nn.Module,
        forward: Callable[..., Any],
        sites: Iterable[str],
        taking: Iterable[nn.Module] = (),
    ) -> None:
        """Gives `module` a `forward(module, fusions, ...)`, if any site is of a chosen fusion.

        The module keeps its class, which libraries use to save it and to find it. `taking` are the
        modules whose work the new forward does; they must stay as they are.
        """
        if chosen := [name for name in sites if name in self.fusions]:
            swapped = functools.partial(_while_swapped, forward, module, self.fusions)
            # For the signature, which generate() and the exporters read.
            vars(swapped)["__wrapped__"] = module.forward
            self.set(module, "forward", swapped, chosen)
            self.set(module, _CLASS, type(module), ())
            self.taken.update((module, *taking))

    def set(self, module: nn.Module, name: str, value: object, sites: Iterable[str]) -> None:
        vars(module).setdefault(_SWAPPED, {})[name] = (value, vars(module).get(name))
        vars(module)[name] = value
        self.sites.update(sites)


Rule = Callable[[nn.Module, Swapper], None]


def _while_swapped(
    forward: Callable[..., Any], module: nn.Module, fusions: Fusions, /, *args: Any, **kwargs: Any
) -> Any:
    """Calls `forward`, unless the module has since changed class or been restored."""
    if getattr(module, _CLASS, None) is type(module):
        return forward(module, fusions, *args, **kwargs)
    return type(module).forward(module, *args, **kwargs)


def restore(module: nn.Module) -> None:
    for name, (value, replaced) in vars(module).pop(_SWAPPED, {}).items():
        if vars(module).get(name) is value:  # else something has wrapped or replaced it since
            del vars(module)[name]
            if replaced is not None:
                vars(module)[name] = replaced


def is_plain(module: object, kind: type) -> bool:
    """Whether calling `module` runs `kind.forward` and nothing else.

    A swapped forward asks this on each call, since a hook or a LoRA may have been added since.
    """
    return type(module) is kind and _has_stock_call(module)


def is_only_swapped(module: Any, kind: type) -> bool:
    """Whether calling `module` runs the forward that it was swapped to, and nothing else."""
    return (
        isinstance(module.forward, functools.partial)
        and module.forward.func is _while_swapped
        and module._compiled_call_impl is None
        and not _has_hooks(module)
        and type(module) is kind
    )


def _has_stock_call(module: Any) -> bool:
    return not (
        "forward" in module.__dict__
        or "_conv_forward" in module.__dict__  # as patches for seamless tiling set it
        or _has_hooks(module)
    )


def _has_hooks(module: Any) -> bool:
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
    )
