r"""Group normalisation, with the time embedding that is added before it and the SiLU after it.

   X   addend (N,C,1,1)
    \   /
     Add                         X   addend (N,C)
      |                           \   /
 Reshape (N,G,-1)        =>     GroupNorm
InstanceNormalization               |
 Reshape (N,C,H,W)
   Mul, Add
 Sigmoid, Mul
"""

import dataclasses
from collections.abc import Container, Iterator
from dataclasses import dataclass

import numpy as np

from trt_fuse.graph_passes.fusions.base import add_plugin, plugin_fusion
from trt_fuse.graph_passes.fusions.common import casts, norms
from trt_fuse.graph_passes.ir import dims, dtypes
from trt_fuse.graph_passes.ir.dims import Dim
from trt_fuse.graph_passes.ir.graph import Graph, Node, TensorType, Value, require
from trt_fuse.graph_passes.ir.writer import Writer
from trt_fuse.graph_passes.match.layer_norm import LayerNorm, layer_norms
from trt_fuse.graph_passes.match.silu import silu_after
from trt_fuse.graph_passes.match.site import Decline, Site, attempt
from trt_fuse.graph_passes.match.walks import (
    RESHAPES,
    casts_after,
    channel_operand,
    is_float_cast,
    is_sealed,
    is_view,
    trace,
)
from trt_fuse.plugins.ops.groupnorm.spec import SPEC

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


def _group_norms(graph: Graph) -> Iterator[GroupNorm]:
    for node in graph.nodes:
        if node.fault or len(node.inputs) != 3 or len(node.outputs) != 1:
            continue
        x, scale, shift = node.inputs
        if node.op == "GroupNormalization" and "num_groups" in node.attrs:
            groups, epsilon = node.attrs["num_groups"], node.attrs.get("epsilon", 1e-5)
            norm = GroupNorm(node, (node,), x, node.output, groups, epsilon)
            if graph.context.opset >= _FIRST_OPSET_WITH_CHANNEL_SCALES:
                yield dataclasses.replace(norm, gamma=scale, beta=shift)
            else:
                yield _with_affine(_with_group_operands(norm, scale, shift))
        elif node.op == "InstanceNormalization":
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


@dataclass(frozen=True)
class _Match:
    norm: GroupNorm
    groups: int
    channels: int
    x: Value
    addend: Value | None
    grouping: list[Node]  # the views from x's shape to that of the normalisation's input
    with_silu: bool
    boundary: casts.Boundary
    nodes: list[Node]


def _match(graph: Graph) -> Iterator[Site | Decline]:
    found = list(_group_norms(graph))
    # The Add of another normalisation's beta belongs to that normalisation.
    taken = {node for norm in found for node in norm.nodes}
    taken.update(node for rows in layer_norms(graph) for node in rows.nodes)
    for norm in found:
        yield from attempt(_site, norm, taken)


def _site(norm: GroupNorm, taken: Container[Node]) -> Site:
    groups, channels = _sizes(norm)
    norms.require_epsilon(norm.anchor, norm.epsilon)
    source, grouping = _ungrouped(norm)
    silu = silu_after(norm.output)
    boundary = casts.boundary(norm.anchor, [source], silu[-1].output if silu else norm.output)
    (x,), addend = boundary.inputs, None
    nodes = [*norm.nodes, *silu, *boundary.casts_after]

    # The Add, casts and reshapes before the norm are fused too, unless something else reads them.
    before = [*boundary.casts_before, *grouping]
    add = x.made_by("Add")
    terms = _image_and_addend(add) if add and add not in taken else None
    is_image = x.shape == norm.output.shape
    if add and terms and is_image and is_sealed([add, *before, *nodes], nodes[-1].output):
        (x, addend), before = terms, [add, *before]
    if is_sealed([*before, *nodes], nodes[-1].output):
        nodes = [*before, *nodes]

    found = _Match(norm, groups, channels, x, addend, grouping, bool(silu), boundary, nodes)
    reshapes = [node for node in (*grouping, norm.ungrouping) if node and node.op in RESHAPES]
    targets = [] if is_image else [value for node in reshapes for value in node.inputs[1:]]
    operands = (x, addend, norm.gamma, norm.beta, norm.group_scale, norm.group_shift, *targets)
    return Site(
        norm.anchor,
        nodes=nodes,
        inputs=[value for value in operands if value],
        outputs=[boundary.output],
        rewrite=lambda writer, _: _rewrite(writer, found),
    )


def _sizes(norm: GroupNorm) -> tuple[int, int]:
    """Returns the numbers of groups and channels, if each group is whole channels of one image.

    Reshapes keep the order of elements, so it is enough that they keep N and that G divides C.
    """
    grouped, image = norm.input.shape, norm.output.shape
    if grouped is None or image is None:
        raise Decline(norm.anchor, "shape", f"the rank around {norm.input.name!r} is unknown")
    if len(image) not in SPEC.ranks:
        raise Decline(norm.anchor, "shape", f"its result has rank {len(image)}, not 3 to 8")
    groups, channels = norm.groups, image[1]
    if not isinstance(groups, int) or not isinstance(channels, int) or min(groups, channels) < 1:
        reason = f"the groups or the channels of {dims.describe(image)} have no fixed number"
        raise Decline(norm.anchor, "shape", reason)
    if channels % groups or grouped[0] != image[0]:
        reason = (
            f"the {groups} groups of {dims.describe(grouped)} aren't known to be whole channels "
            f"of one image of {dims.describe(image)}"
        )
        raise Decline(norm.anchor, "shape", reason)
    lengths = [(norm.group_scale, groups), (norm.group_shift, groups)]
    for value, length in (*lengths, (norm.gamma, channels), (norm.beta, channels)):
        if value and (value.shape is None or dims.product(value.shape) != length):
            reason = f"{value.name!r} has shape {dims.describe(value.shape)}, not [{length}]"
            raise Decline(norm.anchor, "operand", reason)
    return groups, channels


def _ungrouped(norm: GroupNorm) -> tuple[Value, list[Node]]:
    """Walks back to the nearest tensor of the result's shape, or else stays at the norm's input."""
    image = norm.output.shape
    source, views = trace(norm.input, lambda node: is_view(node) and node.output.shape != image)
    return (source, views) if source.shape == image else (norm.input, [])


def _image_and_addend(add: Node) -> tuple[Value, Value] | None:
    shape = add.output.shape or ()
    for image, addend in (add.inputs, add.inputs[::-1]):
        if image.shape == shape and addend.shape is not None and len(shape) in SPEC.ranks:
            _, channels, *pixels = (1,) * (len(shape) - len(addend.shape)) + addend.shape
            if channels == shape[1] and set(pixels) == {1}:
                return image, addend
    return None


def _rewrite(writer: Writer, found: _Match) -> Node:
    norm, boundary = found.norm, found.boundary
    image, views = found.x, [found.x]
    for node in found.grouping:
        if node.op in RESHAPES:
            views.append(writer.repeat(node, views[-1]))
    if image.shape != norm.output.shape and norm.ungrouping:
        image = writer.repeat(norm.ungrouping, views[-1])
    x = writer.cast(image, boundary.dtype)
    inputs = [x, *norms.affine(writer, *_gamma_and_beta(writer, found), found.channels, x)]
    if found.addend:
        inputs.append(writer.cast(_as_rows(writer, found.addend, found.channels), x.dtype))
    plugin = add_plugin(
        writer,
        SPEC.plugin,
        inputs,
        groups=found.groups,
        epsilon=float(norm.epsilon),
        activation="silu" if found.with_silu else "none",
        with_addend=int(found.addend is not None),
    )
    writer.redirect_shape_readers(found.nodes[:-1], *views, image)
    writer.replace(boundary.output, writer.cast(plugin.output, boundary.output.dtype))
    return plugin


def _gamma_and_beta(writer: Writer, found: _Match) -> tuple[Value | None, Value | None]:
    """Multiplies the scale and shift of each group into those of its channels."""
    norm = found.norm
    if not norm.group_scale and not norm.group_shift:
        return norm.gamma, norm.beta
    group_of = writer.ints(np.arange(found.channels) // (found.channels // found.groups))
    wide = Value("", dtypes.FP32)
    gamma, beta = norms.affine(writer, norm.gamma, norm.beta, found.channels, wide)
    scale, shift = (
        writer.op("Mul", writer.op("Gather", value, group_of), gamma)
        for value in norms.affine(writer, norm.group_scale, norm.group_shift, found.groups, wide)
    )
    return scale, writer.op("Add", shift, beta)


def _as_rows(writer: Writer, addend: Value, channels: int) -> Value:
    """Returns the addend as (N,C), preferably the tensor from before the model unsqueezed it."""
    rows, _ = trace(addend, lambda node: node.op in RESHAPES and node.output.rank != 2)
    is_rows = rows.shape is not None and rows.shape[1:] == (channels,)
    return rows if is_rows else writer.reshape(addend, [-1, channels])


def _output_types(node: Node) -> list[TensorType]:
    expected = ["X", "gamma", "beta"] + ["addend"] * node.attrs["with_addend"]
    require(len(node.inputs) == len(expected), f"the inputs {', '.join(expected)}")
    x, gamma, beta, *addends = node.inputs
    shape, groups = casts.checked_shape(x, SPEC.ranks), node.attrs["groups"]
    norms.check_parameters(node, gamma, beta, shape[1])
    divides = groups > 0 and (isinstance(shape[1], str) or shape[1] % groups == 0)
    require(divides, "a number of groups that divides the channels")
    for addend in addends:
        fits = any(not dims.conflict(addend.shape, (n, shape[1])) for n in (shape[0], 1))
        require(fits and addend.dtype == x.dtype, "an addend of X's type, (N,C) or (1,C)")
    return [(x.dtype, shape)]


def _define(writer: Writer, node: Node) -> list[Value]:
    x, gamma, beta, *addends = (writer.cast(value, dtypes.FP32) for value in node.inputs)
    for addend in addends:
        x = writer.op("Add", x, writer.reshape(addend, [0, 0, *[1] * (len(x.shape or ()) - 2)]))
    groups, epsilon, activation = (node.attrs[n] for n in ("groups", "epsilon", "activation"))
    y = norms.write_group_norm(
        writer, x, gamma, beta, groups, epsilon, with_silu=activation == "silu"
    )
    return [writer.cast(y, node.inputs[0].dtype)]


FUSION = plugin_fusion(SPEC, _match, _output_types, _define)
