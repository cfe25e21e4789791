"""Reads the cache's folder and size limit from the environment."""

import os
from pathlib import Path

from trt_fuse.builder.common.sizes import parse_size

SIZE_VARIABLE = "TRT_FUSE_CACHE_SIZE"

_DEFAULT_SIZE = "20GB"


def cache_folder() -> Path | None:
    """Returns the folder, or None if the user has no home. XDG ignores relative paths."""
    for base in (os.environ.get("XDG_CACHE_HOME", ""), os.path.expanduser("~/.cache")):  # noqa: PTH111
        if Path(base).is_absolute():
            return Path(base, "trt-fuse")
    return None


def size_cap() -> int:
    """Returns the cache's largest size, in bytes."""
    return parse_size(os.environ.get(SIZE_VARIABLE, "").strip() or _DEFAULT_SIZE, SIZE_VARIABLE)
