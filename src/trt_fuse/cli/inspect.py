"""`trt-fuse inspect`: describes an engine or a model."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from trt_fuse.builder.common.backends import BACKENDS
from trt_fuse.builder.common.shapes import spell_shape
from trt_fuse.builder.common.sizes import spell_size
from trt_fuse.builder.options import OPTIONS, BuildOptions
from trt_fuse.cli.summary import show_table

if TYPE_CHECKING:
    from trt_fuse.builder.runtime.inspection.result import Inspection

Rows = Iterator[tuple[str, str]]


def inspect(
    file: Annotated[Path, typer.Argument(metavar="ENGINE|MODEL", help="An engine or a model.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")] = False,
) -> None:
    """Describe an engine or a model. Says whether it can run here, and needs no GPU."""
    from trt_fuse.builder.runtime.inspection import inspect_file

    found = inspect_file(file)
    if as_json:
        print(json.dumps(dataclasses.asdict(found), indent=2))
    else:
        show_table((label, _printable(text)) for label, text in _rows(found))


def _rows(found: Inspection) -> Rows:
    yield found.kind.title(), f"{found.path} ({spell_size(found.bytes)})"
    yield from _origin(found)
    for label, tensors in (("Input", found.inputs), ("Output", found.outputs)):
        for tensor in tensors or ():
            shape = "" if tensor.shape is None else f" {spell_shape(tensor.shape)}"
            yield label, f"{tensor.name}: {tensor.dtype}{shape}"
    for index, profile in enumerate(found.profiles or ()):
        yield f"Profile {index}", str(profile)
    if found.precision or found.has_record:
        yield "Precision", found.precision.upper() if found.precision else "the model's own types"
    if flags := " ".join(_flags(found.options or {})):
        yield "Options", flags
    if found.fusions is not None:
        yield "Fused", _counted(found.fusions)
    if found.possible_fusions is not None:
        yield "Can be fused", _counted(found.possible_fusions)
    if found.plugin_layers is not None:
        yield "Plugin layers", str(found.plugin_layers)
    for name, check in (found.checks or {}).items():
        yield f"{_printable(name.title())} check", f"{check.status}: {check.detail}"
    for warning in found.warnings:
        yield "Warning", warning
    answer = {True: "yes", False: "no", None: "not known"}[found.runs_here]
    yield "Runs here", f"{answer}: {found.runs_here_reason}"


def _origin(found: Inspection) -> Rows:
    if found.opset is not None:
        yield "Opset", str(found.opset)
    if files := found.external_data:
        yield "External data", files[0] + f" and {len(files) - 1} more" * (len(files) > 1)
    if found.backend is not None:
        version = f" {found.tensorrt_version}" if found.tensorrt_version else ""
        gpu = f", on {found.built_on}" if found.built_on else ""
        yield "Built by", f"{BACKENDS[found.backend].title}{version}{gpu}"
    if found.has_record is False:
        unknown = "how it was built and checked"
        if found.inputs is None:
            unknown = f"its inputs, outputs and profiles, or {unknown}"
        yield "Record", f"none. Without {found.path}.json, nothing here tells {unknown}"


def _flags(options: Mapping[str, object]) -> Iterator[str]:
    """Yields the flags of `build` for the options that aren't at their defaults."""
    for name, default in BuildOptions().settings().items():
        value = options.get(name, default)
        if value == default:
            continue
        if isinstance(value, list):
            value = ",".join(map(str, value))
        elif OPTIONS[name].metavar == "SIZE":
            value = f"{value}B"
        yield OPTIONS[name].flag if isinstance(value, bool) else f"{OPTIONS[name].flag} {value}"


def _counted(sites: Mapping[str, int]) -> str:
    return ", ".join(f"{count} {name}" for name, count in sites.items()) or "nothing"


def _printable(text: str) -> str:
    """The names come from the file, and could hold line breaks or a terminal's escape codes."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
