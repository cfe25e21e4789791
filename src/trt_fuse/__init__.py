"""Fused TensorRT plugins, the ONNX passes that use them, and a checked engine builder."""

import importlib
from pathlib import Path
from typing import TYPE_CHECKING

from trt_fuse.errors import InputError, TrtFuseError

__all__ = [
    "BuildResult",
    "Check",
    "CheckError",
    "CheckResult",
    "Engine",
    "FuseResult",
    "InputError",
    "Kernel",
    "TrtFuseError",
    "build",
    "build_all",
    "build_pipeline",
    "check",
    "doctor",
    "expand",
    "fuse",
    "plugin_path",
    "use_engines",
]


def plugin_path() -> Path:
    """The plugin library, for trtexec, Polygraphy, Triton or a program of your own to load."""
    from trt_fuse.plugins.library import library_path

    return library_path()


if TYPE_CHECKING:
    from trt_fuse.builder.api import build, build_all, check, expand, fuse
    from trt_fuse.builder.common.check_result import Check, CheckError
    from trt_fuse.builder.common.results import BuildResult, CheckResult, FuseResult
    from trt_fuse.builder.doctor import doctor
    from trt_fuse.builder.kernels.kernel import Kernel
    from trt_fuse.builder.runtime.engine import Engine
    from trt_fuse.models.diffusion.build import build_pipeline
    from trt_fuse.models.diffusion.swap import use_engines
else:
    # Imported on first use, so that loading the plugins doesn't wait for onnx and Polygraphy.
    _MODULES = {
        "builder.api": ("build", "build_all", "check", "expand", "fuse"),
        "builder.common.check_result": ("Check", "CheckError"),
        "builder.doctor": ("doctor",),
        "builder.common.results": ("BuildResult", "CheckResult", "FuseResult"),
        "builder.runtime.engine": ("Engine",),
        "builder.kernels.kernel": ("Kernel",),
        "models.diffusion.build": ("build_pipeline",),
        "models.diffusion.swap": ("use_engines",),
    }

    def __getattr__(name: str) -> object:
        for module, names in _MODULES.items():
            if name in names:
                return getattr(importlib.import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
