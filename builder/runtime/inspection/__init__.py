"""Describes an engine or an ONNX model, with no need for a GPU: `trt-fuse inspect`."""

import os
from pathlib import Path

from trt_fuse.builder.artifacts.record import plan_backend
from trt_fuse.builder.runtime.inspection.engine import inspect_engine
from trt_fuse.builder.runtime.inspection.model import inspect_model
from trt_fuse.builder.runtime.inspection.result import Inspection
from trt_fuse.errors import InputError

_ENGINE_SUFFIXES = (".engine", ".plan", ".trt")


def inspect_file(path: Path) -> Inspection:
    """Raises InputError for a file that is damaged, or is neither an engine nor a model."""
    return inspect_engine(path) if _is_engine(path) else inspect_model(path)


def _is_engine(path: Path) -> bool:
    """Goes by the content. A file that only has an engine's name gets the error for an engine."""
    if not os.path.isfile(path):  # noqa: PTH113
        return False
    try:
        plan_backend(path)
    except InputError:
        if path.suffix in _ENGINE_SUFFIXES:
            raise
        return False
    return True
