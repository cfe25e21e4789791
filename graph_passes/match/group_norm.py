"""Group normalisation, as one node or as another normalisation between two reshapes."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass

from trt_fuse.graph_passes.ir.dims import Dim
from trt_fuse.graph_passes.ir.graph import Graph, Node, Value
from trt_fuse.graph_passes.match.layer_norm import LayerNorm, layer_norms
from trt_fuse.graph_passes.match.walks import (
    RESHAPES,
    casts_after,
    channel_operand,
    is_float_cast,
    trace,
)

_FIRST_OPSET_WITH_CHANNEL_SCALES = 21  # before it, GroupNormalization has a scale for each group


@dataclass(frozen=True)
class GroupNorm:
    """output = (normalised * group_scale + group_shift) * gamma + beta.

    With `ungrouping`, the input is (N,G,...), and that reshape gives it its channels back.
    """

    anchor: Node
    nodes: tuple[Node, ...]
    input: Value
    output: Value
    groups: Dim
    epsilon: float
    group_scale: Value | None = None
    group_shift: Value | None = None
    gamma: Value | None = None
    beta: Value | None = None
    ungrouping: Node | None = None


def group_norms(graph: Graph) -> Iterator[GroupNorm]:
    for node in graph.nodes:
        if node.fault or len(node.inputs) != 3 or len(node.outputs) != 1:
            continue
        if node.op == "GroupNormalization" and "num_groups" in node.attrs:
            yield _from_node(node, graph.context.opset)
        elif node.op == "InstanceNormalization":
            x, scale, shift = node.inputs
            groups = x.shape[1] if x.shape and len(x.shape) > 1 else 0
            norm = GroupNorm(node, (node,), x, node.output, groups, node.attrs["epsilon"])
            yield from _between_reshapes(_with_group_operands(norm, scale, shift))
    for rows in layer_norms(graph):
        if _is_over_groups(rows) and rows.input.shape:
            nodes, groups = (*rows.input_casts, *rows.nodes), rows.input.shape[1]
            norm = GroupNorm(rows.anchor, nodes, rows.input, rows.output, groups, rows.epsilon)
            # With as many groups as channels, this is a layer normalisation between two views.
            for found in _between_reshapes(norm):
                if found.output.shape and found.output.shape[1:2] != (groups,):
                    yield found


def _from_node(node: Node, opset: int) -> GroupNorm:
    x, scale, shift = node.inputs
    groups, epsilon = node.attrs["num_groups"], node.attrs.get("epsilon", 1e-5)
    norm = GroupNorm(node, (node,), x, node.output, groups, epsilon)
    if opset >= _FIRST_OPSET_WITH_CHANNEL_SCALES:
        return dataclasses.replace(norm, gamma=scale, beta=shift)
    return _with_affine(_with_group_operands(norm, scale, shift))


def _is_over_groups(norm: LayerNorm) -> bool:
    is_plain = all(
        value is None or value.is_filled_with(neutral)
        for value, neutral in ((norm.gamma, 1), (norm.beta, 0))
    )
    rank = norm.input.rank or 0
    return is_plain and norm.axes == tuple(range(2, rank)) and norm.output.rank == rank


def _with_group_operands(norm: GroupNorm, scale: Value, shift: Value) -> GroupNorm:
    return dataclasses.replace(
        norm,
        group_scale=None if scale.is_filled_with(1) else scale,
        group_shift=None if shift.is_filled_with(0) else shift,
    )


def _between_reshapes(norm: GroupNorm) -> Iterator[GroupNorm]:
    if not trace(norm.input, is_float_cast)[0].made_by(*RESHAPES):
        return
    casts = casts_after(norm.output)
    result = casts[-1].output if casts else norm.output
    for reshape in result.readers:
        if reshape.op in RESHAPES and not reshape.fault and reshape.inputs[0] is result:
            nodes, output = (*norm.nodes, *casts, reshape), reshape.output
            yield _with_affine(
                dataclasses.replace(norm, nodes=nodes, output=output, ungrouping=reshape)
            )


def _with_affine(norm: GroupNorm) -> GroupNorm:
    for kind, role in (("Mul", "gamma"), ("Add", "beta")):
        if found := channel_operand(norm.output, kind, 1):
            operand, nodes = found
            changes = {"nodes": (*norm.nodes, *nodes), "output": nodes[-1].output, role: operand}
            norm = dataclasses.replace(norm, **changes)  # type: ignore[arg-type]
    return norm
