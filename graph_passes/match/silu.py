"""Matches SiLU, x * sigmoid(x), as one node or decomposed."""

from trt_fuse.graph_passes.ir.graph import Node, Value
from trt_fuse.graph_passes.match.patterns import either, find, number, op, tensor
from trt_fuse.graph_passes.match.walks import MAX_STEPS, casts_after, casts_from, is_sealed, origin

_x = tensor("x")
_SILU = either(
    op("Mul", _x, op("Sigmoid", _x)),
    op("Div", _x, op("Add", op("Exp", op("Neg", _x)), number(1))),
    op("Swish", _x, where=lambda node: node.attrs.get("alpha") == 1),
)


def silu_after(value: Value) -> list[Node]:
    """Returns the nodes of a SiLU that is the only reader of `value`, in order, or []."""
    casts = casts_after(value)
    x = casts[-1].output if casts else value
    for last in _near_readers(x):
        if (match := find(_SILU, last.output, x=x)) and last.output.rank == x.rank:
            found = {*casts, *casts_from(origin(x), match.nodes), *match.nodes}
            nodes = sorted(found, key=lambda node: node.position)
            is_alone = not value.escapes and found.issuperset(value.readers)
            if is_alone and is_sealed(nodes, last.output):
                return nodes
    return []


def _near_readers(x: Value) -> list[Node]:
    """Returns the nodes that may end a SiLU. Each spelling's last node reads x or a cast of x."""
    readers = x.readers[:MAX_STEPS]
    readers += [node for cast in readers if cast.op == "Cast" for node in cast.output.readers]
    return [node for node in readers if node.op in ("Mul", "Div", "Swish") and not node.fault]
