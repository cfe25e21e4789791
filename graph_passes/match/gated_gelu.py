"""Matches value * gelu(gate), with GELU as one node or decomposed."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from trt_fuse.graph_passes.ir import dtypes
from trt_fuse.graph_passes.ir.graph import Graph, Node, Value
from trt_fuse.graph_passes.match.polynomial import Polynomial, Terms, is_arithmetic, polynomial
from trt_fuse.graph_passes.match.walks import MAX_STEPS, origin

ERF_SLOPE = math.sqrt(0.5)
TANH_SLOPE = math.sqrt(2 / math.pi)
TANH_CUBIC = 0.044715

# Two roundings of a constant to half precision; otherwise, constants typed to five digits.
_TOLERANCES = {dtypes.BF16: 2**-7, dtypes.FP16: 2**-10}
_FULL_TOLERANCE = 1e-5


@dataclass(frozen=True)
class GatedGelu:
    """output = value * gelu(gate)."""

    anchor: Node
    nodes: tuple[Node, ...]
    value: Value
    gate: Value
    output: Value
    approximate: str


def gated_gelus(graph: Graph) -> Iterator[GatedGelu]:
    for node in graph.nodes:
        if node.op in ("Gelu", "Erf", "Tanh") and not node.fault and (found := _around(node)):
            yield found


def _around(curve: Node) -> GatedGelu | None:
    argument = polynomial(curve.inputs[0])
    if argument is None or len(argument.variables) != 1:
        return None
    (gate,), result = argument.variables, curve.output
    spellings: dict[str, tuple[Terms, str]] = {
        "Gelu": ({(gate,): 1}, curve.attrs.get("approximate", "none")),
        "Erf": ({(gate,): ERF_SLOPE}, "none"),
        "Tanh": ({(gate,): TANH_SLOPE, (gate,) * 3: TANH_SLOPE * TANH_CUBIC}, "tanh"),
    }
    expected, approximate = spellings[curve.op]
    if approximate not in ("none", "tanh") or not argument.is_close_to(expected, _slack(argument)):
        return None
    for output in _results_after(result):
        product = polynomial(output)
        others = [v for v in product.variables if v not in (gate, result)] if product else []
        if product is None or len(others) != 1:
            continue
        (value,) = others
        whole: Terms = {(value, gate): 0.5, (value, gate, result): 0.5}
        if product.is_close_to({(value, result): 1} if curve.op == "Gelu" else whole, 0):
            nodes = sorted({*argument.nodes, curve, *product.nodes}, key=lambda n: n.position)
            return GatedGelu(curve, tuple(nodes), value, gate, output, approximate)
    return None


def _results_after(value: Value) -> Iterator[Value]:
    """Yields the first few tensors that arithmetic computes from `value`, nearest first."""
    queue = [value]
    for source in queue:
        for node in source.readers:
            if len(queue) <= MAX_STEPS and is_arithmetic(node) and node.output not in queue:
                queue.append(node.output)
                yield node.output


def _slack(argument: Polynomial) -> float:
    """Returns the relative tolerance for the constants, given the types that they are stored in."""
    constants = [v for node in argument.nodes for v in node.inputs if v.scalar is not None]
    types = {origin(value).dtype for value in constants}
    return max((_TOLERANCES.get(dtype, _FULL_TOLERANCE) for dtype in types), default=0)
