"""The module that takes a model's place in a diffusers pipeline, and runs its engine."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, NoReturn

import numpy as np
import torch

from trt_fuse.errors import InputError
from trt_fuse.models.diffusion.loading import model_class, skeleton_of
from trt_fuse.models.diffusion.manifest import Entry
from trt_fuse.models.diffusion.parts.base import Part

# Methods of diffusers' models that change what they compute.
_REFUSED_METHODS = {
    "enable_freeu": "FreeU",
    "enable_cache": "a cache of earlier steps",
    "set_attn_processor": "another attention processor",
    "_load_ip_adapter_weights": "an IP-Adapter",
    "get_input_embeddings": "new tokens",
}


class StandIn(torch.nn.Module):
    """Passes the pipeline's calls to its part, which uses `run`.

    `engine` returns the loaded engine. `like` is an empty tensor of the pipeline's type and device.
    Without an `original`, the model's class and config come from `entry`.
    """

    def __init__(
        self,
        part: Part,
        engine: Callable[[], Any],
        entry: Entry,
        original: Any | None,
        like: torch.Tensor,
    ) -> None:
        super().__init__()
        self.part, self._engine = part, engine
        if original is None:
            self.model_class = model_class(part, str(entry.class_name))
            self._config = entry.config
            self.config = self.skeleton.config
        else:
            self.model_class, self.config = type(original), original.config
            self._config = getattr(self.config, "to_dict", lambda: self.config)()
        # Follows `.to()`. Pipelines take their device and type from their modules' parameters.
        self.anchor = torch.nn.Parameter(like, requires_grad=False)
        self._inputs: dict[str, torch.Tensor] = {}

    @property
    def engine(self) -> Any:
        return self._engine()

    @functools.cached_property
    def skeleton(self) -> Any:
        """The replaced model on the meta device. It is no submodule, so `.to()` passes it by."""
        return skeleton_of(self.model_class, self._config or {})

    @property
    def dtype(self) -> torch.dtype:
        return self.anchor.dtype

    @property
    def device(self) -> torch.device:
        return self.anchor.device

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        return self.part.forward(self, *arguments, **keywords)

    def cache_context(self, *arguments: Any, **keywords: Any) -> contextlib.nullcontext[None]:
        """Pipelines call a transformer inside this, which matters only to `enable_cache`."""
        return contextlib.nullcontext()

    def load_lora_adapter(self, *arguments: Any, **keywords: Any) -> None:
        raise InputError(
            f"The engine for {self.part.name} can't take a LoRA. Build it with --lora-rank."
        )

    def __getattr__(self, name: str) -> Any:
        if name not in _REFUSED_METHODS:
            return super().__getattr__(name)
        return _Refusal(
            f"The engine for {self.part.name} can't take {_REFUSED_METHODS[name]}. "
            "Use a pipeline without engines."
        )

    def keep(self, **attributes: Any) -> None:
        """Adds attributes of the replaced model that pipelines read."""
        for name, value in attributes.items():
            setattr(self, name, value)

    def absent(self, purpose: str) -> torch.nn.Module:
        """Returns what replaces a layer that the engine lacks, if its weights were not loaded."""
        name = self.part.component
        return _Refusal(
            f"{purpose} needs the weights of {name}. Load the pipeline with its {name}."
        )

    def run(self, arguments: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        """Runs the engine. Refuses an input that it lacks: dropping one would alter the image."""
        engine = self.engine
        given = {name: value for name, value in arguments.items() if _is_given(value)}
        if unknown := sorted(given.keys() - engine.inputs.keys()):
            raise InputError(
                f"The engine for {self.part.name} doesn't take {', '.join(unknown)}. "
                "Leave that out, or use a pipeline without engines."
            )
        outputs = engine.run({name: self._buffered(name, value) for name, value in given.items()})
        return {name: _as_tensor(array).to(self.anchor) for name, array in outputs.items()}

    def run_in_batches(self, arguments: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        """Like `run`, but splits a batch that is larger than the engine's first input takes."""
        first, tensor = next(iter(arguments.items()))
        size = self.engine.inputs[first].max_shape[0]
        results = [
            self.run(
                {
                    n: v[start : start + size] if torch.is_tensor(v) else v
                    for n, v in arguments.items()
                }
            )
            for start in range(0, len(tensor), size)
        ]
        return {name: torch.cat([result[name] for result in results]) for name in results[0]}

    def only(self, outputs: Mapping[str, torch.Tensor]) -> torch.Tensor:
        """Returns the single output, whatever an ONNX folder has named it."""
        if len(outputs) != 1:
            raise InputError(
                f"The engine for {self.part.name} must have one output. Export it again."
            )
        return next(iter(outputs.values()))

    def _buffered(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        """Copies an input into a reused buffer, so that the engine can replay its CUDA graph."""
        buffer = self._inputs.get(name)
        if buffer is None or (buffer.shape, buffer.device) != (tensor.shape, self.device):
            dtype = getattr(torch, self.engine.inputs[name].dtype.name)
            with torch.inference_mode(False):  # or it could be written only in that mode
                buffer = torch.empty(tensor.shape, dtype=dtype, device=self.device)
            self._inputs[name] = buffer
        return buffer.copy_(tensor.detach())


class _Refusal(torch.nn.Module):
    def __init__(self, message: str) -> None:
        super().__init__()
        self.message = message

    def forward(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise InputError(self.message)


def _is_given(value: Any) -> bool:
    """Pipelines pass None, False or an empty dict for a feature that is off."""
    return value is not None and value is not False and not (isinstance(value, dict) and not value)


def _as_tensor(array: Any) -> torch.Tensor:
    if isinstance(array, np.ndarray) and array.dtype.name == "bfloat16":  # unknown to from_numpy
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.as_tensor(array)


def uncompiled(model: Any) -> Any:
    """Returns the model inside what `torch.compile` made of it."""
    return getattr(model, "_orig_mod", model)


def replacement_for(
    pipeline: Any,
    part: Part,
    entry: Entry,
    original: Any | None,
    engine_of: Callable[[Part], Any],
    kind: Callable[..., StandIn] = StandIn,
) -> torch.nn.Module:
    """Returns what takes the place of `original`, and leaves the pipeline as it is."""
    model = pipeline if original is None else original
    like = torch.empty(0, dtype=model.dtype, device=model.device)
    stand_in = kind(part, functools.partial(engine_of, part), entry, original, like)
    return part.install(stand_in, original)


def swap_in(
    pipeline: Any,
    entries: Mapping[Part, Entry],
    engine_of: Callable[[Part], Any],
    kinds: Mapping[Part, Callable[..., StandIn]] = MappingProxyType({}),
) -> None:
    """Replaces the parts' models with stand-ins. After an error, the pipeline is as it was.

    `kinds` makes those that are more than a `StandIn`.
    """
    replacements, were_absent = {}, False
    for part, entry in entries.items():
        original = uncompiled(getattr(pipeline, part.component))
        were_absent |= original is None
        replacements[part.component] = replacement_for(
            pipeline, part, entry, original, engine_of, kinds.get(part, StandIn)
        )
    derived = _derived_attributes(pipeline, replacements) if were_absent else {}
    for name, value in (replacements | derived).items():
        setattr(pipeline, name, value)


def _derived_attributes(pipeline: Any, replacements: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the sizes that the pipeline would have read from its models, had it had them."""
    options = {name: value for name, value in pipeline.config.items() if not name.startswith("_")}
    without, whole = (
        vars(type(pipeline)(**options | pipeline.components | more)) for more in ({}, replacements)
    )
    changed = {
        name: value
        for name, value in whole.items()
        if isinstance(value, int | list | tuple) and value != without.get(name)
    }
    if any("scale_factor" in name for name in changed):  # they round sizes by it
        changed |= {name: value for name, value in whole.items() if name.endswith("_processor")}
    return changed
