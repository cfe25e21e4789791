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
    """A subgraph that a plugin can replace. The guards check it against the rest of the graph."""

    anchor: Node
    # The nodes that the plugin replaces. The site is declined if others read their intermediates.
    nodes: Sequence[Node]
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    # Adds and returns the plugin node, with its optional output if the flag says so.
    rewrite: Callable[[Writer, bool], Node]
    # An intermediate that the plugin can also output, then the reshapes and casts of it.
    optional: Sequence[Value] = ()


def attempt(match: Callable[..., Site | None], *args: Any) -> list[Site | Decline]:
    """Calls `match`, and returns a list of its Site or the Decline that it raised, if either."""
    try:
        site = match(*args)
    except Decline as decline:
        return [decline]
    return [site] if site else []
