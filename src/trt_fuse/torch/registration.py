"""Registers a `Call` subclass as an operator in `torch.ops.trt_fuse`."""

import dataclasses
import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, TypeVar

import torch

from trt_fuse.plugins.library import PLUGIN_NAMESPACE
from trt_fuse.torch import export, launch
from trt_fuse.torch.call import Call

_Declared = TypeVar("_Declared", bound=type[Call])

_LIBRARY = torch.library.Library(PLUGIN_NAMESPACE, "FRAGMENT")
# The layout of a result depends on that of the input, so a compiler must not change the latter.
_TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides)
_SCHEMA_TYPES: dict[Any, str] = {
    torch.Tensor: "Tensor",
    torch.Tensor | None: "Tensor?",
    bool: "bool",
    int: "int",
    float: "float",
    str: "str",
    list[int]: "int[]",
}

# Our own operators by name, even if a user's has taken that name in `torch.ops.trt_fuse`.
built_in = SimpleNamespace()
_BUILT_IN_CALLS: dict[str, type[Call]] = {}


def register(declared: _Declared) -> _Declared:
    """Registers one of our own operators."""
    _BUILT_IN_CALLS[declared.name] = declared
    setattr(built_in, declared.name, _define(declared, declared.name))
    return declared


def is_built_in(name: str) -> bool:
    """Whether `torch.ops.trt_fuse.NAME` is one of our own operators."""
    return name in _BUILT_IN_CALLS


def register_for_user(declared: type[Call]) -> Any:
    """Registers and returns a user's operator, which takes the name of ours if they share one."""
    name = declared.name
    if (ours := _BUILT_IN_CALLS.pop(name, None)) is None:
        return _define(declared, name)
    # PyTorch can't redefine an operator, and traced graphs look theirs up by name. So both get
    # a name of their own, and the shared one becomes an alias.
    setattr(built_in, name, _define(ours, f"_built_in_{name}"))
    theirs = _define(declared, f"_user_{name}")
    setattr(torch.ops.trt_fuse, name, theirs)
    return theirs


def _define(declared: type[Call], name: str) -> Any:
    fields = dataclasses.fields(declared)
    declared.tensor_names = tuple(f.name for f in fields if "Tensor" in _SCHEMA_TYPES[f.type])
    arguments, results = map(_argument, fields), ["Tensor"] * declared.output_count
    _LIBRARY.define(f"{name}({', '.join(arguments)}) -> ({', '.join(results)})", tags=_TAGS)

    def kernel(outputs_of: Callable[[Call], list[torch.Tensor]]) -> Callable[..., Any]:
        def compute(*args: Any, **kwargs: Any) -> Any:
            outputs = outputs_of(declared(*args, **kwargs))
            return outputs[0] if len(outputs) == 1 else tuple(outputs)

        return compute

    qualified = f"{PLUGIN_NAMESPACE}::{name}"
    _LIBRARY.impl(name, kernel(launch.run), "CompositeExplicitAutograd")
    torch.library.register_fake(qualified, kernel(launch.checked_outputs), lib=_LIBRARY)
    backward = functools.partial(_backward, declared.name)
    torch.library.register_autograd(
        qualified, backward, setup_context=_save_input_types, lib=_LIBRARY
    )
    export.register(qualified, declared)
    return getattr(torch.ops.trt_fuse, name)


def _argument(field: dataclasses.Field[Any]) -> str:
    default = "" if field.default is dataclasses.MISSING else f"={field.default!r}"
    return f"{_SCHEMA_TYPES[field.type]} {field.name}{default}"


def _save_input_types(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
    ctx.types = [(x.shape, x.dtype) if isinstance(x, torch.Tensor) else None for x in inputs]


def _backward(name: str, ctx: Any, *gradients: torch.Tensor) -> tuple[Any, ...]:
    """Raises through an operator, since torch.compile traces a backward that may never run."""
    return tuple(
        torch.ops.trt_fuse._no_gradient(list(gradients), *described, name) if needed else None
        for described, needed in zip(ctx.types, ctx.needs_input_grad, strict=False)
    )


_LIBRARY.define(
    "_no_gradient(Tensor[] given, SymInt[] shape, ScalarType dtype, str name) -> Tensor"
)
_LIBRARY.impl(
    "_no_gradient",
    lambda given, shape, dtype, name: launch.refuse_gradient(name),
    "CompositeExplicitAutograd",
)
torch.library.register_fake(
    f"{PLUGIN_NAMESPACE}::_no_gradient",
    lambda given, shape, dtype, name: given[0].new_empty(shape, dtype=dtype),
    lib=_LIBRARY,
)
