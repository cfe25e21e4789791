"""Reads and writes shapes as trtexec and Polygraphy spell them."""

import operator
import re
from collections.abc import Iterable, Mapping, Sequence

from trt_fuse.errors import InputError

Shape = tuple[int, ...]
Shapes = dict[str, Shape]
RequestedProfile = dict[str, Shapes]  # the "min", "opt" and "max" shapes, as far as they are given
ShapeSpec = str | Mapping[str, Sequence[int]]
ProfileSpec = str | Mapping[str, ShapeSpec | None]

LEVELS = ("min", "opt", "max")
MAX_DIM = 2**31 - 1

# The name is as short as it can be, and may hold colons, as TensorFlow's "input:0" does.
_ENTRY = re.compile(
    r"""
    (?P<name> '[^']+' | "[^"]+" | [^,\s][^,]*? ) \s* [:=] \s*
    (?P<dims> [\[(] \s* (?: -?\d+ (?: (?: \s* [,xX] \s* | \s+ ) -?\d+ )* \s* (?: , \s* )? )? [\])]
            | -?\d+ (?: (?: [xX*\u00d7] | \s+ [xX*\u00d7] \s+ ) -?\d+ )*
            | scalar )
    (?: [,;\s]+ | $ )
    """,
    re.VERBOSE | re.ASCII,
)
# Only "=" starts a level, so an input that is named "min" can be written as min:1x3.
_LEVEL = re.compile(r"(?:^|[\s,;])(min|opt|max)\s*=", re.IGNORECASE)


def parse_shapes(spec: ShapeSpec | None, flag: str) -> Shapes:
    """Reads "a:2x3,b:2", "a:[2,3] b:[2]" or a mapping. `flag` names the option in errors."""
    if spec is None:
        return {}
    shapes = _parse_text(spec, flag) if isinstance(spec, str) else _parse_mapping(spec, flag)
    for name, shape in shapes.items():
        if not all(0 <= size <= MAX_DIM for size in shape):
            raise InputError(
                f"{flag} gives {name!r} the shape {list(shape)}. "
                f"Each size must be a number from 0 to {MAX_DIM:,}."
            )
    return shapes


def parse_profile(spec: ProfileSpec, flag: str) -> RequestedProfile:
    """Reads "min=x:1x1 opt=x:1x8 max=x:1x64", where bare shapes are the opt ones, or a mapping."""
    if isinstance(spec, str):
        bare, *words = _LEVEL.split(spec)
        pairs = [*zip(map(str.lower, words[::2]), words[1::2], strict=True)]
        pairs += [("opt", bare)] * bool(bare.strip())
        if not pairs or len(dict(pairs)) < len(pairs) or not all(s.strip() for _, s in pairs):
            raise InputError(
                f"{flag}: cannot read {spec!r}. Give min, opt and max at most once each, as in "
                "'min=x:1x1 opt=x:1x128 max=x:1x512', and repeat the option for another profile."
            )
        spec = dict(pairs)
    if not isinstance(spec, Mapping) or not spec.keys() <= set(LEVELS):
        raise InputError(f'{flag} is {spec!r}. Each must map "min", "opt" and "max" to shapes.')
    return {level: parse_shapes(spec.get(level), f"{flag} {level}") for level in LEVELS}


def spell_shape(dims: Iterable[int | str | None]) -> str:
    return f"[{','.join('?' if dim is None else str(dim) for dim in dims)}]"


def spell_shapes(shapes: Mapping[str, Sequence[int | str]]) -> str:
    return ",".join(
        f"{name}:{'x'.join(map(str, shape)) or 'scalar'}" for name, shape in shapes.items()
    )


def _parse_text(text: str, flag: str) -> Shapes:
    shapes: Shapes = {}
    rest = text.replace("\N{NO-BREAK SPACE}", " ").strip()  # as pasted from a web page
    while rest:
        entry = _ENTRY.match(rest)
        if entry is None:
            raise InputError(
                f"{flag}: cannot read {rest!r}. Write shapes as sample:2x4x64x64,timestep:2 "
                "or as sample:[2,4,64,64],timestep:[2]."
            )
        name = entry["name"].strip("'\"")
        shape = tuple(map(int, re.findall(r"-?\d{1,30}", entry["dims"])))
        if shapes.setdefault(name, shape) != shape:
            raise InputError(f"{flag} gives {name!r} two different shapes. Keep one.")
        rest = rest[entry.end() :]
    return shapes


def _parse_mapping(spec: Mapping[str, Sequence[int]], flag: str) -> Shapes:
    try:
        return {name: tuple(map(operator.index, shape)) for name, shape in spec.items()}
    except (AttributeError, TypeError) as error:
        raise InputError(f"{flag} must map each input's name to a list of integers.") from error
