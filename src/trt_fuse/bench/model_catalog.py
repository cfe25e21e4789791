"""The models that `bench models` times. Reading the list imports no PyTorch."""

import importlib
from typing import TYPE_CHECKING, cast

if TYPE_CHECKING:
    from trt_fuse.bench.model_cases import ModelCase

# Each model's module, whose function of the same name makes the case.
MODELS = {
    "transformer": "model_cases",
    "unet": "model_cases",
    "sdxl": "model_cases",
    "vae": "model_cases",
    "flux": "dit_cases",
    "wan": "dit_cases",
}


def needs_diffusers(name: str) -> bool:
    return name != "transformer"


def make_case(name: str) -> "ModelCase":
    module = importlib.import_module(f"trt_fuse.bench.{MODELS[name]}")
    return cast("ModelCase", getattr(module, name)())
