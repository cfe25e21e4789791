"""Reports of what the graph passes did and left alone. A cached build reads them: no onnx here."""

import dataclasses
from dataclasses import dataclass
from typing import Any

_FORMAT_VERSION = 1


@dataclass(frozen=True)
class Repair:
    """One repair. `node` is the node's name, or its first output's if it has no name."""

    kind: str
    node: str
    description: str


@dataclass(frozen=True)
class Unrepaired:
    """A node that TensorRT may reject, and why the repair `kind` doesn't apply to it."""

    kind: str
    node: str
    op: str
    reason: str


@dataclass(frozen=True)
class Fp8Layer:
    """A product that `--precision fp8` measured. Without a scale, it stays in 16 bits."""

    node: str
    output: str
    weight: str  # in the original
    error: float | None  # relative. None if its input was all zero or not finite
    next_error: float | None  # the same, where the next layer reads the result
    scale: float | None  # of its input


@dataclass(frozen=True)
class Conversion:
    """What `--precision` did."""

    precision: str
    converted: int  # nodes
    kept: int  # nodes that still compute in FP32
    out_of_range: tuple[str, ...]  # the activations that were measured not to fit
    base: str | None = None  # with FP8, the 16-bit type of all else
    layers: tuple[Fp8Layer, ...] = ()


@dataclass(frozen=True)
class Fused:
    """A site that is now the plugin node named `node`, in place of the nodes in `replaces`."""

    fusion: str
    node: str
    replaces: tuple[str, ...] = ()


@dataclass(frozen=True)
class Skipped:
    """A site that stays in standard ops. `reason` is for people and `code` for programs."""

    fusion: str
    node: str
    reason: str
    code: str


@dataclass(frozen=True)
class LossySite:
    """A site of a fusion that changes results by more than rounding, and its relative L2 error."""

    fusion: str
    node: str
    error: float | None  # None if it wasn't measured
    method: str  # how it was measured, or why it wasn't
    limit: float
    fused: bool  # False if it stays exact

    @property
    def is_over_limit(self) -> bool:
        return self.error is not None and self.error > self.limit


@dataclass(frozen=True)
class Report:
    """`fused` has one entry for each plugin node in the fused model."""

    fused: tuple[Fused, ...] = ()
    skipped: tuple[Skipped, ...] = ()
    lossy: tuple[LossySite, ...] = ()

    @property
    def lossy_in_use(self) -> list[LossySite]:
        return [site for site in self.lossy if site.fused]

    def to_dict(self) -> dict[str, Any]:
        return {
            "format_version": _FORMAT_VERSION,
            "fused": [
                {"fusion": site.fusion, "node": site.node, "replaces": list(site.replaces)}
                for site in self.fused
            ],
            "skipped": [dataclasses.asdict(site) for site in self.skipped],
        } | ({"lossy": list(map(dataclasses.asdict, self.lossy))} if self.lossy else {})
