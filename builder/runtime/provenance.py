"""Says where a plan was built, and why it may not load on this machine."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from trt_fuse.builder.artifacts.record import Record, plan_backend, read_record
from trt_fuse.builder.common.backends import TENSORRT, Backend
from trt_fuse.builder.options import BuildOptions
from trt_fuse.builder.trt.config import AMPERE
from trt_fuse.errors import InputError
from trt_fuse.graph_passes.lora.layout import Layout
from trt_fuse.plugins.gpu import Gpu


@dataclass(frozen=True)
class Provenance:
    """What built a plan. Without the plan's record, only `backend` is known."""

    plan: Path
    backend: Backend
    version: str | None = None
    gpu: Gpu | None = None
    options: BuildOptions = field(default_factory=BuildOptions)
    has_record: bool = False
    lora: Layout | None = None

    @classmethod
    def of(cls, plan: Path, record: Record | None) -> "Provenance":
        backend = plan_backend(plan)
        if record is None:
            return cls(plan, backend)
        version = record.versions.get(backend.module)
        options = record.build_options
        return cls(plan, backend, version, record.gpu, options, has_record=True, lora=record.lora)

    def require_runs_on(self, gpu: Gpu) -> None:
        if gpu.compute_capability in self.backend.refused_gpus:
            raise InputError(
                f"{self.plan} was built by {self.backend.title}, which doesn't run on "
                f"{_spell(gpu)}. Build it again with --backend {TENSORRT.name}."
            )

    def require_trusted(self, allow_host_code: bool) -> None:
        if self.options.version_compatible and not allow_host_code:
            raise InputError(
                f"{self.plan} is version-compatible, so loading it runs code that it holds on the "
                "CPU. If you trust it, pass allow_host_code=True, or --allow-host-code."
            )

    def mismatches(self, gpu: Gpu, version: str) -> list[str]:
        """Lists how this GPU and this version of the backend differ from what the plan needs."""
        causes = []
        if self.version is not None and not self._loads_in(self.version, version):
            causes.append(
                f"it was built by {self.backend.title} {self.version}, and this is {version}"
            )
        if needed := self._gpus_needed_instead_of(gpu):
            causes.append(f"it was built for {needed}, and this is {_spell(gpu)}")
        return causes

    def refusal(self, gpu: Gpu, version: str) -> InputError:
        """Explains a plan that TensorRT has refused. Only TensorRT knows which ones it takes."""
        if causes := self.mismatches(gpu, version):
            return InputError(
                f"Cannot load {self.plan}: {'; '.join(causes)}. Build it again on this machine."
            )
        return InputError(
            f"{self.backend.title} {version} won't load {self.plan} on {_spell(gpu)}; its log has "
            "the cause. Free some GPU memory, or build the engine again on this machine. A "
            "version-compatible engine also needs allow_host_code=True, or --allow-host-code."
        )

    def _loads_in(self, built: str, installed: str) -> bool:
        if not self.options.version_compatible:
            return built == installed
        old, new = ([int(part) for part in re.findall(r"\d+", v)] for v in (built, installed))
        return old <= new

    def _gpus_needed_instead_of(self, gpu: Gpu) -> str | None:
        major, minor = gpu.compute_capability
        if targets := self.options.compute_capability:
            return None if 10 * major + minor in targets else ", ".join(f"sm_{t}" for t in targets)
        if self.options.hardware_compatible or self.backend.targets:
            return "Ampere and later" if gpu.compute_capability < AMPERE else None
        if self.gpu and self.gpu.compute_capability != gpu.compute_capability:
            return _spell(self.gpu)
        return None


def read_provenance(plan: Path) -> Provenance:
    return Provenance.of(plan, read_record(plan))


def _spell(gpu: Gpu) -> str:
    major, minor = gpu.compute_capability
    return f"{gpu.name} (sm_{major}{minor})"
