"""Turns TensorRT's reports during a build into a phase and a fraction."""

from dataclasses import dataclass
from typing import Any

from trt_fuse.builder.common.child import Progress


@dataclass
class _Phase:
    parent: str | None
    steps: int
    done: int = 0


class PhaseTracker:
    """Folds TensorRT's nested phases into one name and one fraction."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._open: dict[str, _Phase] = {}

    def phase_start(self, phase_name: str, parent_phase: str | None, num_steps: int) -> None:
        self._open[phase_name] = _Phase(parent_phase, max(num_steps, 1))
        self._report(phase_name)

    def step_complete(self, phase_name: str, step: int) -> bool:
        if phase := self._open.get(phase_name):
            phase.done = step + 1
            self._report(phase_name)
        return True  # a build is cancelled by ending its process

    def phase_finish(self, phase_name: str) -> None:
        self._open.pop(phase_name, None)

    def _report(self, name: str) -> None:
        phases, fraction = dict(self._open), 0.0
        current: str | None = name
        while current in phases:
            phase = phases.pop(current)
            fraction = min((phase.done + fraction) / phase.steps, 1.0)
            current = phase.parent
        self._progress(name, fraction)


class FirstStepOnly(PhaseTracker):
    """Cancels a build after the first step of its outermost phase, which analyzes the shapes."""

    has_cancelled = False

    def step_complete(self, phase_name: str, step: int) -> bool:
        phase = self._open.get(phase_name)
        self.has_cancelled |= phase is not None and phase.parent not in self._open
        return not self.has_cancelled


def progress_monitor(
    trt: Any, progress: Progress, tracker: type[PhaseTracker] = PhaseTracker
) -> Any:
    class Monitor(tracker, trt.IProgressMonitor):  # type: ignore[misc,valid-type]
        def __init__(self) -> None:
            trt.IProgressMonitor.__init__(self)
            tracker.__init__(self, progress)

    return Monitor()
