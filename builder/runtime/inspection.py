"""Describes an engine or an ONNX model, with no need for a GPU: `trt-fuse inspect`."""

import functools
import os
import struct
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import onnx

from trt_fuse.builder.artifacts.record import CheckRecord, Record, plan_backend, read_record
from trt_fuse.builder.common.backends import RTX, Backend, select_backend
from trt_fuse.builder.common.child import run_in_child
from trt_fuse.builder.common.profile import Profile
from trt_fuse.builder.common.protos import plugin_nodes
from trt_fuse.builder.rewrite.fusions import apply_fusions
from trt_fuse.builder.runtime.engine import Engine
from trt_fuse.builder.runtime.provenance import Provenance
from trt_fuse.builder.trt.load_backend import tensorrt_version
from trt_fuse.errors import InputError, TrtFuseError
from trt_fuse.graph_passes import FUSIONS
from trt_fuse.graph_passes.io.external_data import byte_size, extent_of, is_external
from trt_fuse.graph_passes.io.model_io import Model, load_model
from trt_fuse.graph_passes.io.proto_walk import all_tensors
from trt_fuse.graph_passes.repairs.driver import repair_for_tensorrt
from trt_fuse.graph_passes.view import fusion_of
from trt_fuse.plugins.gpu import current_gpu

_ENGINE_SUFFIXES = (".engine", ".plan", ".trt")
_PRECISIONS = {"float64": "fp64", "float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}
# The start of a plan of TensorRT-RTX 1.x: its size, the version's four numbers, the magic again.
_RTX_HEADER = struct.Struct("<16xQ4B4s")


@dataclass(frozen=True)
class Tensor:
    name: str
    dtype: str
    shape: Sequence[int | str | None] | None  # a dynamic size is its name, or None


@dataclass(frozen=True, kw_only=True)
class Inspection:
    """The fields of `inspect --json`, in order. None is unknown, or doesn't apply to the kind."""

    format_version: int = 1
    kind: Literal["engine", "model"]
    path: str
    bytes: int
    external_data: Sequence[str] | None = None
    opset: int | None = None
    backend: str | None = None
    tensorrt_version: str | None = None
    built_on: str | None = None  # the GPU
    has_record: bool | None = None
    inputs: Sequence[Tensor] | None = None
    outputs: Sequence[Tensor] | None = None
    profiles: Sequence[Profile] | None = None
    precision: str | None = None
    options: Mapping[str, Any] | None = None
    fusions: Mapping[str, int] | None = None  # the number of sites of each
    possible_fusions: Mapping[str, int] | None = None  # the sites that `fuse` would add
    plugin_layers: int | None = None
    checks: Mapping[str, CheckRecord] | None = None
    warnings: Sequence[str] = field(default_factory=tuple)
    runs_here: bool | None = None
    runs_here_reason: str = ""


def inspect_file(path: Path) -> Inspection:
    """Raises InputError for a file that is damaged, or is neither an engine nor a model."""
    return _inspect_engine(path) if _is_engine(path) else _inspect_model(path)


def _is_engine(path: Path) -> bool:
    """Goes by the content. A file that only has an engine's name gets the error for an engine."""
    if not os.path.isfile(path):  # noqa: PTH113
        return False
    try:
        plan_backend(path)
    except InputError:
        if path.suffix in _ENGINE_SUFFIXES:
            raise
        return False
    return True


def _inspect_engine(path: Path) -> Inspection:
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


def _inspect_model(path: Path) -> Inspection:
    model = load_model(path)
    proto, graph = model.proto, model.proto.graph
    weights = {tensor.name for tensor in graph.initializer}
    inputs = [_tensor(value) for value in graph.input if value.name not in weights]
    files = {extent_of(t, model.folder).file for t in all_tensors(proto) if is_external(t)}
    found = Inspection(
        kind="model",
        path=str(path),
        bytes=sum(file.stat().st_size for file in (path, *files)),
        external_data=sorted(map(str, files)),
        opset=next((o.version for o in proto.opset_import if o.domain in ("", "ai.onnx")), None),
        inputs=inputs,
        outputs=[_tensor(value) for value in graph.output],
        precision=_main_precision(model, inputs),
    )
    try:
        _, report = apply_fusions(repair_for_tensorrt(model).model, FUSIONS, ())
        present = Counter(map(fusion_of, plugin_nodes(model)))
        possible = Counter(site.fusion for site in report.fused) - present
        found = replace(found, fusions=dict(present), possible_fusions=dict(possible))
    except InputError as error:  # its inputs and outputs are still worth showing
        return replace(found, runs_here=False, runs_here_reason=str(error))
    try:
        backend = select_backend("auto")
    except InputError as error:
        return replace(found, runs_here=False, runs_here_reason=str(error))
    if obstacle := backend.why_no_run():
        reason = f"{backend.title} can build engines here, but can't run them: {obstacle}"
        return replace(found, runs_here=False, runs_here_reason=reason)
    reason = (
        f"{backend.title} can build and run engines here. Only a build shows if it takes this one"
    )
    return replace(found, runs_here_reason=reason)


def _tensor(value: onnx.ValueInfoProto) -> Tensor:
    if not value.type.HasField("tensor_type"):
        kind = value.type.WhichOneof("value") or "unknown"
        return Tensor(value.name, kind.removesuffix("_type"), None)
    tensor = value.type.tensor_type
    shape = [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
        for dim in tensor.shape.dim
    ]
    return Tensor(
        value.name, _dtype_name(tensor.elem_type), shape if tensor.HasField("shape") else None
    )


def _dtype_name(code: int) -> str:
    if code == onnx.TensorProto.STRING:
        return "string"
    known = code in onnx.helper.get_all_tensor_dtypes()
    return str(onnx.helper.tensor_dtype_to_np_dtype(code).name) if known else "unknown"


def _main_precision(model: Model, inputs: Sequence[Tensor]) -> str | None:
    """The float type that holds the most bytes of weights or, with no weights, the inputs' type."""
    sizes = Counter(tensor.dtype for tensor in inputs)
    for tensor in all_tensors(model.proto):
        if (dtype := _dtype_name(tensor.data_type)) in _PRECISIONS and tensor.dims:
            sizes[dtype] += byte_size(tensor)
    return next((_PRECISIONS[name] for name, _ in sizes.most_common() if name in _PRECISIONS), None)
