"""Lists what the installed trt-fuse offers its users, so that two versions can be compared."""

import contextlib
import dataclasses
import importlib
import inspect
import io
import re
import subprocess
import sys
import typing
from importlib.metadata import entry_points
from pathlib import Path
from unittest import mock

import trt_fuse

# None stands for all of a module's `__all__`.
MODULES = {
    "trt_fuse": None,
    "trt_fuse.graph_passes": None,
    "trt_fuse.models": None,
    "trt_fuse.plugins.host": ("Format", "Layer", "TensorSpec"),
}
TORCH_MODULES = {"trt_fuse.torch": None, "trt_fuse.models.transformer": None}
_UNDOCUMENTED = {
    "trt_fuse.Kernel.fingerprint",
    "trt_fuse.Kernel.program",
    "trt_fuse::_no_gradient",
    "trt_fuse::add_with_bias",
    "trt_fuse::swaps_add_bias",
    "trt_fuse::swaps_multiply",
}


def run_command(*words):
    """Runs `trt-fuse` in this process. Returns its exit status and what it printed."""
    (command,) = entry_points(group="console_scripts", name="trt-fuse")
    printed, status = io.StringIO(), 0
    with (
        mock.patch.object(sys, "argv", ["trt-fuse", *map(str, words)]),
        mock.patch("signal.signal"),
        contextlib.redirect_stdout(printed),
        contextlib.redirect_stderr(printed),
    ):
        try:
            command.load()()
        except SystemExit as stop:
            status = stop.code
    return status, printed.getvalue()


def commands(*words):
    """Maps each command to the flags that its help shows."""
    status, text = run_command(*words, "--help")
    assert status == 0, text
    options, _, listed = text.partition("\nOptions:")[2].partition("\nCommands:")
    spellings = re.findall(r"^  (-[\w-]+(?:(?:,| /) -[\w-]+)*)", options, re.MULTILINE)
    found = {" ".join(("trt-fuse", *words)): re.findall(r"-[\w-]+", " ".join(spellings))}
    for name in re.findall(r"^  ([\w-]+)", listed, re.MULTILINE):
        found |= commands(*words, name)
    return found


def names(modules):
    """Maps each dotted name, members included, to its parameters. None if it isn't called."""
    found = {}
    for path, listed in modules.items():
        module = importlib.import_module(path)
        for name in listed or module.__all__:
            found |= _described(f"{path}.{name}", getattr(module, name))
    return {name: each for name, each in found.items() if name not in _UNDOCUMENTED}


def returned_fields():
    """The attributes of the classes that users are handed, but never import."""
    build, engine = map(typing.get_type_hints, (trt_fuse.BuildResult, trt_fuse.Engine))
    classes = {
        "BuildResult.conversion": typing.get_args(build["conversion"])[0],
        "BuildResult.candidates": typing.get_args(build["candidates"])[0],
        "Engine.inputs": typing.get_args(engine["inputs"])[1],
    }
    return {name: _members(each) for name, each in classes.items()}


def torch_operators():
    import torch

    importlib.import_module("trt_fuse.torch")
    schemas = (s for s in torch._C._jit_get_all_schemas() if s.name.startswith("trt_fuse::"))
    return {
        schema.name: {
            "positional": [a.name for a in schema.arguments if not a.kwarg_only],
            "keywords": [a.name for a in schema.arguments],
            "required": [a.name for a in schema.arguments if not a.has_default_value()],
            "defaults": {
                a.name: repr(a.default_value) for a in schema.arguments if a.has_default_value()
            },
        }
        for schema in schemas
        if schema.name not in _UNDOCUMENTED
    }


def installed_files():
    command = [sys.executable, "-m", "trt_fuse.builder.polygraphy_plugins"]
    patterns = Path(subprocess.check_output(command, text=True).strip())
    headers = trt_fuse.plugin_path().parent / "include"
    return {
        "headers": sorted(str(p.relative_to(headers)) for p in headers.rglob("*.*")),
        "Polygraphy plugins": sorted(p.parent.name for p in patterns.glob("*/pattern.py")),
    }


def _described(name, value):
    if not inspect.isclass(value):
        return {name: _parameters(value) if callable(value) else None}
    found = {name: _parameters(value.__init__) if inspect.isfunction(value.__init__) else None}
    for member in _members(value):
        found |= _described(f"{name}.{member}", getattr(value, member, None))
    return found


def _members(cls):
    """Leaves out what it inherits from other libraries."""
    ours = [base for base in cls.__mro__ if base.__module__.startswith("trt_fuse")]
    members = {name for base in ours for name in (*vars(base), *inspect.get_annotations(base))}
    members |= set(getattr(cls, "__members__", ()))
    if dataclasses.is_dataclass(cls):
        members |= {field.name for field in dataclasses.fields(cls)}
    return sorted(name for name in members if name[0] != "_" or name in ("__enter__", "__exit__"))


def _parameters(function):
    every = inspect.signature(function).parameters.values()
    named = [p for p in every if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    plain = (str, int, float, type(None))
    return {
        "positional": [p.name for p in named if p.kind != p.KEYWORD_ONLY],
        "keywords": [p.name for p in named if p.kind != p.POSITIONAL_ONLY],
        "required": [p.name for p in named if p.default is p.empty],
        "defaults": {p.name: repr(p.default) for p in named if type(p.default) in plain},
    }
