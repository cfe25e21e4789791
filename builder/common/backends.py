"""The two TensorRT distributions that can build an engine, and all that differs between them."""

import importlib.util
from dataclasses import dataclass

from trt_fuse.errors import InputError
from trt_fuse.install import install_command
from trt_fuse.plugins.gpu import Gpu, GpuUnavailable, current_gpu

FIRST_SM_WITH_FP8 = 89


@dataclass(frozen=True)
class Backend:
    """What one TensorRT distribution can do."""

    name: str  # also the extra that installs it
    title: str
    module: str
    plan_magic: bytes
    takes_plugins: bool
    builds_without_gpu: bool
    loads_in_triton: bool = True
    refused_gpus: tuple[tuple[int, int], ...] = ()  # compute capabilities
    has_lean_runtime: bool = True  # which a version-compatible plan embeds
    # The SM numbers that it can be asked to build for. Unless it is asked, such a backend makes
    # every plan hardware-compatible.
    targets: tuple[int, ...] = ()

    @property
    def install_command(self) -> str:
        return install_command(self.name)

    @property
    def compares_engines(self) -> bool:
        """Whether timing is worthwhile. Without plugins, fusing doesn't change the layers."""
        return self.takes_plugins

    def is_installed(self) -> bool:
        spec = importlib.util.find_spec(self.module)
        return spec is not None and spec.origin is not None  # a bare folder has no origin

    def why_no_build(self) -> str | None:
        if not self.is_installed():
            return f"{self.title} is not installed ({self.install_command})"
        gpu = None if self.builds_without_gpu else find_gpu()
        return f"{self.title} builds only on a GPU, and {gpu}" if isinstance(gpu, str) else None

    def why_no_run(self) -> str | None:
        gpu = find_gpu()
        if isinstance(gpu, str):
            return gpu
        if gpu.compute_capability in self.refused_gpus:
            return f"{self.title} won't load a plan on {gpu.name}"
        return self.why_no_build()


TENSORRT = Backend(
    "tensorrt", "TensorRT", "tensorrt", b"ftrt", takes_plugins=True, builds_without_gpu=False
)
# TensorRT-RTX aborts the process once a user's plugin is created, and doesn't run on Hopper.
RTX = Backend(
    "rtx",
    "TensorRT-RTX",
    "tensorrt_rtx",
    b"vtrt",
    takes_plugins=False,
    builds_without_gpu=True,
    loads_in_triton=False,
    refused_gpus=((9, 0),),
    has_lean_runtime=False,
    targets=(75, 80, 86, 89, 120, 121),
)
BACKENDS = {backend.name: backend for backend in (TENSORRT, RTX)}  # in order of preference


def select_backend(name: str) -> Backend:
    """Returns the named backend, or for "auto" the best one that can build here."""
    if name != "auto" and name not in BACKENDS:
        raise InputError(f"There is no backend named {name!r}. Pass auto, {' or '.join(BACKENDS)}.")
    obstacles = []
    for backend in BACKENDS.values() if name == "auto" else [BACKENDS[name]]:
        obstacle = backend.why_no_build()
        if obstacle is None:
            return backend
        obstacles.append(obstacle)
    raise InputError(
        f"Cannot build an engine: {'; '.join(obstacles)}. `trt-fuse doctor` shows what will run."
    )


def find_gpu() -> Gpu | str:
    """Returns the GPU, or the reason that there is none."""
    try:
        return current_gpu()
    except GpuUnavailable as error:
        return str(error)


def has_fp8(gpu: Gpu) -> bool:
    return gpu.compute_capability >= divmod(FIRST_SM_WITH_FP8, 10)
