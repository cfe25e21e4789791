"""Reads and writes sizes in bytes."""

import re

from trt_fuse.errors import InputError

_PREFIXES = ("", "k", "M", "G", "T")
_SIZE = re.compile(r"(\d{1,20}(?:\.\d+)?) *(?:([kMGT])(i?))?B?", re.ASCII | re.IGNORECASE)


def parse_size(text: str, source: str) -> int:
    """Reads 500MB, 4G or 1.5TiB as a number of bytes. `source` names the option in errors."""
    if (size := _SIZE.fullmatch(text.strip())) is None:
        raise InputError(
            f"{source} is {text!r}, which is not a size. Write one as 500MB, 20GB or 1.5TiB."
        )
    number, prefix, binary = size.groups("")
    power = [known.upper() for known in _PREFIXES].index(prefix.upper())
    return round(float(number) * int((1024 if binary else 1000) ** power))


def spell_size(size: int) -> str:
    power = min((len(str(size)) - 1) // 3, len(_PREFIXES) - 1)
    return f"{size / 1000**power:.{1 if power else 0}f} {_PREFIXES[power]}B"
