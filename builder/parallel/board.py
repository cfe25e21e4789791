"""Progress for several jobs at once."""

from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from trt_fuse.builder.common.child import Progress


@runtime_checkable
class Board(Protocol):
    """A Progress that can also keep a line for each job."""

    def __call__(self, phase: str, fraction: float | None) -> None: ...

    def job(self, name: str, phase: str, fraction: float | None) -> None: ...

    def ended(self, name: str, outcome: str) -> None: ...


def board_for(progress: Progress) -> Board:
    return progress if isinstance(progress, Board) else _OneLine(progress)


@dataclass(frozen=True)
class _OneLine:
    progress: Progress

    def __call__(self, phase: str, fraction: float | None) -> None:
        self.progress(phase, fraction)

    def job(self, name: str, phase: str, fraction: float | None) -> None:
        self.progress(f"{name}: {phase}", fraction)

    def ended(self, name: str, outcome: str) -> None:
        self.job(name, outcome, 1.0)
