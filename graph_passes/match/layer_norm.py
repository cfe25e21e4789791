"""Matches LayerNorm, as one node or decomposed as it was before opset 17."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass

from trt_fuse.graph_passes.ir.graph import Graph, Node, Value
from trt_fuse.graph_passes.match.patterns import Pattern, either, find, number, op, scalar, tensor
from trt_fuse.graph_passes.match.walks import casts_from, channel_operand


@dataclass(frozen=True)
class LayerNorm:
    """output = (input - mean) / sqrt(variance + epsilon) * gamma + beta, over `axes`."""

    anchor: Node
    nodes: tuple[Node, ...]
    input: Value
    output: Value
    axes: tuple[int, ...]
    epsilon: float
    gamma: Value | None = None
    beta: Value | None = None
    # The exact casts through which `nodes` read `input`.
    input_casts: tuple[Node, ...] = ()
    # An RMSNorm takes the mean to be 0.
    is_rms: bool = False


def divided_by_root(rows: Pattern, variance: Pattern) -> Pattern:
    """Matches rows / sqrt(variance + epsilon), and binds "epsilon"."""
    padded = op("Add", variance, scalar("epsilon"))
    deviation = either(op("Sqrt", padded), op("Pow", padded, number(0.5)))
    return either(op("Div", rows, deviation), op("Mul", rows, op("Pow", padded, number(-0.5))))


_x = tensor("x")
_mean = op("ReduceMean", _x)
_centred = op("Sub", _x, _mean)
_variance = either(
    op("ReduceMean", op("Mul", _centred, _centred)),
    op("Sub", op("ReduceMean", op("Mul", _x, _x)), op("Mul", _mean, _mean)),
)
STANDARDISED = divided_by_root(_centred, _variance)


def layer_norms(graph: Graph) -> Iterator[LayerNorm]:
    for node in graph.nodes:
        if node.fault:
            continue
        if node.op == "LayerNormalization" and (norm := from_node(node)):
            yield norm
        elif node.op in ("Div", "Mul") and (norm := from_chain(node, STANDARDISED)):
            yield with_operand(with_operand(norm, "Mul", "gamma"), "Add", "beta")


def from_node(node: Node) -> LayerNorm | None:
    """Reads a LayerNormalization or RMSNormalization node."""
    if not node.input(1) or not node.outputs:
        return None
    axis, rank = node.attrs.get("axis", -1), node.inputs[0].rank
    axes = tuple(range(axis % rank, rank)) if rank else (axis,)
    epsilon = node.attrs.get("epsilon", 1e-5)
    x, gamma, beta = node.inputs[0], node.input(1), node.input(2)
    return LayerNorm(node, (node,), x, node.output, axes, epsilon, gamma, beta)


def from_chain(last: Node, pattern: Pattern) -> LayerNorm | None:
    """Reads the decomposed normalisation of "x" that ends at `last`, without gamma and beta."""
    match = find(pattern, last.output)
    if match is None:
        return None
    x = match["x"]
    means = {(n.axes, n.attrs["keepdims"]) for n in match.nodes if n.op == "ReduceMean"}
    axes, keepdims = means.pop()
    # A constant of higher rank would shift the axes under the later reduction.
    if means or not axes or not keepdims or last.output.rank != x.rank:
        return None
    nodes = tuple(sorted(set(match.nodes), key=lambda node: node.position))
    epsilon = match["epsilon"].scalar
    return LayerNorm(last, nodes, x, last.output, axes, epsilon, input_casts=casts_from(x, nodes))


def with_operand(norm: LayerNorm, kind: str, role: str) -> LayerNorm:
    """Extends the match by the Mul or Add after it, if the other operand is per channel."""
    found = channel_operand(norm.output, kind, norm.axes[0]) if len(norm.axes) == 1 else None
    if found is None:
        return norm
    operand, nodes = found
    changes = {"nodes": (*norm.nodes, *nodes), "output": nodes[-1].output, role: operand}
    return dataclasses.replace(norm, **changes)  # type: ignore[arg-type]
