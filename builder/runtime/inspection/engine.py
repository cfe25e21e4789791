"""Describes an engine, from its record or else from the plan itself."""

import functools
import struct
from collections import Counter
from dataclasses import replace
from pathlib import Path

from trt_fuse.builder.artifacts.record import Record, read_record
from trt_fuse.builder.common.backends import RTX, Backend
from trt_fuse.builder.common.child import run_in_child
from trt_fuse.builder.common.profile import Profile
from trt_fuse.builder.runtime.engine import Engine
from trt_fuse.builder.runtime.inspection.result import Inspection, Tensor
from trt_fuse.builder.runtime.provenance import Provenance
from trt_fuse.builder.trt.load_backend import tensorrt_version
from trt_fuse.errors import InputError, TrtFuseError
from trt_fuse.plugins.gpu import current_gpu

# The start of a plan of TensorRT-RTX 1.x: its size, the version's four numbers, the magic again.
_RTX_HEADER = struct.Struct("<16xQ4B4s")


def inspect_engine(path: Path) -> Inspection:
    record = read_record(path)
    provenance = Provenance.of(path, record)
    backend = provenance.backend
    found = Inspection(
        kind="engine",
        path=str(path),
        bytes=path.stat().st_size,
        backend=backend.name,
        tensorrt_version=provenance.version or _version_in_header(path, backend),
        has_record=record is not None,
    )
    if record is not None:
        found = _with_record(found, record)
    try:
        if obstacle := backend.why_no_run():
            raise InputError(obstacle)
        if record is None:
            return _with_loaded_plan(found, path)
        version = run_in_child(functools.partial(tensorrt_version, backend))
        if causes := provenance.mismatches(current_gpu(), version):
            raise InputError("; ".join(causes))
    except TrtFuseError as error:
        return replace(found, runs_here=False, runs_here_reason=str(error))
    reason = f"this GPU and {backend.title} {version} suit it"
    if provenance.options.version_compatible:
        reason += ", if you allow its host code"
    return replace(found, runs_here=True, runs_here_reason=reason)


def _version_in_header(path: Path, backend: Backend) -> str | None:
    """Also refuses a plan that is not as long as its header says."""
    if backend is not RTX:
        return None
    with path.open("rb") as file:
        header = file.read(_RTX_HEADER.size)
    length, version = _RTX_HEADER.size, []
    if len(header) == length:
        length, *version, magic = _RTX_HEADER.unpack(header)
        if magic != RTX.plan_magic:  # a layout that we don't know
            return None
    if path.stat().st_size < length:
        raise InputError(f"{path} is truncated. Copy it or build it again.")
    return ".".join(map(str, version))


def _with_record(found: Inspection, record: Record) -> Inspection:
    def tensors(is_input: bool) -> list[Tensor] | None:
        side = [b for b in record.bindings if b.is_input == is_input]
        listed = [Tensor(b.name, b.dtype, [n if n >= 0 else None for n in b.shape]) for b in side]
        return listed if record.bindings else None  # the earliest records have no bindings

    return replace(
        found,
        built_on=record.gpu.name if record.gpu else None,
        inputs=tensors(True),
        outputs=tensors(False),
        profiles=record.profiles,
        precision=record.precision.precision if record.precision else None,
        options=record.options or None,
        fusions=dict(Counter(site.fusion for site in record.fusions.fused)),
        plugin_layers=len(record.plugin_layers),
        checks=record.checks,
        warnings=record.warnings,
    )


def _with_loaded_plan(found: Inspection, path: Path) -> Inspection:
    """Without a record, only TensorRT can say what a plan holds, and only on a GPU."""
    with Engine(path) as engine:
        profiles = [
            Profile(*({n: tuple(r[level]) for n, r in each.shapes.items()} for level in range(3)))
            for each in engine.profiles
        ]
        inputs = []
        for name, spec in engine.inputs.items():
            ends = [shapes[name] for profile in profiles for shapes in (profile.min, profile.max)]
            shape = [axis[0] if len(set(axis)) == 1 else None for axis in zip(*ends, strict=True)]
            inputs.append(Tensor(name, spec.dtype.name, shape))
        outputs = [Tensor(name, dtype.name, None) for name, dtype in engine.outputs.items()]
    found = replace(found, inputs=inputs, outputs=outputs, profiles=profiles)
    return replace(found, runs_here=True, runs_here_reason="it loads")
