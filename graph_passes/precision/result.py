"""The summary of a conversion. A build from the cache reads it, so it imports no onnx."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Conversion:
    """What `--precision` did."""

    precision: str
    converted: int  # nodes
    kept: int  # nodes that still compute in FP32
    out_of_range: tuple[str, ...]  # the activations that were measured not to fit
