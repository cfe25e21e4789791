"""Refuses a LoRA that has anything beyond what an engine's branches can apply.

diffusers leaves out, with at most a warning, what it can't place. That would be another LoRA.
"""

import functools
import inspect
import re
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from diffusers.loaders.lora_base import _fetch_state_dict
from diffusers.utils import convert_unet_state_dict_to_peft

from trt_fuse.errors import InputError
from trt_fuse.graph_passes.lora.layout import spell_names
from trt_fuse.graph_passes.lora.packing import Lora

REMEDY = "Fuse it into a pipeline without engines, save that, and build the engines from it"

# In any of the formats that diffusers reads.
_FACTOR_OR_ALPHA = re.compile(r"(lora_[AB](\.default)?|[._](up|down))\.weight$|\.alpha$")
_TEXT_ENCODER = re.compile(r"(lora_te\d?_|text_encoder)")
_PEFT_FACTOR = re.compile(r"(.+)\.lora_([AB])\.weight")
_DOWNLOAD_OPTIONS = (
    *("weight_name", "use_safetensors", "local_files_only", "cache_dir", "force_download"),
    *("proxies", "token", "revision", "subfolder"),
)
# PEFT's other initializations, such as PiSSA, change the base weights when a LoRA is loaded.
_PLAIN_INITIALIZATIONS = (True, False, "gaussian", "eva", "orthogonal")


def read_only_whole_loras(pipeline: Any) -> None:
    """Makes the pipeline refuse a LoRA that its converter or its engines would take in part."""
    if read := getattr(type(pipeline), "lora_state_dict", None):
        pipeline.lora_state_dict = functools.partial(_read_whole, read)
        # A cycle would keep the engines on the GPU after the pipeline is dropped.
        pipeline.set_adapters = functools.partial(_set_in_all, weakref.proxy(pipeline))


def _set_in_all(pipeline: Any, adapter_names: Any, *arguments: Any, **keywords: Any) -> None:
    """Asks every denoiser first: Wan 2.2's second may refuse what its first has already taken."""
    for model in pipeline.components.values():
        if hasattr(model, "require_room_for"):
            model.require_room_for(adapter_names)
    pipeline.__class__.set_adapters(pipeline, adapter_names, *arguments, **keywords)


def _read_whole(read: Callable[..., Any], lora: Any, *arguments: Any, **keywords: Any) -> Any:
    tensors = _unconverted(lora, {name: keywords.get(name) for name in _DOWNLOAD_OPTIONS})
    _refuse([name for name in tensors if _TEXT_ENCODER.match(name)], "layers of a text encoder")
    _refuse_others([name for name in tensors if not _FACTOR_OR_ALPHA.search(name)])
    return read(lora, *arguments, **keywords)


def _unconverted(lora: Any, options: dict[str, Any]) -> Any:
    """Reads a LoRA's tensors as they are stored. diffusers has no public function for that."""
    if "load_kwargs" in inspect.signature(_fetch_state_dict).parameters:  # from 0.44 on
        return _fetch_state_dict(lora, options)
    allow_pickle = options["use_safetensors"] is None
    options["use_safetensors"] = allow_pickle or options["use_safetensors"]
    return _fetch_state_dict(lora, user_agent={}, allow_pickle=allow_pickle, **options)[0]


def factors_in(tensors: Mapping[str, torch.Tensor], prefix: str | None, model: Any) -> Lora:
    """Returns the factors of `model`'s linear layers, which must be all that `tensors` holds."""
    start = f"{prefix}." if prefix else ""
    _refuse([name for name in tensors if not name.startswith(start)], f"layers outside {prefix}")
    own = convert_unet_state_dict_to_peft({n.removeprefix(start): t for n, t in tensors.items()})
    found = {name: _PEFT_FACTOR.fullmatch(name) for name in own}
    _refuse_others([name for name, match in found.items() if not match])
    layers = sorted({match[1] for match in found.values() if match})
    modules = {name.removesuffix(".base_layer"): each for name, each in model.named_modules()}
    if unknown := [name for name in layers if name not in modules]:
        raise InputError(
            f"The LoRA has layers that {type(model).__name__} lacks: {spell_names(unknown)}. "
            "Pass a LoRA for this model."
        )
    others = [name for name in layers if not isinstance(modules[name], torch.nn.Linear)]
    _refuse(others, "layers that are not linear, such as convolutions")
    pairs = {n: (own.get(f"{n}.lora_A.weight"), own.get(f"{n}.lora_B.weight")) for n in layers}
    if halves := [name for name, (a, b) in pairs.items() if a is None or b is None]:
        raise InputError(f"The LoRA lacks a factor of {spell_names(halves)}. Restore its file.")
    return pairs


def require_plain(config: Mapping[str, Any]) -> None:
    """Refuses the settings of PEFT under which a layer computes more than x·W + (x·A)·B."""
    names = {name.rpartition(".")[2]: value for name, value in config.items()}
    variants = ("use_dora", "lora_bias", "alora_invocation_tokens", "arrow_config")
    unusual = [name for name in variants if names.get(name)]
    if names.get("init_lora_weights", True) not in _PLAIN_INITIALIZATIONS:
        unusual.append(f"init_lora_weights={names['init_lora_weights']}")
    _refuse(unusual, "settings of a variant of LoRA")


def _refuse_others(names: list[str]) -> None:
    _refuse(names, "tensors that are not low-rank factors, such as biases or DoRA's magnitudes")


def _refuse(names: list[str], what: str) -> None:
    if names:
        raise InputError(
            f"The LoRA has {what}, which the engines can't apply: {spell_names(names)}. {REMEDY}."
        )
