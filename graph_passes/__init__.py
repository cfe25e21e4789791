"""Repairs ONNX models, fuses them into plugin nodes, and expands those again."""

import importlib
from typing import TYPE_CHECKING

from trt_fuse.graph_passes.report import Fused, Report, Skipped

__all__ = ["DOMAIN", "FUSIONS", "Fused", "Report", "Skipped", "expand", "fuse", "repair"]

if TYPE_CHECKING:
    from trt_fuse.graph_passes.expanding import expand
    from trt_fuse.graph_passes.fusing import FUSIONS, fuse
    from trt_fuse.graph_passes.ir.graph import DOMAIN
    from trt_fuse.graph_passes.repairs.driver import repair
else:
    # Imported on first use: a build from the cache has a report, and no use for onnx.
    _MODULES = {
        "DOMAIN": "ir.graph",
        "FUSIONS": "fusing",
        "expand": "expanding",
        "fuse": "fusing",
        "repair": "repairs.driver",
    }

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
