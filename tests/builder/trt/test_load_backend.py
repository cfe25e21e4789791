"""Polygraphy chooses its TensorRT once in a process, so nothing may choose before a job does."""

import dataclasses
import functools
import subprocess
import sys

import pytest

from trt_fuse.builder.common.backends import RTX
from trt_fuse.builder.common.child import run_in_child
from trt_fuse.builder.trt.load_backend import tensorrt_version

IMPORT_EVERYTHING = """
import importlib, pathlib, sys, trt_fuse, trt_fuse.cli.commands
from trt_fuse.builder import trt as trt
[getattr(trt_fuse, name) for name in trt_fuse.__all__]
for path in pathlib.Path(trt.__file__).parent.glob("[a-z]*.py"):
    importlib.import_module(f"{trt.__name__}.{path.stem}")
print([name for name in sys.modules if name.startswith(("polygraphy", "tensorrt"))])
"""


def test_importing_the_api_and_the_jobs_imports_no_polygraphy_and_no_tensorrt():
    assert subprocess.check_output([sys.executable, "-c", IMPORT_EVERYTHING], text=True) == "[]\n"


@pytest.mark.rtx
def test_the_backends_module_decides_though_polygraphy_was_imported_first(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("import polygraphy")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("POLYGRAPHY_USE_TENSORRT_RTX", "0")
    backend = dataclasses.replace(RTX, refused_gpus=())
    assert run_in_child(functools.partial(tensorrt_version, backend)).startswith("1.")
