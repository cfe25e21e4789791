"""What `trt-fuse inspect` finds out about a file."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from trt_fuse.builder.artifacts.record import CheckRecord
from trt_fuse.builder.common.profile import Profile


@dataclass(frozen=True)
class Tensor:
    name: str
    dtype: str
    shape: Sequence[int | str | None] | None  # a dynamic size is its name, or None


@dataclass(frozen=True, kw_only=True)
class Inspection:
    """The fields of `inspect --json`, in order. None is unknown, or doesn't apply to the kind."""

    format_version: int = 1
    kind: Literal["engine", "model"]
    path: str
    bytes: int
    external_data: Sequence[str] | None = None
    opset: int | None = None
    backend: str | None = None
    tensorrt_version: str | None = None
    built_on: str | None = None  # the GPU
    has_record: bool | None = None
    inputs: Sequence[Tensor] | None = None
    outputs: Sequence[Tensor] | None = None
    profiles: Sequence[Profile] | None = None
    precision: str | None = None
    options: Mapping[str, Any] | None = None
    fusions: Mapping[str, int] | None = None  # the number of sites of each
    possible_fusions: Mapping[str, int] | None = None  # the sites that `fuse` would add
    plugin_layers: int | None = None
    checks: Mapping[str, CheckRecord] | None = None
    warnings: Sequence[str] = ()
    runs_here: bool | None = None
    runs_here_reason: str = ""
