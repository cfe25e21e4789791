"""Where a plan was built, and so why it won't load here."""

import json
import os
from dataclasses import dataclass
from pathlib import Path

from trt_fuse.builder.artifacts.record import plan_backend, read_record
from trt_fuse.builder.common.backends import TENSORRT, Backend
from trt_fuse.builder.common.paths import record_path
from trt_fuse.errors import InputError
from trt_fuse.plugins.gpu import Gpu


@dataclass(frozen=True)
class Provenance:
    """None is unknown."""

    plan: Path
    backend: Backend
    version: str | None = None
    gpu: Gpu | None = None

    def require_runs_on(self, gpu: Gpu) -> None:
        if gpu.compute_capability in self.backend.refused_gpus:
            raise InputError(
                f"{self.plan} was built by {self.backend.title}, which doesn't run on "
                f"{_spell(gpu)}. Build it again with --backend {TENSORRT.name}."
            )

    def refusal(self, gpu: Gpu, version: str) -> InputError:
        """Explains a plan that TensorRT has refused. Only TensorRT knows which ones it takes."""
        title, causes = self.backend.title, []
        if self.version not in (None, version):
            causes.append(f"it was built by {title} {self.version}, and this is {version}")
        # A plan that builds without a GPU isn't tied to the one that happened to be there.
        built_for = None if self.backend.builds_without_gpu else self.gpu
        if built_for and built_for.compute_capability != gpu.compute_capability:
            causes.append(f"it was built for {_spell(built_for)}, and this is {_spell(gpu)}")
        if causes:
            return InputError(
                f"Cannot load {self.plan}: {'; '.join(causes)}. Build it again on this machine."
            )
        return InputError(
            f"{title} {version} won't load {self.plan} on {_spell(gpu)}; its log has the cause. "
            "Free some GPU memory, or build the engine again on this machine."
        )


def read_provenance(plan: Path) -> Provenance:
    read_record(plan)
    backend, path = plan_backend(plan), record_path(plan)
    if not os.path.exists(path):  # noqa: PTH110
        return Provenance(plan, backend)
    try:
        record = json.loads(path.read_bytes())
        gpu = record["gpu"]
        if gpu is not None:
            major, minor = gpu["compute_capability"]
            gpu = Gpu(gpu["name"], (major, minor))
        return Provenance(plan, backend, record["versions"][backend.module], gpu)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"{path} is not a readable record of a build. Build the engine again, or delete it."
        ) from error


def _spell(gpu: Gpu) -> str:
    major, minor = gpu.compute_capability
    return f"{gpu.name} (sm_{major}{minor})"
