"""Describes the software and the GPU for the cache key, without importing the packages."""

import ctypes
import functools
import hashlib
import importlib.util
import os
import platform
from collections.abc import Collection
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from trt_fuse.builder.cache.manifest import JSON
from trt_fuse.builder.common.backends import Backend, find_gpu
from trt_fuse.builder.common.paths import file_digest
from trt_fuse.plugins import library

_PACKAGES = (
    "ml-dtypes",
    "numpy",
    "nvidia-cuda-nvrtc",
    "nvidia-cuda-runtime",
    "onnx",
    "onnx-graphsurgeon",
    "onnxruntime",
    "onnxruntime-gpu",
    "polygraphy",
    "trt-fuse",
)
_CODE_PACKAGES = ("builder", "graph_passes", "plugins")
# NVRTC is given some of the CUDA source, and ops.txt decides which fusions exist.
_CODE_SUFFIXES = (".py", ".cu", ".cuh", ".h", ".txt")


def machine(backend: Backend) -> dict[str, JSON]:
    driver = _driver_version()
    gpu = find_gpu() if driver else "none"
    return {
        "backend": backend.name,
        # It holds the version where TensorRT was not installed from PyPI.
        "backend_module": _module_digest(backend.module),
        "versions": _versions(backend),
        "plugin_library": file_digest(library.library_path()),
        "cpu": platform.machine(),
        "gpu": None if isinstance(gpu, str) else [gpu.name, *gpu.compute_capability],
        "cuda_driver": driver,
        "tf32_override": os.environ.get("NVIDIA_TF32_OVERRIDE"),
    }


def code_on_disk(suffixes: Collection[str] = _CODE_SUFFIXES) -> str:
    """A digest of trt-fuse's source. In a checkout, the version stays as the code changes."""
    digest = hashlib.sha256()
    for package in _CODE_PACKAGES:
        spec = importlib.util.find_spec(f"trt_fuse.{package}")
        folders = map(Path, spec.submodule_search_locations or ()) if spec else ()
        files = {
            f"{package}/{path.relative_to(folder)}": path
            for folder in folders
            for path in folder.rglob("*")
            if path.suffix in suffixes and path.is_file()
        }
        for name, path in sorted(files.items()):
            digest.update(f"{name}\0{file_digest(path)}\0".encode(errors="surrogateescape"))
    return digest.hexdigest()


@functools.cache
def running_code() -> str:
    """The digest at the first call. A process keeps its imported code even if the files change."""
    return code_on_disk()


def _versions(backend: Backend) -> dict[str, JSON]:
    wheels = [
        f"{backend.module.replace('_', '-')}{cuda}{part}"
        for cuda in ("", "-cu12", "-cu13")
        for part in ("", "-bindings", "-libs")
    ]
    versions: dict[str, JSON] = {}
    for name in (*_PACKAGES, *wheels):
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def _module_digest(name: str) -> str | None:
    spec = importlib.util.find_spec(name)
    return file_digest(Path(spec.origin)) if spec and spec.origin else None


def _driver_version() -> int | None:
    """Asks libcuda directly, so that a machine with no driver needn't import cuda.core."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    version = ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(version))
    return version.value
