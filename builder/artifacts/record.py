"""ENGINE.json: how an engine was built and checked."""

import dataclasses
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trt_fuse.builder.common.backends import BACKENDS, Backend, find_gpu
from trt_fuse.builder.common.candidates import Candidate, choose, latency_of
from trt_fuse.builder.common.paths import file_digest, record_path
from trt_fuse.builder.common.profile import Profile
from trt_fuse.builder.common.results import BuildResult
from trt_fuse.builder.common.typed_json import from_json
from trt_fuse.builder.common.versions import package_versions
from trt_fuse.builder.options import OPTIONS, BuildOptions
from trt_fuse.builder.trt.build_plan import Binding, PlanInfo
from trt_fuse.errors import InputError, on_os_error
from trt_fuse.graph_passes.lora.layout import Layout
from trt_fuse.graph_passes.report import Conversion, Fused, LossySite, Repair, Skipped
from trt_fuse.plugins.gpu import Gpu

FORMAT_VERSION = 1


@dataclass(frozen=True)
class FusionsRecord:
    enabled: tuple[str, ...]
    fused: tuple[Fused, ...] = ()
    skipped: tuple[Skipped, ...] = ()
    lossy: tuple[LossySite, ...] = ()


@dataclass(frozen=True)
class CandidateRecord:
    fusions: tuple[str, ...]
    chosen: bool
    latency_ms: float | None
    reference_ms: float | None
    speedup: float | None
    failure: str | None


@dataclass(frozen=True)
class CheckRecord:
    status: str
    detail: str


@dataclass(frozen=True, kw_only=True)
class Record:
    """The fields of ENGINE.json, in order. A new one needs a default, since old files lack it."""

    format_version: int
    engine_sha256: str
    backend: str
    versions: dict[str, str] = field(default_factory=dict)
    gpu: Gpu | None = None
    profile: Profile  # the first of `profiles`
    profiles: tuple[Profile, ...] = ()
    bindings: tuple[Binding, ...] = ()
    outputs: tuple[str, ...] | None = None  # None if the engine has all of the model's
    options: dict[str, Any] = field(default_factory=dict)
    repairs: tuple[Repair, ...] = ()
    fusions: FusionsRecord
    precision: Conversion | None = None
    lora: Layout | None = None
    candidates: tuple[CandidateRecord, ...] = ()
    plugin_layers: tuple[str, ...] = ()
    checks: dict[str, CheckRecord] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()
    cache: str = "miss"

    def __post_init__(self) -> None:
        object.__setattr__(self, "profiles", self.profiles or (self.profile,))

    @property
    def build_options(self) -> BuildOptions:
        """The options that shaped the engine. Those that the record lacks have their defaults."""
        known = {name for name, option in OPTIONS.items() if option.is_setting}
        return BuildOptions.of({k: v for k, v in self.options.items() if k in known})

    def to_text(self) -> str:
        return json.dumps(dataclasses.asdict(self), indent=2) + "\n"


def new_record(
    result: BuildResult,
    built: PlanInfo,
    options: BuildOptions,
    profiles: Sequence[Profile],
    fusions: Sequence[str],
) -> Record:
    """Describes the plan at `result.engine`, which this machine has just built."""
    gpu = find_gpu()
    return Record(
        format_version=FORMAT_VERSION,
        engine_sha256=file_digest(result.engine),
        backend=result.backend,
        versions=package_versions() | {BACKENDS[result.backend].module: built.tensorrt_version},
        gpu=None if isinstance(gpu, str) else gpu,
        profile=profiles[0],
        profiles=tuple(profiles),
        bindings=tuple(built.bindings),
        outputs=options.outputs,
        options=options.settings(),
        repairs=result.repairs,
        fusions=FusionsRecord(
            tuple(fusions), result.report.fused, result.report.skipped, result.report.lossy
        ),
        precision=result.conversion,
        candidates=tuple(_candidate_record(c, result.candidates) for c in result.candidates),
        plugin_layers=result.plugin_layers,
        checks={check.name: CheckRecord(check.status, check.detail) for check in result.checks},
        warnings=result.warnings,
    )


def _candidate_record(candidate: Candidate, candidates: Sequence[Candidate]) -> CandidateRecord:
    return CandidateRecord(
        fusions=candidate.fusions,
        chosen=candidate == choose(candidates),
        latency_ms=latency_of(candidate, candidates),
        reference_ms=candidate.reference_ms,
        speedup=None if candidate.failure else candidate.speedup,
        failure=candidate.failure,
    )


def plan_backend(engine: Path) -> Backend:
    """Returns the backend that built a plan, going by the plan's first bytes."""
    with on_os_error(f"Cannot read {engine}", "Check the path."), engine.open("rb") as plan:
        magic = plan.read(4)
    backend = next((b for b in BACKENDS.values() if b.plan_magic == magic), None)
    if backend is None:
        raise InputError(f"{engine} is not a TensorRT engine. Pass one from `trt-fuse build`.")
    return backend


def read_record(engine: Path) -> Record | None:
    """Returns the engine's record, or None if it has none. Refuses one that doesn't match it."""
    plan_backend(engine)
    path = record_path(engine)
    if not os.path.exists(path):  # noqa: PTH110
        return None
    remedy = "Build the engine again, or delete that file and pass the shapes."
    try:
        fields = json.loads(path.read_bytes())
        if fields["format_version"] > FORMAT_VERSION:
            raise InputError(
                f"{path} has format version {fields['format_version']}, and this trt-fuse reads "
                f"up to {FORMAT_VERSION}. Upgrade trt-fuse."
            )
        if fields["engine_sha256"] != file_digest(engine):
            raise InputError(
                f"{engine} is damaged, or is not the engine that {path} describes. {remedy}"
            )
        record = from_json(Record, fields)
        _validate(record)
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise InputError(f"{path} is not a readable record of a build. {remedy}") from error
    return record


def _validate(record: Record) -> None:
    """Raises ValueError for values that have the right types, but that no build writes."""
    levels = [s for p in (record.profile, *record.profiles) for s in (p.min, p.opt, p.max)]
    ranks = [{name: len(shape) for name, shape in shapes.items()} for shapes in levels]
    if record.backend not in BACKENDS or any(each != ranks[0] for each in ranks):
        raise ValueError("an unknown backend, or profiles for different inputs")
    precision = record.precision.precision if record.precision else None
    try:
        for shapes in levels:
            dataclasses.replace(record.build_options, precision=precision, opt_shapes=shapes)
    except InputError as error:
        raise ValueError(str(error)) from error
