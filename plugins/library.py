"""Finds the compiled libraries, and registers the plugins with TensorRT."""

from pathlib import Path
from typing import Any

from trt_fuse import plugins
from trt_fuse.errors import InputError

COMPILED_OP = "CompiledKernel"  # the plugin whose node carries its kernel; it has no spec
PLUGIN_NAMESPACE = "trt_fuse"
PLUGIN_VERSION = "1"


def library_path() -> Path:
    """The plugin library, for `trtexec --dynamicPlugins`, Polygraphy's `--plugins` or Triton."""
    return compiled_file("libtrt_fuse_plugins.so")


def compiled_file(name: str) -> Path:
    # In an editable install, the package spans the checkout and site-packages.
    for folder in plugins.__path__:
        if (path := Path(folder, name)).is_file():
            return path.resolve()
    raise InputError(f"{name} is missing from this installation. Install trt-fuse again.")


def register(trt: Any) -> None:
    """Adds the plugins to the registry of `trt`, the tensorrt or tensorrt_lean module.

    Calling it again, or after something else has loaded the library, does no harm.
    """
    registry = trt.get_plugin_registry()
    if _unregistered(registry):
        registry.load_library(str(library_path()))
    if missing := _unregistered(registry):
        raise InputError(
            f"TensorRT {trt.__version__} did not register {', '.join(missing)} from "
            f"{library_path()}. The plugins need TensorRT 10 or 11."
        )


def _unregistered(registry: Any) -> list[str]:
    from trt_fuse.plugins.ops import BY_PLUGIN  # not at the top, since it imports NumPy

    known = {(c.name, c.plugin_version, c.plugin_namespace) for c in registry.all_creators}
    ops = (*BY_PLUGIN, COMPILED_OP)
    return [op for op in ops if (op, PLUGIN_VERSION, PLUGIN_NAMESPACE) not in known]
