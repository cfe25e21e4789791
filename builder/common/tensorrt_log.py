"""Rewrites TensorRT's log messages for a user: no assertions, source locations or noise."""

import logging
import re
from collections.abc import Iterable

LOGGER = logging.getLogger("trt_fuse.tensorrt")  # gets the whole log, at DEBUG

_NOISE = re.compile(
    "|".join(
        [
            # TensorRT-RTX builds with no GPU, and says so all through the build.
            r"cudaError (35|100)\b|CUDA driver version is insufficient|no CUDA-capable device",
            r"Unable to determine GPU memory usage",
            # Nothing to act on.
            r"Make sure (input|output) .* has Int64 binding",
            r"UINT8 data .* is being converted to INT32",
            r"only on DLA",
            r"[Bb]uild (was )?cancell?ed",  # by us, after a rehearsal
            r"logger passed into .* differs",
            r"Attribute \S+ not found in plugin node",  # it then has its default
            r"terminate called",
            # Repeats of another message.
            r"is unused or used only at compile-time",
            r"While parsing node number|--- (Begin|End) node ---|Invalid Node - ",
        ]
    )
)
# In order. An assertion's own explanation, where it has one, is what remains of it.
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"\s*\bIn (function \S+|\S+( \S+)? at \S+:\d+)", ""),
        (r"\[[\w.]+\.(cpp|h|hpp|cu)::[^\]]*\]|\S*\.(cpp|h|hpp|cu):\d+:?", ""),
        (r"^\s*(ERROR:|what\(\):|Exception occurred in - .*)?\s*(\[\d+\]|\d+:)?", ""),
        (r"^.*?Error Code \d+: [\w ]+ \((.*)\)\s*$", r"\1"),
        (r'^(Assertion failed: )?.*&& "([^"]*)"[\s)]*$', r"\2"),
        (r"Assertion failed: .*?(?<![: ]): ", ""),
        (r"Assertion failed.*|Assertion .*? failed\.?|^false$", ""),
        (r"Error Code: \d+: |Condition '.*?' violated: .*?\.(\s|$)|Instruction: .*", ""),
        (r"(Please set|Set the|For UINT8 quantization, the) k[A-Z]\w+.*DLA.*", ""),
        (r"[^.]*(?<!\S)DLA(?![\w/:-])[^.]*\.?", ""),
        (r"\bI\w+Layer (?=\S+:)", ""),
        (r"(?<!\S)(node_of_)?(\S+: )\2", r"\2"),
    ]
]


def plain(message: str) -> str:
    """Returns what `message` tells a user, on one line. That may be nothing."""
    parts = []
    for line in message.splitlines():
        if not _NOISE.search(line):
            for pattern, replacement in _REWRITES:
                line = pattern.sub(replacement, line)
            parts.append(" ".join(line.split()))
    return " ".join(dict.fromkeys(filter(None, parts))).rstrip(".! ")


def plain_messages(messages: Iterable[str]) -> list[str]:
    """Returns each message that tells a user something, once."""
    return list(dict.fromkeys(filter(None, map(plain, messages))))
