"""One file for each op in plugins/ops/ops.txt. Importing a file registers its operators."""

import importlib

from trt_fuse.plugins.ops import SPECS

for _name in SPECS:
    importlib.import_module(f"{__name__}.{_name}")
