"""Spells the command that installs an optional dependency."""

import importlib.metadata
import importlib.util
import shlex
import sys


def install_command(extra: str) -> str:
    """Returns a shell command that installs the packages of `extra` for this interpreter.

    It never names trt-fuse itself: the project isn't on PyPI, so anyone could take that name.
    """
    declared = (line.partition(";") for line in importlib.metadata.requires("trt-fuse") or ())
    return pip_command(*(spec for spec, _, marker in declared if marker == f' extra == "{extra}"'))


def pip_command(*requirements: str) -> str:
    """Returns a shell command that installs `requirements` for this interpreter."""
    if importlib.util.find_spec("pip") is None:  # uv makes its environments without pip
        return shlex.join(["uv", "pip", "install", "--python", sys.executable, *requirements])
    return shlex.join([sys.executable, "-m", "pip", "install", *requirements])
