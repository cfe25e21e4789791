r"""A projection onto the classes and its loss, with no logits in between.

x   weight
 \   /
 MatMul  bias                       x
    \    /                          |
     Add                     Slice, Reshape  weight  labels  bias
      |                 =>           \         |       |     /
Slice, Reshape  labels                  LinearCrossEntropy
       \        /
     cross entropy
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from trt_fuse.graph_passes.fusions.base import add_plugin, plugin_fusion
from trt_fuse.graph_passes.fusions.common import loss_sites
from trt_fuse.graph_passes.fusions.common.casts import checked_shape, require_floats
from trt_fuse.graph_passes.ir import dims, dtypes, loss_formula
from trt_fuse.graph_passes.ir.graph import Graph, Node, TensorType, Value, require
from trt_fuse.graph_passes.ir.writer import Writer
from trt_fuse.graph_passes.match.cross_entropy import losses
from trt_fuse.graph_passes.match.loss import Loss
from trt_fuse.graph_passes.match.product import (
    Product,
    Route,
    product_of,
    require_no_lora,
    route_from_product,
)
from trt_fuse.graph_passes.match.site import Decline, Site
from trt_fuse.graph_passes.match.walks import (
    CASTS,
    RESHAPES,
    casts_from,
    is_float_cast,
    is_vector_along,
    origin,
    permutation,
)
from trt_fuse.plugins.ops.linear_cross_entropy.spec import SPEC

Move = Callable[[Writer, Value], Value]

_ARITHMETIC = ("Add", "Mul", "Div", "Sub", "Tanh")
_BETWEEN_PRODUCT_AND_LOSS = (*CASTS, *RESHAPES, *_ARITHMETIC, "Transpose", "Slice", "Gather")


@dataclass(frozen=True)
class Stage:
    """The logits after `node`, one step between the product and the loss.

    Slicing or reshaping the rows of the logits equals doing so to the rows of the hidden states,
    which are far narrower. `move` does that, to a tensor whose hidden axis is last.
    """

    node: Node
    shape: dims.Shape
    axis: int  # of the classes
    move: Move | None = None  # what `node` does to the hidden states, if anything


@dataclass(frozen=True)
class Projection:
    product: Product
    bias: Value | None
    stages: Sequence[Stage]  # the first is the product's


def _projection_of(start: Node, route: Route) -> Projection:
    """Reads the steps after the product. Each may only add a bias, or move or drop rows."""
    require_no_lora(start, start, route)
    product, shape = product_of(start), _shape_after(start)
    stages = [Stage(start, shape, len(shape) - 1)]
    bias = product.addend and _as_bias(product.addend, start, stages[0])
    for node, logits in route:
        last = stages[-1]
        if node.op == "Add" and bias is None:
            bias = _as_bias(node.inputs[node.inputs[0] is logits], node, last)
            stages.append(Stage(node, last.shape, last.axis))
        elif is_float_cast(node):
            stages.append(Stage(node, last.shape, last.axis))
        elif node.op in _MOVES:
            stages.append(_MOVES[node.op](node, last))
        else:
            reason = f"the {node.op} {node.label!r} changes the logits after their projection"
            raise Decline(node, "operand", reason)
    return Projection(product, bias, stages)


def _shape_after(node: Node) -> dims.Shape:
    if node.output.shape is None:
        raise Decline(node, "shape", f"the rank of {node.output.name!r} is unknown")
    return node.output.shape


def _as_bias(addend: Value, node: Node, stage: Stage) -> Value:
    if not is_vector_along(addend, stage.axis, Value("", shape=stage.shape)):
        shape = dims.describe(addend.shape)
        raise Decline(node, "operand", f"{addend.name!r}, of shape {shape}, isn't one bias a class")
    return addend


def _row_axis(axis: int, stage: Stage) -> int:
    return axis - (axis > stage.axis)


def _transposed(node: Node, last: Stage) -> Stage:
    perm = permutation(node)
    rows = [_row_axis(axis, last) for axis in perm if axis != last.axis]

    def move(writer: Writer, x: Value) -> Value:
        return x if rows == sorted(rows) else writer.op("Transpose", x, perm=[*rows, len(rows)])

    return Stage(node, _shape_after(node), perm.index(last.axis), move)


def _sliced(node: Node, last: Stage) -> Stage:
    given = node.input(3)
    if given is None or given.constant is None:
        raise Decline(node, "axis", f"the Slice {node.label!r} doesn't name constant axes")
    axes = _cut_axes(given.constant.tolist(), node, last)

    def move(writer: Writer, x: Value) -> Value:
        rows = writer.constant(axes, given.dtype)
        return writer.op("Slice", x, *node.inputs[1:3], rows, *filter(None, [node.input(4)]))

    shape = list(_shape_after(node))
    shape[last.axis] = last.shape[last.axis]
    return Stage(node, tuple(shape), last.axis, move)


def _gathered(node: Node, last: Stage) -> Stage:
    (axis,), shape = _cut_axes([node.attrs["axis"]], node, last), _shape_after(node)
    added = len(shape) - len(last.shape)
    return Stage(
        node,
        shape,
        last.axis + added * (axis < last.axis),
        lambda writer, x: writer.op("Gather", x, node.inputs[1], axis=axis),
    )


def _cut_axes(axes: list[int], node: Node, last: Stage) -> list[int]:
    axes = [axis % len(last.shape) for axis in axes]
    if last.axis in axes:
        raise Decline(node, "axis", f"the {node.op} {node.label!r} takes only some of the classes")
    return [_row_axis(axis, last) for axis in axes]


def _reshaped(node: Node, last: Stage) -> Stage:
    shape = _shape_after(node)
    wanted = last.shape[last.axis], dims.product(last.shape[last.axis + 1 :])
    axes = [i for i, size in enumerate(shape) if (size, dims.product(shape[i + 1 :])) == wanted]
    if not axes or not (move := _regrouping(node, last, shape, axes[-1])):
        reason = f"the {node.op} {node.label!r} isn't known to keep each row of classes whole"
        raise Decline(node, "shape", reason)
    return Stage(node, shape, axes[-1], move)


def _regrouping(node: Node, last: Stage, shape: dims.Shape, axis: int) -> Move | None:
    """Returns a move that reshapes the hidden states to the rows of `shape`."""
    rows = [size if isinstance(size, int) else -1 for size in dims.without(shape, axis)]
    if rows.count(-1) <= 1 and 0 not in rows:
        return lambda writer, x: _with_rows(writer, x, writer.ints(rows))
    if node.op in ("Squeeze", "Unsqueeze") and node.axes:
        classes = last.axis if node.op == "Squeeze" else axis
        axes = [each - (each > classes) for each in node.axes]
        return None if classes in node.axes else lambda writer, x: writer.along(node.op, x, axes)
    if node.op != "Reshape":
        return None
    # A 0 copies a size by its place, and only the axes before the classes have kept theirs.
    target, allowzero = node.inputs[1], node.attrs.get("allowzero")
    later = [] if target.data is None else target.data.tolist()[min(axis, last.axis) :]
    if not allowzero and 0 in later[axis <= last.axis :]:
        return None
    places = [i for i in range(len(shape)) if i != axis]
    attrs = {"allowzero": 1} if allowzero else {}
    return lambda writer, x: _with_rows(
        writer, x, writer.op("Gather", target, writer.ints(places)), **attrs
    )


def _with_rows(writer: Writer, x: Value, rows: Value, **attrs: int) -> Value:
    hidden = writer.along("Unsqueeze", writer.size(x, -1), [0])
    target = writer.op("Concat", rows, hidden, axis=0)
    if target.constant is not None:
        target = writer.ints(target.constant)
    return writer.op("Reshape", x, target, **attrs)


_MOVES: dict[str, Callable[[Node, Stage], Stage]] = {
    **dict.fromkeys(RESHAPES, _reshaped),
    "Gather": _gathered,
    "Slice": _sliced,
    "Transpose": _transposed,
}


def _match(graph: Graph) -> Iterator[Site | Decline]:
    """Matches losses after a product with one matrix. softmax_cross_entropy reports on others."""
    for loss in losses(graph):
        if isinstance(loss, Decline) or loss.log_probs.from_probabilities:
            continue
        form = loss.log_probs
        start, route = route_from_product(form.logits, _BETWEEN_PRODUCT_AND_LOSS) or (None, [])
        if start and start.inputs[1].rank == 2 and (start.inputs[0].rank or 0) >= 2:
            view = [(form.view, form.view.inputs[0])] if form.view else []
            try:
                yield _site(graph, loss, _projection_of(start, route + view))
            except Decline as decline:
                yield Decline(loss.anchor, decline.code, decline.reason)


def _site(graph: Graph, loss: Loss, projection: Projection) -> Site:
    loss_sites.require_fusible(loss)
    _require_plain(loss, projection)
    product, steps = projection.product, [stage.node for stage in projection.stages]
    casts = casts_from(loss.log_probs.logits, loss.nodes)
    nodes = list(dict.fromkeys([*steps, *casts, *loss.nodes]))
    _require_unread(graph, nodes, loss)
    operands = [product.a, product.b, projection.bias, loss.labels]
    operands += [loss.ignore.labels] if loss.ignore else []
    operands += [value for s in projection.stages if s.move for value in s.node.inputs[1:]]
    return Site(
        loss.anchor,
        nodes,
        inputs=[value for value in operands if value and value.name],
        outputs=[loss.output],
        rewrite=lambda writer, _: _rewrite(writer, loss, projection, nodes),
    )


def _require_plain(loss: Loss, projection: Projection) -> None:
    extras = {"soft labels": loss.is_soft, "class weights": loss.weights, "smoothing": loss.uniform}
    if extra := next((name for name, is_there in extras.items() if is_there), None):
        raise Decline(loss.anchor, "operand", f"the loss has {extra}")
    if loss.axis != projection.stages[-1].axis:
        raise Decline(loss.anchor, "axis", "the classes aren't the axis that the projection makes")
    x, bias = projection.product.a, projection.bias
    require_floats(loss.anchor, x, *(stage.node.output for stage in projection.stages))
    if any(len(stage.shape) not in SPEC.ranks for stage in projection.stages):
        raise Decline(loss.anchor, "shape", "its logits don't keep a rank of 2 to 8")
    if bias and not dtypes.holds(x.dtype, origin(bias).dtype):
        reason = f"{bias.name!r} would have to be rounded to {dtypes.name(x.dtype)}"
        raise Decline(loss.anchor, "dtype", reason)


def _require_unread(graph: Graph, nodes: Sequence[Node], loss: Loss) -> None:
    """Declines if an intermediate is read elsewhere. Unlike the guards, it suggests --outputs."""
    inner = [v for node in nodes for v in node.outputs if v is not loss.output]
    if unwanted := [value.name for value in inner if value.escapes]:
        outputs = [output.name for output in graph.proto.output]
        if graph.parent is None and set(unwanted).issubset(outputs):
            others = ",".join(name for name in outputs if name not in unwanted)
            reason = f"{unwanted[0]!r} is an output of the graph; --outputs {others} drops it"
        else:
            reason = f"{unwanted[0]!r} is also read by, or from outside, the body of an If or Loop"
        raise Decline(loss.anchor, "outside_reader", reason)
    for value in inner:
        if reader := next((node for node in value.readers if node not in nodes), None):
            reason = f"{value.name!r} is also read by node {reader.label!r}"
            raise Decline(loss.anchor, "outside_reader", reason)


def _rewrite(writer: Writer, loss: Loss, projection: Projection, nodes: Sequence[Node]) -> Node:
    product, bias = projection.product, projection.bias
    weight = product.b if product.transpose_b else writer.op("Transpose", product.b, perm=[1, 0])
    classes = product.b, 0 if product.transpose_b else 1
    x, hidden = product.a, (product.a.shape or ())[-1]
    for stage in projection.stages:
        if stage.move and (moved := stage.move(writer, x)) is not x:
            x, moved.shape = moved, (*dims.without(stage.shape, stage.axis), hidden)
        _redirect_logits_shapes(writer, nodes, stage, x, classes)

    rows = list(range(len(loss.rows)))
    like_logits = x
    if loss.axis < len(rows):  # only its shape is read
        perm = [*rows[: loss.axis], len(rows), *rows[loss.axis :]]
        like_logits = writer.op("Transpose", x, perm=perm)
    labels, ignore_index = loss_sites.hard_labels(writer, loss, like_logits, classes)
    inputs = [x, weight, labels]
    if bias:
        bias = writer.cast(origin(bias), x.dtype)
        inputs.append(bias if bias.rank == 1 else writer.reshape(bias, [-1]))
    plugin = add_plugin(
        writer,
        SPEC.plugin,
        inputs,
        with_bias=int(bias is not None),
        reduction=loss.reduction,
        ignore_index=ignore_index,
    )
    loss_sites.replace_loss(writer, loss, plugin.output)
    return plugin


def _redirect_logits_shapes(
    writer: Writer, nodes: Sequence[Node], stage: Stage, x: Value, classes: tuple[Value, int]
) -> None:
    """Has the Shape nodes on this stage's logits read `x` and the weight instead."""
    weight, axis = classes
    places = list(range(len(stage.shape) - 1))
    places.insert(stage.axis, len(stage.shape) + axis)
    for value in (value for node in nodes for value in node.outputs):
        if value is stage.node.output or value.shape == stage.node.output.shape:
            writer.rebuild_shape_readers(value, [x, weight], places)


def _output_types(node: Node) -> list[TensorType]:
    count = 3 + node.attrs["with_bias"]
    require(len(node.inputs) == count, "the inputs X, weight, labels and, if with_bias, bias")
    x, weight, labels, *bias = node.inputs
    shape = checked_shape(x, SPEC.ranks)
    require(all(v.dtype == x.dtype for v in (weight, *bias)), "a weight and a bias of X's type")
    require(labels.dtype in dtypes.INDICES, "labels in INT32 or INT64")
    require(weight.rank == 2, "a weight of rank 2")
    classes, hidden = weight.shape or ()
    require(classes != 0 and not dims.differ(hidden, shape[-1]), "a weight of (classes, hidden)")
    require(not dims.conflict(labels.shape, shape[:-1]), "a label for each row of X")
    require(not any(dims.conflict(v.shape, (classes,)) for v in bias), "one bias for each class")
    return [(dtypes.FP32, shape[:-1] if node.attrs["reduction"] == "none" else (1,))]


def _define(writer: Writer, node: Node) -> list[Value]:
    """Keeps the product in X's type: in FP32, an engine without the plugin would be far slower."""
    x, weight, labels, *bias = node.inputs
    product = writer.op("MatMul", x, writer.op("Transpose", weight, perm=[1, 0]))
    logits, axis = writer.cast(product, dtypes.FP32), (x.rank or 0) - 1
    if bias:
        logits = writer.op("Add", logits, writer.cast(bias[0], dtypes.FP32))
    log_probs = loss_formula.softmax(writer, "LogSoftmax", logits, axis)
    return [loss_sites.define_loss(writer, node, log_probs, labels, axis)]


FUSION = plugin_fusion(SPEC, _match, _output_types, _define, supersedes=("softmax_cross_entropy",))
