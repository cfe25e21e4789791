"""The versions of the packages that affect an engine or a check."""

import importlib
import importlib.metadata

# By module, not by distribution: onnxruntime-gpu often stands in for onnxruntime.
_MODULES = ("onnx", "onnxruntime", "polygraphy")


def package_versions() -> dict[str, str]:
    others = {name: str(importlib.import_module(name).__version__) for name in _MODULES}
    return {"trt-fuse": importlib.metadata.version("trt-fuse"), **others}
