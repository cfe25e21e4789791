"""Finds the files that must be sent to a Ray node along with the user's kernel files."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trt_fuse.builder.common.child import Progress
from trt_fuse.builder.kernels.loading import load_kernels


def files_read_by(kernels: Sequence[Path], progress: Progress) -> list[Path]:
    """Runs the kernel files, and returns the files that they read from their own folders.

    Call it in a child process, because an audit hook can't be removed.
    """
    opened: list[Path] = []

    def note(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and not isinstance(arguments[0], int):
            opened.append(Path(os.fsdecode(arguments[0])))

    sys.addaudithook(note)
    known = set(sys.modules)
    load_kernels(kernels)
    imported = (getattr(sys.modules[name], "__file__", None) for name in set(sys.modules) - known)
    opened += map(Path, filter(None, imported))  # an import may open only the .pyc
    return [
        Path(os.path.normpath(path))
        for path in tuple(opened)
        if any(path.is_relative_to(file.parent) for file in kernels)
        and not path.is_relative_to(sys.prefix)  # a project's folder may hold its environment
        and path.suffix != ".pyc"
    ]
