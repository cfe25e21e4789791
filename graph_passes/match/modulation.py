"""Matches the modulation after a norm: `normalized * (1 + scale)`, and an optional `+ shift`."""

from collections.abc import Container, Iterator
from dataclasses import dataclass, replace

from trt_fuse.graph_passes.ir.graph import Node, Value
from trt_fuse.graph_passes.match.layer_norm import LayerNorm
from trt_fuse.graph_passes.match.walks import (
    MAX_STEPS,
    has_fewer_rows,
    is_float_cast,
    is_unit_scale,
    is_view,
    only_reader,
    origin,
    steps_after,
    trace,
)


@dataclass(frozen=True)
class Modulation:
    """`nodes` turn a norm's result into `output`."""

    nodes: tuple[Node, ...]
    output: Value
    scale: Value
    # The reshapes and casts of 1 + scale. Other blocks may share them, so they aren't in `nodes`.
    scale_views: tuple[Node, ...] = ()
    shift: Value | None = None


def without_modulation(norm: LayerNorm, constants: Container[Value]) -> LayerNorm:
    """Shortens a decomposed norm whose gamma is really the 1 + scale of a batch of one."""
    is_decomposed = norm.nodes[-1] is not norm.anchor
    if not (is_decomposed and norm.gamma and _scale_in(norm.gamma)) or norm.gamma in constants:
        return norm
    nodes = norm.nodes[: norm.nodes.index(norm.anchor) + 1]
    return replace(norm, nodes=nodes, output=norm.anchor.output, gamma=None, beta=None)


def modulations_of(norm: LayerNorm, normalized: Container[Value]) -> list[Modulation]:
    """Returns each modulation of the norm's result. `normalized` holds the sums that norms read."""
    found = [_with_shift(scaled, normalized) for scaled in _scalings(norm.output, ())]
    return sorted(found, key=lambda modulation: modulation.nodes[-1].position)


def _scalings(rows: Value, casts: tuple[Node, ...]) -> Iterator[Modulation]:
    for node in dict.fromkeys(reader for reader in rows.readers if not reader.fault):
        if is_float_cast(node) and node.inputs[0] is rows and len(casts) < MAX_STEPS:
            yield from _scalings(node.output, (*casts, node))
        elif node.op == "Mul" and (factor := _other(node, rows)) is not rows:
            add = only_reader(node.output)
            if found := _scale_in(factor):
                yield Modulation((*casts, node), node.output, *found)
            elif add and add.op == "Add" and not add.fault and _other(add, node.output) is rows:
                yield Modulation((*casts, node, add), add.output, origin(factor))


def _scale_in(factor: Value) -> tuple[Value, tuple[Node, ...]] | None:
    """Splits a factor of 1 + scale into the scale and the views after the Add."""
    total, views = trace(factor, is_view)
    add = total.made_by("Add")
    for scale, one in (add.inputs, add.inputs[::-1]) if add else ():
        if one.is_filled_with(1) and scale.shape == total.shape:
            return origin(scale), tuple(views)
    return None


def _with_shift(scaled: Modulation, normalized: Container[Value]) -> Modulation:
    steps = steps_after(scaled.output, lambda node: is_float_cast(node) or is_unit_scale(node))
    rows = steps[-1].output if steps else scaled.output
    add = only_reader(rows)
    if add is None or add.op != "Add" or add.fault:
        return scaled
    shift = _other(add, rows)
    if not shift.shape or not rows.shape or shift.shape[-1] != rows.shape[-1]:
        return scaled
    if add.output in normalized and not has_fewer_rows(shift, rows):
        return scaled  # it is the next norm's residual
    nodes = (*scaled.nodes, *steps, add)
    return replace(scaled, nodes=nodes, output=add.output, shift=origin(shift))


def _other(node: Node, operand: Value) -> Value:
    return node.inputs[node.inputs[0] is operand]
