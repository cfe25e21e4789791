"""Where the cache lies and how large it may grow, as the environment says."""

import os
import re
from pathlib import Path

from trt_fuse.errors import InputError

SIZE_VARIABLE = "TRT_FUSE_CACHE_SIZE"

_DEFAULT_SIZE = "20GB"
_PREFIXES = ("", "k", "M", "G", "T")
_SIZE = re.compile(r"(\d{1,20}(?:\.\d+)?) *(?:([kMGT])(i?))?B?", re.ASCII | re.IGNORECASE)


def cache_folder() -> Path | None:
    """None for a user who has no home. The XDG specification has a relative path ignored."""
    for base in (os.environ.get("XDG_CACHE_HOME", ""), os.path.expanduser("~/.cache")):  # noqa: PTH111
        if Path(base).is_absolute():
            return Path(base, "trt-fuse")
    return None


def size_cap() -> int:
    """In bytes."""
    text = os.environ.get(SIZE_VARIABLE, "").strip() or _DEFAULT_SIZE
    if (size := _SIZE.fullmatch(text)) is None:
        raise InputError(
            f"{SIZE_VARIABLE} is {text!r}, which is not a size. Write one as 500MB, 20GB or 1.5TiB."
        )
    number, prefix, binary = size.groups("")
    power = [known.upper() for known in _PREFIXES].index(prefix.upper())
    return round(float(number) * int((1024 if binary else 1000) ** power))


def spell_size(size: int) -> str:
    power = min((len(str(size)) - 1) // 3, len(_PREFIXES) - 1)
    return f"{size / 1000**power:.{1 if power else 0}f} {_PREFIXES[power]}B"
