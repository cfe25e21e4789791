"""What a check found."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from trt_fuse.errors import TrtFuseError


@dataclass(frozen=True)
class Check:
    name: Literal["graph", "sites", "engine"]
    status: Literal["passed", "failed", "not run"]
    detail: str  # what was compared, what differed, or why the check didn't run


class CheckError(TrtFuseError):
    """A check failed. `checks` holds all three."""

    def __init__(self, checks: Sequence[Check]) -> None:
        super().__init__(tuple(checks))
        self.checks = tuple(checks)

    def __str__(self) -> str:
        failed = (
            f"The {c.name} check failed: {c.detail}." for c in self.checks if c.status == "failed"
        )
        return " ".join(failed)


def require_no_failure(checks: Sequence[Check]) -> None:
    if any(c.status == "failed" for c in checks):
        raise CheckError(checks)
