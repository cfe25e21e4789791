"""ENGINE.json: how an engine was built and checked."""

import dataclasses
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trt_fuse.builder.cache.manifest import file_digest
from trt_fuse.builder.common.backends import BACKENDS, Backend, find_gpu
from trt_fuse.builder.common.candidates import Candidate, choose, latency_of
from trt_fuse.builder.common.paths import record_path
from trt_fuse.builder.common.profile import Profile
from trt_fuse.builder.common.shapes import parse_shapes
from trt_fuse.builder.common.versions import package_versions
from trt_fuse.builder.selection.trials import Selection
from trt_fuse.builder.trt.build_plan import Binding
from trt_fuse.errors import InputError
from trt_fuse.graph_passes.precision.formats import FORMATS

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Origin:
    """What `check` needs to know about an engine. None is unknown."""

    backend: Backend
    fusions: list[str] | None = None
    profile: Profile | None = None
    bindings: list[Binding] | None = None
    precision: str | None = None
    out_of_range: tuple[str, ...] = ()
    outputs: tuple[str, ...] | None = None  # of the model, if the engine was not to have all


def record_text(
    backend: Backend, outcome: Selection, outputs: Sequence[str] | None, warnings: Sequence[str]
) -> str:
    made = outcome.made
    prepared, built, conversion = made.prepared, made.built, made.prepared.converted.conversion
    gpu = find_gpu()
    sites = prepared.report.to_dict()
    record = {
        "format_version": FORMAT_VERSION,
        "engine_sha256": file_digest(made.plan),
        "backend": backend.name,
        "versions": package_versions() | {backend.module: built.tensorrt_version},
        "gpu": None if isinstance(gpu, str) else dataclasses.asdict(gpu),
        "profile": dataclasses.asdict(prepared.profile),
        "bindings": [dataclasses.asdict(binding) for binding in built.bindings],
        "outputs": outputs,
        "repairs": [dataclasses.asdict(repair) for repair in prepared.repairs],
        "fusions": {
            "enabled": list(prepared.fusions),
            "fused": sites["fused"],
            "skipped": sites["skipped"],
        },
        "precision": conversion and dataclasses.asdict(conversion),
        "candidates": candidate_records(outcome.candidates),
        "plugin_layers": built.plugin_layers,
        "checks": {c.name: {"status": c.status, "detail": c.detail} for c in made.checks},
        "warnings": warnings,
    }
    return json.dumps(record, indent=2) + "\n"


def candidate_records(candidates: Sequence[Candidate]) -> list[dict[str, Any]]:
    return [
        {
            "fusions": list(candidate.fusions),
            "chosen": candidate == choose(candidates),
            "latency_ms": latency_of(candidate, candidates),
            "reference_ms": candidate.reference_ms,
            "speedup": None if candidate.failure else candidate.speedup,
            "failure": candidate.failure,
        }
        for candidate in candidates
    ]


def read_origin(engine: Path) -> Origin:
    """Reads the engine's record or, where it has none, only its first bytes."""
    try:
        with engine.open("rb") as plan:
            magic = plan.read(4)
    except OSError as error:
        raise InputError(f"Cannot read {engine}: {error.strerror}. Check the path.") from error
    backend = next((b for b in BACKENDS.values() if b.plan_magic == magic), None)
    if backend is None:
        raise InputError(f"{engine} is not a TensorRT engine. Pass one from `trt-fuse build`.")
    path = record_path(engine)
    if not os.path.exists(path):  # noqa: PTH110
        return Origin(backend)
    remedy = "Build the engine again, or delete that file and pass the shapes."
    try:
        record = json.loads(path.read_bytes())
        if record["format_version"] > FORMAT_VERSION:
            raise InputError(
                f"{path} has format version {record['format_version']}, and this trt-fuse reads "
                f"up to {FORMAT_VERSION}. Upgrade trt-fuse."
            )
        if record["engine_sha256"] != file_digest(engine):
            raise InputError(
                f"{engine} is damaged, or is not the engine that {path} describes. {remedy}"
            )
        profile = profile_in(record, str(path))
        fusions = [str(name) for name in record["fusions"]["enabled"]]
        origin = Origin(BACKENDS[record["backend"]], fusions, profile, bindings_in(record) or None)
        if outputs := record.get("outputs"):
            origin = dataclasses.replace(origin, outputs=tuple(map(str, outputs)))
        if (conversion := record.get("precision")) is None:
            return origin
        return dataclasses.replace(
            origin,
            precision=FORMATS[conversion["precision"]].name,
            out_of_range=tuple(map(str, conversion["out_of_range"])),
        )
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise InputError(f"{path} is not a readable record of a build. {remedy}") from error


def profile_in(record: Mapping[str, Any], source: str = "The record") -> Profile:
    low, usual, high = (
        parse_shapes(record["profile"][level], source) for level in ("min", "opt", "max")
    )
    if not low.keys() == usual.keys() == high.keys():
        raise ValueError("the profile's levels name different inputs")
    return Profile(low, usual, high)


def bindings_in(record: Mapping[str, Any]) -> list[Binding]:
    return [_binding(entry) for entry in record.get("bindings", ())]


def _binding(entry: Mapping[str, Any]) -> Binding:
    return Binding(
        str(entry["name"]),
        bool(entry["is_input"]),
        str(entry["dtype"]),
        [int(size) for size in entry["shape"]],
        bool(entry["is_shape_tensor"]),
    )
