"""Imports TensorRT or TensorRT-RTX. One process can import only one of them."""

import importlib
import os
from typing import Any

from trt_fuse.builder.common.backends import RTX, Backend
from trt_fuse.builder.common.child import Progress
from trt_fuse.builder.trt.logger import logger_of
from trt_fuse.errors import InputError

_OLDEST_TENSORRT = 10


def import_tensorrt(backend: Backend) -> Any:
    """Imports the backend, points Polygraphy at it, and registers the plugins if it takes them."""
    is_rtx = backend.module == RTX.module
    os.environ["POLYGRAPHY_USE_TENSORRT_RTX"] = str(int(is_rtx))
    from polygraphy import config

    config.USE_TENSORRT_RTX = is_rtx  # a sitecustomize may have imported Polygraphy already
    try:
        trt = importlib.import_module(backend.module)
    except Exception as error:  # a missing shared library surfaces as several types
        raise InputError(
            f"{backend.title} is installed but can't be imported: {error}. "
            f"Install it again: {backend.install_command}"
        ) from None
    from polygraphy.backend.trt import util
    from polygraphy.logger import G_LOGGER

    G_LOGGER.colors = False
    G_LOGGER.module_severity = G_LOGGER.ERROR
    util.TRT_LOGGER = logger = logger_of(trt)  # TensorRT keeps one logger for the process
    if backend.takes_plugins:
        if int(trt.__version__.split(".")[0]) < _OLDEST_TENSORRT:
            raise InputError(
                f"TensorRT {trt.__version__} is too old: the plugins need {_OLDEST_TENSORRT} or "
                f"newer. Upgrade it: {backend.install_command}"
            )
        from trt_fuse.plugins.library import register

        register(trt)
    trt.init_libnvinfer_plugins(logger, "")  # the parser uses some, as for RoiAlign
    return trt


def tensorrt_version(backend: Backend, progress: Progress) -> str:
    return str(import_tensorrt(backend).__version__)
