"""Matches RMSNorm, as one node or decomposed as it was before opset 23."""

from collections.abc import Iterator
from dataclasses import replace

from trt_fuse.graph_passes.ir.graph import Graph, Node, Value
from trt_fuse.graph_passes.match import layer_norm
from trt_fuse.graph_passes.match.layer_norm import LayerNorm
from trt_fuse.graph_passes.match.patterns import find, op, scalar, tensor

_x = tensor("x")
_mean_square = op("ReduceMean", op("Mul", _x, _x))
_DIVIDED_BY_RMS = layer_norm.divided_by_root(_x, _mean_square)
_DIVIDED_BY_PADDED_RMS = op("Div", _x, op("Add", op("Sqrt", _mean_square), scalar("epsilon")))


def rms_norms(graph: Graph) -> Iterator[LayerNorm]:
    """Yields each input / sqrt(mean(input^2) + epsilon) * gamma, with `is_rms` set and no beta.

    Gamma may be applied before or after a cast back to 16 bits. Casts after gamma aren't included.
    """
    for node in graph.nodes:
        if node.fault:
            continue
        if node.op == "RMSNormalization" and (norm := layer_norm.from_node(node)):
            yield replace(norm, is_rms=True)
        elif (
            node.op in ("Div", "Mul")
            and (norm := layer_norm.from_chain(node, _DIVIDED_BY_RMS))
            # A decomposed LayerNorm ends with the RMSNorm of its centred input.
            and not find(layer_norm.STANDARDISED, node.output)
        ):
            yield replace(layer_norm.with_operand(norm, "Mul", "gamma"), is_rms=True)


def with_epsilon_outside(graph: Graph) -> Iterator[tuple[Node, Value]]:
    """Yields the last node and the input of each input / (sqrt(mean(input^2)) + epsilon)."""
    for node in graph.nodes:
        is_candidate = node.op in ("Div", "Mul") and not node.fault
        if is_candidate and (match := find(_DIVIDED_BY_PADDED_RMS, node.output)):
            yield node, match["x"]
