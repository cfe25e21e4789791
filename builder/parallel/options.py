"""The options that every build of a set has in common, but for those that name files."""

import dataclasses
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from trt_fuse.builder.common.backends import Backend
from trt_fuse.builder.kernels.kernel import Kernel
from trt_fuse.builder.request import read_options


@dataclass
class BuildOptions:
    """Named as the keywords of `build` are."""

    fusions: str | Iterable[str]
    max_builds: int
    precision: str | None
    check: bool
    rtol: float | None
    atol: float | None
    cache: bool
    outputs: Sequence[str] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.fusions, str):
            self.fusions = list(self.fusions)  # an iterator would serve only the first build

    def require_valid(self, kernels: Sequence[Kernel]) -> None:
        read_options(self.fusions, self.max_builds, self.precision, self.rtol, self.atol, kernels)

    def keywords(self, backend: Backend) -> dict[str, Any]:
        return dataclasses.asdict(self) | {"backend": backend.name}
