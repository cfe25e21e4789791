"""Follows a graph backwards from the nodes where a small error becomes a large one.

A decision is a node whose result jumps: a comparison, an index, an integer or a rounding.
"""

from collections.abc import Iterable

import numpy as np

from trt_fuse.graph_passes.ir.graph import Graph, Node, Value
from trt_fuse.graph_passes.ir.quantize_ops import QUANTIZE
from trt_fuse.graph_passes.precision.ops import (
    COORDINATES,
    ROUNDINGS,
    floats_read,
    is_discrete,
    op_set,
)
from trt_fuse.graph_passes.precision.origins import Origins

_COMPARISONS = op_set("Equal Greater GreaterOrEqual Less LessOrEqual")
# Decisions whose results are floats. The others are known by their integer or boolean results.
_STEPS = ROUNDINGS | op_set("BitCast Hardmax OneHot Range Shrink Sign ThresholdedRelu")
_UNMOVED_BY_ROUNDING = op_set("Dropout IsInf IsNaN")
# BF16 can't even hold timestep 999, let alone its sine.
_STEEP = op_set("Cos Log Sin Tan")
_QUANTIZERS = (*QUANTIZE, "DynamicQuantizeLinear")


def exact_values(graph: Graph, origins: Origins) -> set[Value]:
    """Returns the tensors that have to be computed in FP32.

    They are all that goes into decisions, angles, coordinates and quantizers since the last
    learned layer. A decision needs that layer's result too, because 16-bit scores often tie.
    """
    exact: set[Value] = set()
    scores: set[Value] = set()
    for node in reversed(graph.nodes):
        floats = floats_read(node)
        if node in origins.learned_layers:
            if scores.isdisjoint(node.outputs):
                exact.difference_update(node.outputs)
            else:
                exact.update(value for value in floats if not origins.depth(value))
            continue
        inside = [node, *node.nested_nodes()]
        if any(map(_is_sensitive, inside)) or not exact.isdisjoint(node.outputs):
            exact.update(floats)
        exact.update(filter(None, map(node.input, COORDINATES.get(node.op, ()))))
        if any(_decides(each) and not _is_activation(each) for each in inside):
            scores.update(floats)
        elif not scores.isdisjoint(node.outputs):
            scores.update(_without_skip_connection(node, origins))
    return exact


def _is_sensitive(node: Node) -> bool:
    return node.op in _STEEP or node.op in _QUANTIZERS or _decides(node)


def _decides(node: Node) -> bool:
    if node.op in _UNMOVED_BY_ROUNDING or node.op in _QUANTIZERS or _is_guard(node):
        return False
    used = (value for value in node.outputs if value.readers or value.escapes)
    return bool(floats_read(node)) and (node.op in _STEPS or any(map(is_discrete, used)))


def _is_guard(node: Node) -> bool:
    """Whether it is IsNaN or IsInf spelled as a comparison: `x == x`, or `x == -inf`."""
    if node.op not in _COMPARISONS or node.fault:
        return False
    left, right = node.inputs
    return left is right or any(v.scalar in (np.inf, -np.inf) for v in (left, right))


def _is_activation(node: Node) -> bool:
    """Whether it is the comparison in `Where(x > 0, x, f(x))`, as in a spelled-out LeakyRelu."""
    if node.op not in _COMPARISONS or node.output.escapes:
        return False
    compared = [value for value in node.inputs if value.scalar is None]
    return len(compared) == 1 and all(
        reader.op == "Where" and compared[0] in reader.inputs for reader in node.output.readers
    )


def _without_skip_connection(node: Node, origins: Origins) -> Iterable[Value]:
    """A residual stream leads back to every block, and only the last one is the last layer."""
    floats = floats_read(node)
    if node.op not in ("Add", "Sum"):
        return floats
    deepest = max(map(origins.depth, floats), default=0)
    return (value for value in floats if origins.depth(value) == deepest)
