"""Finds the GPU that the plugins would run on."""

from dataclasses import dataclass

from trt_fuse.errors import InputError

OLDEST_COMPUTE_CAPABILITY = (7, 5)
_OLDEST_DRIVER = (13, 0)  # the CUDA version of the runtime that the plugin library holds
_NO_GPU = "no NVIDIA GPU with a CUDA 13 driver was found"


class GpuUnavailable(InputError):
    """There is no GPU that the plugins can run on."""


@dataclass(frozen=True)
class Gpu:
    name: str
    compute_capability: tuple[int, int]


def require_driver() -> tuple[int, int]:
    """Returns the newest CUDA version that the driver supports, or raises GpuUnavailable.

    An older driver still lists its GPUs, and fails only when a kernel is launched.
    """
    from cuda.bindings import driver

    try:
        failed, number = driver.cuDriverGetVersion()
    except Exception as error:  # a missing driver surfaces as several unrelated types
        raise GpuUnavailable(_NO_GPU) from error
    if int(failed) or not number:
        raise GpuUnavailable(_NO_GPU)
    major, minor = number // 1000, number % 1000 // 10
    if (major, minor) < _OLDEST_DRIVER:
        raise GpuUnavailable(
            f"the NVIDIA driver is too old: it supports CUDA {major}.{minor}, and trt-fuse needs "
            "CUDA 13 (install driver 580 or newer)"
        )
    return major, minor


def current_gpu() -> Gpu:
    """Makes the current CUDA device ready for use, or raises GpuUnavailable with the reason."""
    require_driver()
    from cuda.core import Device

    try:
        device = Device()
        device.set_current()
    except Exception as error:  # a missing driver surfaces as several unrelated types
        raise GpuUnavailable(_NO_GPU) from error
    major, minor = device.compute_capability
    if (major, minor) < OLDEST_COMPUTE_CAPABILITY:
        raise GpuUnavailable(f"{device.name} is sm_{major}{minor}; the plugins need sm_75 or newer")
    return Gpu(device.name, (major, minor))
