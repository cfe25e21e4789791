"""Lets one shape option take several words, as Polygraphy's do."""

import os
import re
from collections.abc import Iterable

_OPTION = re.compile(r"--((min|opt|max)-shapes|profile)(?=$|=)")
# Looser than the shapes' own grammar, so that a mistyped shape is reported as one.
_NAME_AND_SIZES = re.compile(r"[^-].*[:=]\s*($|[\[(<]|-?\d|scalar)")
_ONLY_SIZES = re.compile(r"[-\d\s,;:xX\u00d7*\[\]()]+")
_MODEL_SUFFIXES = (".onnx", ".engine", ".plan")


def with_shapes_joined(words: Iterable[str]) -> list[str]:
    """Makes `--opt-shapes a:[1] b:[2]` one value. The parser would take `b:[2]` for a file."""
    joined: list[str] = []
    continues = False
    for word in words:
        if continues and _is_part_of_shapes(word):
            joined[-1] += f" {word}"
            continue
        is_value = bool(joined and _OPTION.fullmatch(joined[-1]))
        continues = is_value or bool(_OPTION.match(word) and "=" in word)
        joined.append(word)
    return joined


def _is_part_of_shapes(word: str) -> bool:
    if word == "--" or word.endswith(_MODEL_SUFFIXES) or os.path.isfile(word):  # noqa: PTH113
        return False
    return bool(_NAME_AND_SIZES.match(word) or _ONLY_SIZES.fullmatch(word))
