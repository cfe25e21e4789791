"""The stand-in for a denoiser whose engine takes LoRAs.

diffusers and PEFT load each LoRA into a weightless copy of the model, and keep track of which are
active and at what weights. Each call reads the factors from that copy.
"""

import copy
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn

import torch
from diffusers import ModelMixin
from peft.tuners.lora import LoraLayer

from trt_fuse.errors import InputError
from trt_fuse.graph_passes.lora.layout import Layout, spell_names
from trt_fuse.graph_passes.lora.packing import Lora, pack, rank_of
from trt_fuse.models.diffusion.lora_files import REMEDY, factors_in, require_plain
from trt_fuse.models.diffusion.parts.base import Denoiser
from trt_fuse.models.diffusion.stand_ins import StandIn

_EXPORT_PREFIX = "model."  # the export wraps the model in a module


class LoraStandIn(StandIn, ModelMixin):  # type: ignore[misc]
    """A pipeline passes its LoRA methods on only to a ModelMixin."""

    _model: Any

    def __init__(self, layout: Layout, *arguments: Any) -> None:
        super().__init__(*arguments)
        layers = [
            dataclasses.replace(layer, name=layer.name.removeprefix(_EXPORT_PREFIX))
            for layer in layout.layers
        ]
        self._layout = dataclasses.replace(layout, layers=tuple(layers))
        self._scale = 1.0
        self._hold(None)

    def _hold(self, model: Any) -> None:
        """Keeps the model that has the LoRAs. It is no submodule, so `.to()` passes it by."""
        modules = model.named_modules() if model else ()
        object.__setattr__(self, "_model", model)
        self._layers = {name: each for name, each in modules if isinstance(each, LoraLayer)}
        self._packed: dict[str, torch.Tensor] = {}
        self._packed_for: object = None

    # What diffusers' pipelines call.

    def load_lora_adapter(
        self, tensors: Any, prefix: str | None = "transformer", **keywords: Any
    ) -> None:
        """Loads into a copy of the model, so that a failure changes nothing."""
        if not isinstance(tensors, dict):
            raise InputError("Load the LoRA with the pipeline's load_lora_weights.")
        name = keywords.get("adapter_name")
        model = _copy_of(self._model or self.skeleton, name, self.dtype)
        require_plain(keywords.get("metadata") or {})
        lora = factors_in(tensors, prefix, model)
        rank_of(self._layout, [self._without_unused(lora)])
        before = set(getattr(model, "peft_config", ()))
        model.load_lora_adapter(tensors, prefix=prefix, **keywords | {"_pipeline": None})
        names = set(getattr(model, "peft_config", ())) - before or {name}
        if lost := [n for n in lora if names.isdisjoint(_adapters(model.get_submodule(n)))]:
            raise InputError(f"PEFT did not load {spell_names(lost)} of the LoRA. {REMEDY}.")
        self._hold(model)

    def set_adapters(self, adapter_names: str | Sequence[str], weights: Any = None) -> None:
        self.require_room_for(adapter_names)
        if self._model:
            self._model.set_adapters(adapter_names, weights)

    def require_room_for(self, adapter_names: str | Sequence[str]) -> None:
        """Refuses adapters whose ranks add up to more than the engine takes."""
        names = [adapter_names] if isinstance(adapter_names, str) else adapter_names
        rank_of(self._layout, [self._factors(name) for name in names])

    def delete_adapters(self, adapter_names: str | Sequence[str]) -> None:
        if self._model:
            self._model.delete_adapters(adapter_names)
            self._hold(self._model)

    def disable_lora(self) -> None:
        if self._model:
            self._model.disable_lora()

    def enable_lora(self) -> None:
        if self._model:
            self._model.enable_lora()

    def unload_lora(self) -> None:
        self._hold(None)

    def fuse_lora(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise InputError(
            f"The weights of {self.part.name} are in its engine, so a LoRA can't be fused into "
            "them. It applies as it is: leave it loaded, and give its weight to set_adapters."
        )

    @property
    def peft_config(self) -> Any:
        """Like diffusers' models, it has no such attribute until a LoRA is loaded."""
        return self._model.peft_config

    def modules(self, *arguments: Any, **keywords: Any) -> Iterator[torch.nn.Module]:
        """Includes PEFT's layers, where pipelines look for the active adapters."""
        yield from super().modules(*arguments, **keywords)
        yield from self._layers.values()

    # Running.

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        self._scale = 1.0
        for name, options in keywords.items():
            if name.endswith("attention_kwargs") and options:
                keywords[name] = others = dict(options)
                self._scale = float(others.pop("scale", 1.0))
        return super().forward(*arguments, **keywords)

    def run(self, arguments: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        scales: dict[str, dict[str, float]] = {}  # by adapter, and then by layer
        for name, layer in self._layers.items():
            for adapter in () if layer.disable_adapters else layer.active_adapters:
                if adapter in layer.lora_A:
                    scales.setdefault(adapter, {})[name] = self._scale * layer.scaling[adapter]
        if self._packed_for != (scales, self.device):
            self._packed, self._packed_for = {}, None  # frees the GPU's memory first
            self._packed = self._pack(scales)
            self._packed_for = (scales, self.device)
        return super().run({**arguments, **self._packed})

    def _buffered(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        """The factors are large, and stay where they are from step to step."""
        return tensor if name in self._packed else super()._buffered(name, tensor)

    def _pack(self, scales: Mapping[str, Mapping[str, float]]) -> dict[str, torch.Tensor]:
        def zeros(shape: tuple[int, ...], dtype: str) -> torch.Tensor:
            return torch.zeros(shape, dtype=getattr(torch, dtype), device=self.device)

        loras = [
            {
                name: (a, b * own[name])
                for name, (a, b) in self._factors(adapter).items()
                if own.get(name)
            }
            for adapter, own in scales.items()
        ]
        return pack(self._layout, loras, zeros)

    def _factors(self, adapter: str) -> Lora:
        lora = {
            name: (layer.lora_A[adapter].weight.detach(), layer.lora_B[adapter].weight.detach())
            for name, layer in self._layers.items()
            if adapter in layer.lora_A
        }
        return self._without_unused(lora)

    def _without_unused(self, lora: Lora) -> Lora:
        assert isinstance(self.part, Denoiser)
        return {n: pair for n, pair in lora.items() if not self.part.is_unused(n, self.config)}


def _adapters(module: torch.nn.Module) -> Sequence[str]:
    return list(module.lora_A) if isinstance(module, LoraLayer) else []


def _copy_of(model: Any, adapter: str | None, dtype: torch.dtype) -> Any:
    """Copies the modules, and shares the tensors but those of `adapter`, which a hotswap alters.

    PEFT moves the factors to their layer's device, so a meta weight becomes a view of one zero.
    """
    zero, shared = torch.zeros((), dtype=dtype), {}
    for name, parameter in model.named_parameters():
        if parameter.is_meta:
            shared[id(parameter)] = torch.nn.Parameter(zero.expand(parameter.shape), False)
        elif not name.endswith((f".lora_A.{adapter}.weight", f".lora_B.{adapter}.weight")):
            shared[id(parameter)] = parameter
    return copy.deepcopy(model, shared)
