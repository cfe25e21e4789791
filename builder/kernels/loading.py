"""Finds kernels in the files that a user names, and in installed packages."""

from __future__ import annotations

import hashlib
import sys
from collections.abc import Iterable, Iterator
from importlib import metadata
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from trt_fuse.builder.common.paths import StrPath, as_paths
from trt_fuse.builder.kernels.user_code import read_file, running_user_code
from trt_fuse.errors import InputError

if TYPE_CHECKING:
    from trt_fuse.builder.kernels.kernel import Kernel

ENTRY_POINT_GROUP = "trt_fuse.kernels"


def load_kernels(files: Iterable[StrPath] = ()) -> tuple[Kernel, ...]:
    """Returns the kernels of the files, then the installed ones. Earlier ones win a site."""
    distinct = {path.resolve(): path for path in as_paths(files)}.values()
    found = [kernel for path in distinct for kernel in _from_file(path)]
    by_name: dict[str, Kernel] = {}
    for kernel in (*found, *_installed()):
        first = by_name.setdefault(kernel.name, kernel)
        if first.place != kernel.place or first.fingerprint != kernel.fingerprint:
            raise InputError(
                f"Two kernels are named {kernel.name!r}: at {first.place} and at {kernel.place}. "
                "Rename one, or leave it out."
            )
    return tuple(by_name.values())


def _from_file(path: Path) -> list[Kernel]:
    if path.suffix in (".cu", ".cuh"):
        raise InputError(
            f"{path} is CUDA source. Pass the Python file that makes a trt_fuse.Kernel of it."
        )
    content, file = read_file(path), str(path.absolute())
    module = ModuleType(f"trt_fuse_kernels_{hashlib.sha256(bytes(path.absolute())).hexdigest()}")
    module.__file__ = file
    sys.modules[module.__name__] = module  # dataclasses look their module up
    # Compiled afresh: a .pyc goes stale if the file is edited within a second.
    with running_user_code(f"Cannot load the kernels of {path}"):
        exec(compile(content, file, "exec", dont_inherit=True), vars(module))
    if kernels := _kernels_in(module):
        return kernels
    raise InputError(f"{path} has no kernel. Assign a trt_fuse.Kernel to a global variable.")


def _installed() -> Iterator[Kernel]:
    for entry in sorted(metadata.entry_points(group=ENTRY_POINT_GROUP), key=lambda e: e.name):
        package = entry.dist.name if entry.dist else "its package"
        subject = f"Cannot load the entry point '{entry.name} = {entry.value}' of {package}"
        remedy = f"Correct or uninstall {package}."
        with running_user_code(subject, remedy):
            kernels = _kernels_in(entry.load())
        if not kernels:
            raise InputError(
                f"{subject}: it is no trt_fuse.Kernel, nor a list or module of them. {remedy}"
            )
        yield from kernels


def _kernels_in(holder: object) -> list[Kernel]:
    from trt_fuse.builder.kernels.kernel import Kernel  # and so onnx, only if there are any

    values = vars(holder).values() if isinstance(holder, ModuleType) else [holder]
    groups = (value if isinstance(value, list | tuple) else [value] for value in values)
    return [item for group in groups for item in group if isinstance(item, Kernel)]
