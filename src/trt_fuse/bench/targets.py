"""Compares a measurement with its case's targets."""

from trt_fuse.bench.case import Baseline
from trt_fuse.bench.kernels import Measurement

_LARGE_BYTES = 100e6


def floor_target(measurement: Measurement) -> float:
    """The least share of the floor's speed that the case should reach."""
    case = measurement.case
    if not case.is_ours or case.baseline != Baseline.FLOOR:
        return 0
    return case.small_target if measurement.bytes < _LARGE_BYTES else case.large_target


def shortfalls(measurement: Measurement) -> list[str]:
    """Describes each target that the measurement misses."""
    case = measurement.case
    if case.baseline.is_library:
        speed = measurement.relative_speed
        return (
            [f"under {case.baseline_target:.0%}"] if speed and speed < case.baseline_target else []
        )
    missed = [f"behind {name}" for name, us in measurement.peers.items() if us < measurement.us]
    if measurement.floor_us / measurement.us < floor_target(measurement):
        missed.insert(0, f"under {floor_target(measurement):.0%}")
    if (measurement.workspace_share or 0) >= case.max_workspace_share:
        missed.append(f"workspace over {case.max_workspace_share:.0%}")
    return missed
