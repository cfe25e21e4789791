"""Runs lines of Python in a process of their own, on TensorRT's real lean runtimes, 10 and 11."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from trt_fuse.plugins.library import library_path

_FOLDER = os.environ.get("TRT_FUSE_LEAN_RUNTIMES")
_RUNTIMES = sorted(Path(_FOLDER).iterdir()) if _FOLDER else []
_MISSING = pytest.param(None, marks=pytest.mark.skip("scripts/test installs the lean runtimes"))

each = pytest.mark.parametrize("runtime", _RUNTIMES or [_MISSING], ids=lambda p: p and p.name)

IMPORT = "import tensorrt_lean as trt; registry = trt.get_plugin_registry()"
DLOPEN = "import ctypes; ctypes.CDLL(LIBRARY)"
LOAD = "handle = registry.load_library(LIBRARY)"


def run(runtime, *steps, **variables):
    """Returns what the steps assign to `result`, and what was written to stderr."""
    lines = [f"LIBRARY = {str(library_path())!r}", *steps, "import json; print(json.dumps(result))"]
    search_path = os.pathsep.join(filter(None, [str(runtime), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": search_path, **variables}
    done = subprocess.run(
        [sys.executable, "-c", "\n".join(lines)], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout), done.stderr
