"""What each case of the kernel benchmark should reach."""

from trt_fuse.bench.cases import Yardstick
from trt_fuse.bench.kernels import Measurement

CUBLAS_SHARE = 0.90
HEAD_MEAN_LEAD = 1.2  # over torch.compile
HEAD_WORKSPACE_SHARE = 0.02  # of the logits

_LARGE_BYTES = 100e6


def floor_target(measurement: Measurement) -> float:
    """The least share of the floor's speed that the case should reach."""
    case = measurement.case
    if not case.is_ours or case.held_to != Yardstick.FLOOR:
        return 0
    if case.fusion == "groupnorm":
        return 0.60  # a large group is read twice, and the floor reads it once
    if measurement.bytes < _LARGE_BYTES:
        return 0.75
    return 0.85 if case.fusion in ("softmax", "transpose") else 0.90


def shortfalls(measurement: Measurement) -> list[str]:
    if measurement.case.held_to == Yardstick.CUBLAS:
        speed = measurement.relative_speed
        return [f"under {CUBLAS_SHARE:.0%}"] if speed and speed < CUBLAS_SHARE else []
    missed = [f"behind {name}" for name, us in measurement.peers.items() if us < measurement.us]
    if measurement.floor_us / measurement.us < floor_target(measurement):
        missed.insert(0, f"under {floor_target(measurement):.0%}")
    if (measurement.workspace_share or 0) >= HEAD_WORKSPACE_SHARE:
        missed.append(f"workspace over {HEAD_WORKSPACE_SHARE:.0%}")
    return missed
