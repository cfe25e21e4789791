"""The interface between a repair and the driver."""

import enum
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from trt_fuse.graph_passes.ir.graph import Graph, Node, Value
from trt_fuse.graph_passes.ir.writer import Writer
from trt_fuse.graph_passes.repairs.profile_shapes import ProfileShapes


class Stage(enum.Enum):
    VALID_ONNX = enum.auto()  # its result is the reference of the graph check
    TENSORRT = enum.auto()


@dataclass(frozen=True)
class Fix:
    """A repair that applies. Only `apply` may edit the graph or create a `Writer`."""

    description: str
    apply: Callable[[], None]
    also: Collection[Node] = ()  # other nodes that it rewrites, which no other fix may touch
    min_opset: int = 0  # the driver raises the model's opset to this first


@dataclass(frozen=True)
class Decline:
    """The node needs the repair but can't have it. `reason` is a clause, shown to the user."""

    reason: str


Write = Callable[[Writer], Sequence[Value]]
NodeCheck = Callable[[Graph, Node, ProfileShapes], Fix | Decline | None]


@dataclass(frozen=True)
class Rule:
    """A repair of single nodes. `check` sees every node whose op is in `ops`, or all if None."""

    kind: str
    ops: Collection[str] | None
    check: NodeCheck
    stage: Stage = Stage.TENSORRT
    takes_invalid_nodes: bool = False


@dataclass(frozen=True)
class GraphRule:
    """A repair of a graph as a whole. `check` yields each fix with the name of what it mends."""

    kind: str
    check: Callable[[Graph], Iterable[tuple[str, Fix]]]
    stage: Stage = Stage.VALID_ONNX


def rule(
    kind: str,
    ops: Collection[str] | None,
    stage: Stage = Stage.TENSORRT,
    *,
    takes_invalid_nodes: bool = False,
) -> Callable[[NodeCheck], Rule]:
    """Decorates a function as the `check` of a `Rule`."""
    return lambda check: Rule(kind, ops, check, stage, takes_invalid_nodes)


def rewrite(graph: Graph, node: Node, summary: str, write: Write, **options: Any) -> Fix:
    """Returns the usual fix, which replaces the outputs of `node` by what `write` returns.

    `summary` follows the node's name in the description, and `options` are other fields of `Fix`.
    """

    def apply() -> None:
        writer = Writer(graph, node)
        writer.replace_outputs(node, write(writer))

    return Fix(f"Node {node.label!r} ({node.op}) {summary}", apply, **options)
