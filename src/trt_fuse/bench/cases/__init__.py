"""The kernel benchmark's cases: one file for each op in plugins/ops/ops.txt, with its `CASES`."""

import importlib

from trt_fuse.bench.case import Baseline, Case
from trt_fuse.plugins.ops import SPECS

_MODULES = [importlib.import_module(f"{__name__}.{name}") for name in (*SPECS, "pointwise")]
# The memory-bound cases come first, since sustained arithmetic slows the GPU.
CASES: list[Case] = sorted(
    (case for module in _MODULES for case in module.CASES),
    key=lambda case: list(Baseline).index(case.baseline),
)
