"""The built-in fusions: `FUSION` of `fusions/NAME.py`, for each op in plugins/ops/ops.txt.

Where two compute the same tensor, the earlier in that list wins, unless the later supersedes it.
"""

import importlib

from trt_fuse.graph_passes.fusions.base import Fusion
from trt_fuse.plugins.ops import SPECS

_FUSIONS: list[Fusion] = [importlib.import_module(f"{__package__}.{name}").FUSION for name in SPECS]

ALL = tuple(fusion for fusion in _FUSIONS if not SPECS[fusion.name].opt_in)
OPT_IN = tuple(fusion for fusion in _FUSIONS if SPECS[fusion.name].opt_in)
