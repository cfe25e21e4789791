"""Every build option, declared once with its default, its validation and its help.

The API's keywords, the commands' flags, the cache key and ENGINE.json all follow from
`BuildOptions`. To add an option, add a field there, and its type to one of the TypedDicts below it.
This module imports no onnx, because a build from the cache must not wait for that.
"""
# ruff: noqa: RUF009  # the helpers return dataclasses.field(...)

import dataclasses
import functools
import inspect
import math
import operator
import re
import typing
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ParamSpec, Self, TypedDict, TypeVar

from trt_fuse.builder.common.paths import StrPath, as_paths
from trt_fuse.builder.common.shapes import (
    ProfileSpec,
    RequestedProfile,
    Shapes,
    ShapeSpec,
    parse_profile,
    parse_shapes,
)
from trt_fuse.builder.common.sizes import parse_size
from trt_fuse.errors import InputError

P = ParamSpec("P")
T = TypeVar("T")

DEFAULT_BUILDS = 8


@dataclass(frozen=True)
class Option:
    """How one option is validated, and how it appears on the command line."""

    # Takes the value and the flag to name in errors. It must accept its own result.
    read: Callable[[Any, str], Any]
    help: str
    metavar: str | None = None
    flag_type: Any = str
    flag: str = ""  # by default --the-name, or --no-the-name if it is on by default
    is_list: bool = False  # a repeated flag's values are joined with commas
    # False if the value itself can't change the engine. Files and shapes count by their content.
    is_setting: bool = True


def _option(default: object, *arguments: Any, **keywords: Any) -> Any:
    return dataclasses.field(default=default, metadata={Option: Option(*arguments, **keywords)})


def _switch(default: bool, help: str, is_setting: bool = True) -> Any:
    return _option(default, lambda on, _: bool(on), help, flag_type=bool, is_setting=is_setting)


def _path(help: str, metavar: str | None = None) -> Any:
    def read(path: StrPath | None, flag: str) -> Path | None:
        return None if path is None else Path(path)

    return _option(None, read, help, metavar, Path, is_setting=False)


def _shapes(help: str) -> Any:
    return _option(None, parse_shapes, help, "SHAPES", is_list=True, is_setting=False)


def _read_profiles(
    profiles: ProfileSpec | Iterable[ProfileSpec] | None, flag: str
) -> tuple[RequestedProfile, ...]:
    specs = [profiles] if isinstance(profiles, str | Mapping) else profiles or ()
    return tuple(parse_profile(spec, flag) for spec in specs)


def _read_fusions(fusions: str | Iterable[str] | None, flag: str) -> tuple[str, ...]:
    """Which names exist depends on the kernels, so `select_fusions` refuses unknown ones."""
    if fusions is None:  # only `check` has a meaning for it
        raise InputError(f"{flag} is None. Pass auto, all, none, or the names of fusions.")
    names = fusions.split(",") if isinstance(fusions, str) else fusions
    return tuple(sorted({name.strip() for name in names}))


def _read_outputs(outputs: str | Iterable[str] | None, flag: str) -> tuple[str, ...] | None:
    if outputs is None:
        return None
    if isinstance(outputs, str):
        outputs = filter(None, map(str.strip, outputs.split(",")))
    if not (names := set(outputs)):
        raise InputError(f"{flag} names no output. Name some, or leave it out to keep all.")
    return tuple(sorted(names))


def _read_max_builds(builds: int, flag: str) -> int:
    if operator.index(builds) < 2:
        raise InputError(
            f"{flag} is {builds}, and a comparison takes 2 or more. "
            "For one build, pass --fusions all or none."
        )
    return int(builds)


def _read_precision(precision: str | None, flag: str) -> str | None:
    if precision not in (None, "fp16", "bf16", "fp8"):
        raise InputError(
            f"There is no precision {precision!r}. Pass fp16 or bf16, or fp8, or leave it out "
            "to keep the model's own types."
        )
    return precision


def _read_lora_rank(rank: int | None, flag: str) -> int | None:
    if rank is not None and operator.index(rank) < 1:
        raise InputError(f"{flag} is {rank}. Pass 1 or more, or leave it out for no LoRA.")
    return None if rank is None else int(rank)


def _read_patterns(patterns: str | Iterable[str] | None, flag: str) -> tuple[str, ...] | None:
    if patterns is None:
        return None
    # A comma in braces is part of a regular expression's count, as in \d{1,2}.
    given = re.split(r",(?!\d*\})", patterns) if isinstance(patterns, str) else patterns
    if not (distinct := set(filter(None, map(str.strip, given)))):
        raise InputError(f"{flag} names no layer. Name some, or leave it out.")
    return tuple(sorted(distinct))


def _read_tolerance(bound: float | None, flag: str) -> float | None:
    if bound is not None and not 0 <= bound < math.inf:
        raise InputError(f"{flag} is {bound}. Pass a finite number, 0 or more.")
    return None if bound is None else float(bound)


def _read_error_limit(limit: float | None, flag: str) -> float | None:
    if limit is not None and not 0 <= limit < 1:
        raise InputError(f"{flag} is {limit}. Pass a share from 0 to under 1, such as 0.05 for 5%.")
    return None if limit is None else float(limit)


def _read_workspace(size: int | str | None, flag: str) -> int | None:
    if isinstance(size, str):
        if re.fullmatch(r"[\d.]*[1-9][\d.]*", number := size.strip()):  # trtexec reads it as MiB
            raise InputError(f"{flag} is {number}, with no unit. Write {number}MiB or {number}B.")
        size = parse_size(size, flag)
    if size is not None and not 0 < operator.index(size) < 2**63:
        raise InputError(f"{flag} is {size} bytes, which is out of range. Write a size like 4GB.")
    return None if size is None else int(size)


def _read_level(level: int | None, flag: str) -> int | None:
    if level not in (None, *range(6)):
        raise InputError(f"{flag} is {level!r}. Pass a number from 0 to 5.")
    return None if level is None else int(level)


def _read_capabilities(given: object, flag: str) -> tuple[int, ...]:
    """Reads 8.9, 89, sm_89 or (8, 9), or several of them, as sorted SM numbers."""
    match given:
        case None:
            return ()
        case str():
            items = given.replace(",", " ").split() or [given]
        case (int(major), int(minor)) if minor < 10:
            items = [f"{major}.{minor}"]
        case Iterable():
            return tuple(sorted({sm for each in given for sm in _read_capabilities(each, flag)}))
        case _:
            items = [str(given)]
    numbers = set()
    for item in items:
        found = re.fullmatch(r"(?:sm_?|compute_)?([1-9]\d?)\.?(\d)", item.lower(), re.ASCII)
        if found is None:
            raise InputError(f"{flag} is {item!r}. Write one as 8.9, 89 or sm_89.")
        numbers.add(int(found[1] + found[2]))
    return tuple(sorted(numbers))


@dataclass(frozen=True, kw_only=True)
class BuildOptions:
    """Validated options. Each field takes any spelling that the API does, and holds one."""

    min_shapes: Shapes = _shapes("The smallest shapes, if not the opt.")
    opt_shapes: Shapes = _shapes("The usual shapes: x:2x4x64x64,t:2 or x:[2,4,64,64],t:[2].")
    max_shapes: Shapes = _shapes("The largest shapes, if not the opt.")
    profiles: tuple[RequestedProfile, ...] = _option(
        None,
        _read_profiles,
        "An optimization profile, in place of the three options above: min=x:1x1 opt=x:1x128 "
        "max=x:1x512. Bare shapes mean opt. Repeat it for more profiles.",
        "PROFILE",
        list[str],
        flag="--profile",
        is_setting=False,
    )
    backend: str = _option(
        "auto",
        lambda name, _: name,
        "Which TensorRT builds.",
        "auto|tensorrt|rtx",
        is_setting=False,
    )
    fusions: tuple[str, ...] = _option(
        "auto",
        _read_fusions,
        "The fusions. auto, the default, keeps those that prove faster.",
        "auto|all|none|a,b",
        is_list=True,
    )
    max_builds: int = _option(
        DEFAULT_BUILDS,
        _read_max_builds,
        "How many engines --fusions auto may build, the stock one included.",
        flag_type=int,
    )
    precision: str | None = _option(
        None, _read_precision, "Convert the model before fusing it.", "fp16|bf16|fp8"
    )
    outputs: tuple[str, ...] | None = _option(
        None, _read_outputs, "Keep only these of the model's outputs.", "a,b", is_list=True
    )
    lora_rank: int | None = _option(
        None, _read_lora_rank, "Take LoRAs up to this rank as inputs of the engine.", "N", int
    )
    lora_layers: tuple[str, ...] | None = _option(
        None,
        _read_patterns,
        "The linear layers that take a LoRA, such as q_proj,mlp.*",
        "a,b",
        is_list=True,
    )
    workspace: int | None = _option(
        None, _read_workspace, "The most scratch memory that a layer may use, such as 4GB.", "SIZE"
    )
    optimization_level: int | None = _option(
        None, _read_level, "How long TensorRT searches for tactics, if not 3.", "0..5", int
    )
    weight_streaming: bool = _switch(False, "Let the engine keep weights in host memory.")
    hardware_compatible: bool = _switch(False, "Build an engine for any GPU from Ampere on.")
    version_compatible: bool = _switch(False, "Build an engine that later TensorRT versions load.")
    refittable: bool = _switch(False, "Build an engine whose weights can be replaced.")
    compute_capability: tuple[int, ...] = _option(
        None,
        _read_capabilities,
        "The GPUs to build for with --backend rtx, such as 8.9 or 86,89.",
        "SM",
        is_list=True,
    )
    timing_cache: Path | None = _path("Reuse the tactic timings in this file, and add to them.")
    triton_repo: Path | None = _path("Also add each engine to this Triton model repository.", "DIR")
    check: bool = _switch(True, "Skip all three checks.")
    full_check: bool = _switch(False, "Check at the full shapes, however long that takes.")
    inputs: Path | None = _path("Your own inputs (.npz or Polygraphy JSON).")
    rtol: float | None = _option(
        None, _read_tolerance, "Relative tolerance, if not the type's own.", flag_type=float
    )
    atol: float | None = _option(
        None, _read_tolerance, "Absolute tolerance, if not rtol times the scale.", flag_type=float
    )
    error_limit: float | None = _option(
        None,
        _read_error_limit,
        "The relative L2 error over which a site of attention_8bit stays exact, if not 0.05.",
        flag_type=float,
    )
    cache: bool = _switch(True, "Neither read nor fill the cache.", is_setting=False)
    kernels: tuple[Path, ...] = _option(
        (),
        lambda files, _: tuple(as_paths(files)),
        "A Python file of your own kernels. Repeat it for more.",
        "FILE",
        list[Path],
        is_setting=False,
    )

    def __post_init__(self) -> None:
        for name, option in OPTIONS.items():
            object.__setattr__(self, name, option.read(getattr(self, name), option.flag))
        if self.profiles and (self.min_shapes or self.opt_shapes or self.max_shapes):
            raise InputError(
                "--profile replaces --min-shapes, --opt-shapes and --max-shapes, so they can't "
                "be combined. Write those shapes as another --profile 'min=... opt=... max=...'."
            )
        if self.lora_layers and not self.lora_rank:
            raise InputError("--lora-layers needs --lora-rank, the highest rank to take.")

    @classmethod
    def of(cls, keywords: Mapping[str, Any]) -> Self:
        """Validates the keywords of an entry point."""
        return cls(**keywords)

    @property
    def requested_profiles(self) -> tuple[RequestedProfile, ...]:
        """The shapes that the user gave for each profile. Empty if there are none."""
        shapes = {"min": self.min_shapes, "opt": self.opt_shapes, "max": self.max_shapes}
        return (shapes,) if any(shapes.values()) else self.profiles

    @property
    def input_files(self) -> list[Path]:
        """The files that the options name and that no output may overwrite."""
        return [*self.kernels, *filter(None, [self.inputs])]

    def settings(self) -> dict[str, Any]:
        """Returns the options that go into the cache key and ENGINE.json, as JSON values."""
        values = {name: getattr(self, name) for name, each in OPTIONS.items() if each.is_setting}
        return {name: list(v) if isinstance(v, tuple) else v for name, v in values.items()}


def _declared(field: dataclasses.Field[Any]) -> Option:
    option: Option = field.metadata[Option]
    flag = f"--{'no-' * (field.default is True)}{field.name.replace('_', '-')}"
    return dataclasses.replace(option, flag=option.flag or flag)


OPTIONS = {field.name: _declared(field) for field in dataclasses.fields(BuildOptions)}
DEFAULTS: dict[str, Any] = {field.name: field.default for field in dataclasses.fields(BuildOptions)}


# Which entry point takes which option, and the types that callers may pass. Type checkers and
# editors can't derive these from the fields above, so a test compares the two.


class _CommonKeywords(TypedDict, total=False):
    fusions: str | Iterable[str] | None
    precision: str | None
    full_check: bool
    lora_rank: int | None
    lora_layers: str | Iterable[str] | None
    rtol: float | None
    atol: float | None
    error_limit: float | None
    cache: bool
    kernels: Iterable[StrPath]


class CheckKeywords(_CommonKeywords, total=False):
    min_shapes: ShapeSpec | None
    opt_shapes: ShapeSpec | None
    max_shapes: ShapeSpec | None
    profiles: Iterable[ProfileSpec] | None
    outputs: str | Iterable[str] | None
    inputs: StrPath | None


class FuseKeywords(CheckKeywords, total=False):
    check: bool


class _EngineKeywords(_CommonKeywords, total=False):
    backend: str
    check: bool
    workspace: int | str | None
    optimization_level: int | None
    weight_streaming: bool
    hardware_compatible: bool
    version_compatible: bool
    refittable: bool
    compute_capability: str | float | Iterable[str | float] | None


class BenchKeywords(CheckKeywords, _EngineKeywords, total=False):
    pass


class PipelineKeywords(_EngineKeywords, total=False):
    max_builds: int
    timing_cache: StrPath | None
    triton_repo: StrPath | None


class BuildKeywords(CheckKeywords, PipelineKeywords, total=False):
    pass


def takes_options(**defaults: Any) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Makes a function's `**keywords: Unpack[...]` act as if each keyword were written out.

    `help` and `inspect.signature` show them, an unknown one raises TypeError, and the function
    gets them all. `defaults` replace those of `BuildOptions`.
    """

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        own = inspect.signature(function, eval_str=True)
        *named, keywords = own.parameters.values()
        types = typing.get_type_hints(typing.get_args(keywords.annotation)[0])
        values = {name: value for name, value in (DEFAULTS | defaults).items() if name in types}
        added = [
            inspect.Parameter(name, keywords.KEYWORD_ONLY, default=value, annotation=types[name])
            for name, value in values.items()
        ]
        signature = own.replace(parameters=[*named, *added])

        @functools.wraps(function)
        def with_options(*args: Any, **kwargs: Any) -> T:
            if unknown := kwargs.keys() - signature.parameters.keys():
                raise TypeError(
                    f"{function.__name__}() got an unexpected keyword argument {min(unknown)!r}"
                )
            return function(*args, **(values | kwargs))

        vars(with_options)["__signature__"] = signature
        return with_options

    return decorate
