"""Matches the residual sum that a norm reads: `x + branch`, with a gate or a bias."""

from collections.abc import Callable, Container
from dataclasses import dataclass, replace

from trt_fuse.graph_passes.ir import dtypes
from trt_fuse.graph_passes.ir.graph import Node, Value
from trt_fuse.graph_passes.match.layer_norm import LayerNorm
from trt_fuse.graph_passes.match.walks import (
    has_fewer_rows,
    is_exact_cast,
    is_float_cast,
    is_unit_scale,
    is_vector_along,
    is_view,
    only_reader,
    origin,
    trace,
)

_CLAMPS = ("Clip", "Max", "Min")


@dataclass(frozen=True)
class Residual:
    """`nodes` compute total = x + gate * branch + bias, and `views` lead from there to the norm."""

    nodes: tuple[Node, ...]
    total: Value
    views: tuple[Node, ...]
    x: Value
    branch: Value
    gate: Value | None = None
    bias: Value | None = None


def source_of(norm: LayerNorm) -> tuple[Value, tuple[Node, ...]]:
    """Returns the tensor whose elements the norm reads, and the reshapes and casts in between."""
    source, views = trace(norm.input, lambda node: is_view(node) or is_unit_scale(node))
    return source, (*views, *norm.input_casts)


def residual_of(norm: LayerNorm, taken: Container[Node]) -> Residual | None:
    """Finds the sum before a norm. `taken` holds the nodes that belong to other norms."""
    total, views = source_of(norm)
    return _sum(total, views, taken)


def biased_residual_of(norm: LayerNorm, taken: Container[Node]) -> Residual | None:
    """Finds the sum before a norm, and a bias that is added to it or to one of its terms."""
    total, views = source_of(norm)
    if last := _split_bias(total, taken):
        rows, bias, add = last
        found = _sum(rows, views, taken) if only_reader(rows) else None
        return found and replace(found, nodes=(*found.nodes, add), total=total, bias=bias)
    found = _sum(total, views, taken)
    if found is None:
        return None
    for term, other in ((found.x, found.branch), (found.branch, found.x)):
        biased, steps = _private_source(term, is_exact_cast)
        if biased and (first := _split_bias(biased, taken)):
            rows, bias, add = first
            nodes = (add, *steps, *found.nodes)
            return replace(found, nodes=nodes, x=rows, branch=other, bias=bias)
    return found


def clamp_before(norm: LayerNorm) -> Node | None:
    """Finds a clamp between a sum and its norm, such as T5 has in FP16."""
    source, _ = source_of(norm)
    total, _ = trace(source, lambda node: is_view(node) or node.op in _CLAMPS)
    return source.made_by(*_CLAMPS) if total.made_by("Add") else None


def with_gate(found: Residual, taken: Container[Node]) -> Residual | None:
    """Extends the match by the Mul of a gate and a branch, if only the sum reads their product."""
    for x, term in ((found.x, found.branch), (found.branch, found.x)):
        product, steps = _private_source(term, is_float_cast)
        mul = product and product.made_by("Mul")
        if mul is None or mul in taken:
            continue
        for gate, branch in (mul.inputs, mul.inputs[::-1]):
            is_gate = has_fewer_rows(gate, branch) or (_is_chunk(gate) and not _is_chunk(branch))
            if is_gate and dtypes.holds(found.total.dtype, origin(branch).dtype):
                nodes = (mul, *steps, *found.nodes)
                return replace(found, nodes=nodes, x=x, branch=branch, gate=gate)
    return None


def _sum(total: Value, views: tuple[Node, ...], taken: Container[Node]) -> Residual | None:
    add = total.made_by("Add")
    if add is None or add in taken:
        return None
    if any(_is_one_row(term, total) for term in add.inputs):
        return None  # a bias alone is no residual
    return Residual((add,), total, views, add.inputs[0], add.inputs[1])


def _private_source(
    term: Value, through: Callable[[Node], bool]
) -> tuple[Value | None, list[Node]]:
    """Walks back from a term of a sum. The source is None if anything else reads it on the way."""
    source, steps = trace(term, lambda node: through(node) or is_unit_scale(node))
    is_private = all(map(only_reader, (source, *(step.output for step in steps))))
    return (source if is_private else None), steps


def _split_bias(value: Value, taken: Container[Node]) -> tuple[Value, Value, Node] | None:
    """Returns the rows, the bias and the Add, if `value` is their sum."""
    add = value.made_by("Add")
    if add is None or add in taken:
        return None
    for rows, bias in (add.inputs, add.inputs[::-1]):
        last = (rows.rank or 0) - 1
        if rows.shape and _is_one_row(bias, rows) and is_vector_along(bias, last, rows):
            return rows, bias, add
    return None


def _is_one_row(value: Value, like: Value) -> bool:
    if value.shape is None or value.shape == like.shape:
        return False
    return all(size == 1 for size in value.shape[:-1])


def _is_chunk(value: Value) -> bool:
    """Whether it is cut from a larger tensor, as a gate is from the block's modulation."""
    source, _ = trace(value, lambda node: is_view(node) or node.op in ("Sigmoid", "Tanh"))
    return source.made_by("Split", "Slice", "Gather") is not None
