"""One file for each op in plugins/ops/ops.txt, with its `CASES` for the shared tests."""

import importlib

from trt_fuse.plugins.ops import SPECS

# By plugin name.
OP_CASES = {
    spec.plugin: importlib.import_module(f"{__name__}.{name}").CASES for name, spec in SPECS.items()
}


def rows(table):
    """Joins one table of every op. Each row starts with the plugin's name."""
    return [(op, *row) for op, cases in OP_CASES.items() for row in getattr(cases, table)]
