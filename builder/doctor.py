"""Finds out what is installed, what will run, and what to install."""

import ctypes
import functools
import platform

from trt_fuse.builder.common.backends import BACKENDS, Backend, find_gpu, select_backend
from trt_fuse.builder.common.child import run_in_child
from trt_fuse.builder.common.versions import package_versions
from trt_fuse.builder.trt.load_backend import tensorrt_version
from trt_fuse.errors import TrtFuseError
from trt_fuse.plugins.gpu import Gpu, require_driver
from trt_fuse.plugins.jit import nvrtc
from trt_fuse.plugins.library import library_path


def doctor() -> dict[str, str]:
    """Maps each part of the installation to its state, in words for a person to read."""
    versions = package_versions()
    gpu = find_gpu()
    no_sites = gpu if isinstance(gpu, str) else None
    try:
        library = str(library_path())
        ctypes.CDLL(library)
    except (TrtFuseError, OSError) as error:
        library, no_sites = str(error), "the plugin library doesn't load"
    findings = {
        "trt-fuse": f"{versions.pop('trt-fuse')} on Python {platform.python_version()}",
        "packages": ", ".join(f"{name} {version}" for name, version in versions.items()),
        "GPU": gpu if isinstance(gpu, str) else _spell_gpu(gpu),
        "plugin library": library,
        "NVRTC": _nvrtc_version(),
    }
    faults = {}
    for backend in BACKENDS.values():
        try:
            findings[backend.title] = _installed_version(backend)
        except TrtFuseError as error:
            findings[backend.title] = str(error)
            faults[backend] = f"{backend.title} doesn't load"
    try:
        chosen = select_backend("auto")
        no_build, no_engine = faults.get(chosen), faults.get(chosen) or chosen.why_no_run()
        ops = "the plugins" if chosen.takes_plugins else "each fused op in standard layers"
        builds = f"will run, on {chosen.title}, with {ops}"
    except TrtFuseError:
        builds, no_build, no_engine = "", *["no backend can build here"] * 2
    return findings | {
        "build": _will_it_run(no_build, builds),
        "graph check": _will_it_run(None),
        "sites check": _will_it_run(no_sites),
        "engine check": _will_it_run(no_engine),
    }


def _spell_gpu(gpu: Gpu) -> str:
    major, minor = gpu.compute_capability
    cuda = ".".join(map(str, require_driver()))
    return f"{gpu.name}, sm_{major}{minor}, with a driver for CUDA {cuda}"


def _nvrtc_version() -> str:
    try:
        return nvrtc.version()
    except TrtFuseError as error:
        return str(error)


def _installed_version(backend: Backend) -> str:
    if not backend.is_installed():
        return f"not installed: {backend.install_command}"
    return run_in_child(functools.partial(tensorrt_version, backend))


def _will_it_run(obstacle: str | None, otherwise: str = "will run") -> str:
    return f"won't run: {obstacle}" if obstacle else otherwise
