"""Says whether the op can run on this machine's GPU."""

import numpy as np

from trt_fuse.errors import TrtFuseError
from trt_fuse.plugins import gpu
from trt_fuse.plugins.host import Layer, TensorSpec
from trt_fuse.plugins.ops.attention_8bit.spec import OLDEST_ARCH, SPEC


def obstacle() -> str | None:
    """Returns why the current GPU can't run the plugin. With no GPU, nothing speaks against it."""
    try:
        found = gpu.current_gpu()
    except gpu.GpuUnavailable:
        return None
    major, minor = found.compute_capability
    if 10 * major + minor < OLDEST_ARCH:
        return f"it needs sm_{OLDEST_ARCH} or newer, and {found.name} is sm_{major}{minor}"
    try:  # only the library knows what it was compiled for
        Layer(SPEC.plugin, {"rotation": "none"}, [TensorSpec((1, 1, 1, 2), np.dtype("f2"))] * 3)
    except TrtFuseError as error:
        return str(error).rstrip(".")
    return None
