"""How a module gets another forward, and what makes it safe to bypass one."""

import functools
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import nn
from torch.nn.modules import module as torch_module

Fusions = frozenset[str]
_SWAPPED = "_trt_fuse_swapped"  # on a module, the attributes that were put in its __dict__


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
            swapped = functools.partial(forward, module, self.fusions)
            # For the signature, which generate() and the exporters read.
            vars(swapped)["__wrapped__"] = module.forward
            self.set(module, "forward", swapped, chosen)
            self.taken.update((module, *taking))

    def set(self, module: nn.Module, name: str, value: object, sites: Iterable[str]) -> None:
        vars(module)[name] = vars(module).setdefault(_SWAPPED, {})[name] = value
        self.sites.update(sites)


Rule = Callable[[nn.Module, Swapper], None]


def restore(module: nn.Module) -> None:
    for name, value in vars(module).pop(_SWAPPED, {}).items():
        if vars(module).get(name) is value:  # else something has wrapped or replaced it since
            del vars(module)[name]


def is_plain(module: object, kind: type) -> bool:
    """Whether calling `module` runs `kind.forward` and nothing else.

    A swapped forward asks this on each call, since a hook or a LoRA may have been added since.
    """
    return type(module) is kind and _has_stock_call(module)


def _has_stock_call(module: Any) -> bool:
    return not (
        "forward" in module.__dict__
        or module._forward_hooks
        or module._forward_pre_hooks
        or torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
    )
