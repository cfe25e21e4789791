"""The result of matching a fusion at one place: a site to fuse, or the reason not to."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from trt_fuse.graph_passes.ir.graph import Node, Value
from trt_fuse.graph_passes.ir.writer import Writer

Code = Literal[
    "attention",
    "axis",
    "cycle",
    "dtype",
    "limit",
    "operand",
    "opset",
    "outside_reader",
    "overlap",
    "permutation",
    "shape",
]


@dataclass
class Decline(Exception):
    """Why the site at `anchor` isn't fused."""

    anchor: Node
    code: Code
    reason: str


@dataclass(frozen=True, eq=False)
class Site:
    """A match that is proven right. The guards decide whether the rest of the graph allows it."""

    anchor: Node
    # The nodes that the plugin stands for. It is declined if their work would still be needed.
    nodes: Sequence[Node]
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    # Adds and returns the plugin node, with its optional output if the flag says so.
    rewrite: Callable[[Writer, bool], Node]
    # An intermediate that the plugin can write too, then the others that follow cheaply from it.
    optional: Sequence[Value] = ()


def attempt(match: Callable[..., Site | None], *args: Any) -> list[Site | Decline]:
    """Runs a matcher that raises its Decline, and returns its finding, if any, as data."""
    try:
        site = match(*args)
    except Decline as decline:
        return [decline]
    return [site] if site else []
