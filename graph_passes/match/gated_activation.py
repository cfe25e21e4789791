"""Matches value * activation(gate), with GELU or SiLU as one node or decomposed."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from trt_fuse.graph_passes.ir import dtypes
from trt_fuse.graph_passes.ir.graph import Graph, Node, Value
from trt_fuse.graph_passes.match.polynomial import Polynomial, Terms, is_arithmetic, polynomial
from trt_fuse.graph_passes.match.silu import silu_after
from trt_fuse.graph_passes.match.walks import MAX_STEPS, origin

ERF_SLOPE = math.sqrt(0.5)
TANH_SLOPE = math.sqrt(2 / math.pi)
TANH_CUBIC = 0.044715

# The op at the center of each spelling.
GELU_OPS = ("Gelu", "Erf", "Tanh")
SILU_OPS = ("Swish", "Sigmoid", "Exp")

# Two roundings of a constant to half precision; otherwise, constants typed to five digits.
_TOLERANCES = {dtypes.BF16: 2**-7, dtypes.FP16: 2**-10}
_FULL_TOLERANCE = 1e-5


@dataclass(frozen=True)
class GatedActivation:
    """output = value * activation(gate)."""

    anchor: Node
    nodes: tuple[Node, ...]
    value: Value
    gate: Value
    output: Value
    activation: str  # "gelu", "gelu_tanh" or "silu"


def gated_activations(graph: Graph, ops: tuple[str, ...]) -> Iterator[GatedActivation]:
    for node in graph.nodes:
        if node.op in ops and not node.fault and (found := _around(node)):
            yield found


def _around(curve: Node) -> GatedActivation | None:
    argument = polynomial(curve.inputs[0], _adds_unrelated)
    if argument is None or len(argument.variables) != 1:
        return None
    (gate,) = argument.variables
    core = silu_after(gate) if curve.op == "Exp" else [curve]
    if curve not in core:
        return None
    result = core[-1].output
    activation, expected, factor = _spelling(curve, gate, result)
    if not activation or not argument.is_close_to(expected, _slack(argument)):
        return None
    for output in _results_after(result):
        product = polynomial(output, lambda node: node is core[-1] or _adds_unrelated(node))
        others = [v for v in product.variables if v not in (gate, result)] if product else []
        if product is None or len(others) != 1:
            continue
        (value,) = others
        if product.is_close_to({(value, *term): c for term, c in factor.items()}, 0):
            nodes = sorted({*argument.nodes, *core, *product.nodes}, key=lambda n: n.position)
            return GatedActivation(curve, tuple(nodes), value, gate, output, activation)
    return None


def _spelling(curve: Node, x: Value, y: Value) -> tuple[str | None, Terms, Terms]:
    """Returns an activation, the argument that it gives `curve`, and its formula in x and y."""
    same: Terms = {(x,): 1}
    whole: Terms = {(y,): 1}
    from_cdf: Terms = {(x,): 0.5, (x, y): 0.5}
    gelu = {"none": "gelu", "tanh": "gelu_tanh"}.get(curve.attrs.get("approximate", "none"))
    spellings: dict[str, tuple[str | None, Terms, Terms]] = {
        "Gelu": (gelu, same, whole),
        "Erf": ("gelu", {(x,): ERF_SLOPE}, from_cdf),
        "Tanh": ("gelu_tanh", {(x,): TANH_SLOPE, (x,) * 3: TANH_SLOPE * TANH_CUBIC}, from_cdf),
        "Swish": ("silu" if curve.attrs.get("alpha") == 1 else None, same, whole),
        "Sigmoid": ("silu", same, {(x, y): 1}),
        "Exp": ("silu", {(x,): -1}, whole),
    }
    return spellings[curve.op]


def _adds_unrelated(node: Node) -> bool:
    """Whether the node adds different tensors, such as a bias, and so is no part of the formula."""
    if node.op != "Add":
        return False
    a, b = (set(terms.variables if terms else ()) for terms in map(polynomial, node.inputs))
    return bool(a and b) and a.isdisjoint(b)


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
