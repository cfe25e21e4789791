"""Reports the progress of several builds at once."""

from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from trt_fuse.builder.common.child import Progress


@runtime_checkable
class BatchProgress(Protocol):
    """A Progress that can also show a line for each build."""

    def __call__(self, phase: str, fraction: float | None) -> None: ...

    def job(self, name: str, phase: str, fraction: float | None) -> None: ...

    def ended(self, name: str, outcome: str) -> None: ...


@dataclass(frozen=True)
class PrefixedProgress:
    """Adapts a plain Progress by putting each build's name before its phase."""

    progress: Progress

    def __call__(self, phase: str, fraction: float | None) -> None:
        self.progress(phase, fraction)

    def job(self, name: str, phase: str, fraction: float | None) -> None:
        self.progress(f"{name}: {phase}", fraction)

    def ended(self, name: str, outcome: str) -> None:
        self.job(name, outcome, 1.0)
