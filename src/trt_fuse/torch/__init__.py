"""The plugins as PyTorch operators. Importing this registers `torch.ops.trt_fuse.*`."""

import importlib.util

from trt_fuse.install import install_command

if importlib.util.find_spec("torch") is None:
    raise ModuleNotFoundError(
        f"trt_fuse.torch needs PyTorch: {install_command('torch')}", name="torch"
    )

from trt_fuse.torch import ops  # noqa: F401 (it registers the operators)
from trt_fuse.torch.compiled import make_operator
from trt_fuse.torch.swaps import use_plugins

__all__ = ["make_operator", "use_plugins"]
