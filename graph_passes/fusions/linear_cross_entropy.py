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

from collections.abc import Iterator, Sequence

from trt_fuse.graph_passes.fusions import softmax_cross_entropy
from trt_fuse.graph_passes.fusions.base import Fusion, add_plugin, require_choice, require_flags
from trt_fuse.graph_passes.fusions.common import loss_sites
from trt_fuse.graph_passes.fusions.common.casts import checked_shape, require_floats
from trt_fuse.graph_passes.ir import dims, dtypes, loss_formula
from trt_fuse.graph_passes.ir.graph import Graph, Node, TensorType, Value, require
from trt_fuse.graph_passes.ir.writer import Writer
from trt_fuse.graph_passes.match.cross_entropy import losses
from trt_fuse.graph_passes.match.loss import Loss
from trt_fuse.graph_passes.match.projection import Projection, Stage, projection_of, route_to
from trt_fuse.graph_passes.match.site import Decline, Site
from trt_fuse.graph_passes.match.walks import casts_from, origin

_OP = "LinearCrossEntropy"


def _match(graph: Graph) -> Iterator[Site | Decline]:
    """A loss with no projection isn't a near miss, and softmax_cross_entropy reports its own."""
    for loss in losses(graph):
        if isinstance(loss, Decline) or loss.log_probs.from_probabilities:
            continue
        form = loss.log_probs
        if found := route_to(form.logits):
            start, route = found
            view = [(form.view, form.view.inputs[0])] if form.view else []
            try:
                yield _site(graph, loss, projection_of(start, route + view))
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
    if any(len(stage.shape) not in loss_sites.RANKS for stage in projection.stages):
        raise Decline(loss.anchor, "shape", "its logits don't keep a rank of 2 to 8")
    if bias and not dtypes.holds(x.dtype, origin(bias).dtype):
        reason = f"{bias.name!r} would have to be rounded to {dtypes.name(x.dtype)}"
        raise Decline(loss.anchor, "dtype", reason)


def _require_unread(graph: Graph, nodes: Sequence[Node], loss: Loss) -> None:
    """Decided here, not by the guards, so that softmax_cross_entropy can have the site instead."""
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
        _measure_without_logits(writer, nodes, stage, x, classes)

    rows = list(range(len(loss.rows)))
    like_logits = x
    if loss.axis < len(rows):  # it is only measured
        perm = [*rows[: loss.axis], len(rows), *rows[loss.axis :]]
        like_logits = writer.op("Transpose", x, perm=perm)
    labels, ignore_index = loss_sites.hard_labels(writer, loss, like_logits, classes)
    inputs = [x, weight, labels]
    if bias:
        bias = writer.cast(origin(bias), x.dtype)
        inputs.append(bias if bias.rank == 1 else writer.reshape(bias, [-1]))
    plugin = add_plugin(
        writer,
        _OP,
        inputs,
        outputs=1,
        with_bias=int(bias is not None),
        reduction=loss.reduction,
        ignore_index=ignore_index,
    )
    loss_sites.replace_loss(writer, loss, plugin.output)
    return plugin


def _measure_without_logits(
    writer: Writer, nodes: Sequence[Node], stage: Stage, x: Value, classes: tuple[Value, int]
) -> None:
    """Whatever has this stage's shape gets its sizes from `x` and the weight."""
    weight, axis = classes
    places = list(range(len(stage.shape) - 1))
    places.insert(stage.axis, len(stage.shape) + axis)
    for value in (value for node in nodes for value in node.outputs):
        if value is stage.node.output or value.shape == stage.node.output.shape:
            writer.rebuild_shape_readers(value, [x, weight], places)


def _output_types(node: Node) -> list[TensorType]:
    require_flags(node, "with_bias")
    require_choice(node, "reduction", loss_formula.REDUCTIONS)
    loss_sites.require_ignore_index(node)
    count = 3 + node.attrs["with_bias"]
    require(len(node.inputs) == count, "the inputs X, weight, labels and, if with_bias, bias")
    x, weight, labels, *bias = node.inputs
    shape = checked_shape(x, loss_sites.RANKS)
    require(all(v.dtype == x.dtype for v in (weight, *bias)), "a weight and a bias of X's type")
    require(labels.dtype in dtypes.INDICES, "labels in INT32 or INT64")
    require(weight.rank == 2, "a weight of rank 2")
    classes, hidden = weight.shape or ()
    require(classes != 0 and not dims.differ(hidden, shape[-1]), "a weight of (classes, hidden)")
    require(not dims.conflict(labels.shape, shape[:-1]), "a label for each row of X")
    require(not any(dims.conflict(v.shape, (classes,)) for v in bias), "one bias for each class")
    return [(dtypes.FP32, shape[:-1] if node.attrs["reduction"] == "none" else (1,))]


def _define(writer: Writer, node: Node) -> list[Value]:
    """The product stays in X's type: in FP32, an engine without the plugin would be far slower."""
    x, weight, labels, *bias = node.inputs
    product = writer.op("MatMul", x, writer.op("Transpose", weight, perm=[1, 0]))
    logits, axis = writer.cast(product, dtypes.FP32), (x.rank or 0) - 1
    if bias:
        logits = writer.op("Add", logits, writer.cast(bias[0], dtypes.FP32))
    reduction = node.attrs["reduction"]
    loss = loss_formula.cross_entropy(
        writer,
        loss_formula.softmax(writer, "LogSoftmax", logits, axis),
        labels,
        None,
        axis=axis,
        reduction=reduction,
        ignore_index=loss_sites.ignore_index_of(node),
    )
    return [loss if reduction == "none" else writer.along("Unsqueeze", loss, [0])]


FUSION = Fusion(
    name="linear_cross_entropy",
    op=_OP,
    attributes={"with_bias": int, "reduction": str, "ignore_index": int},
    match=_match,
    output_types=_output_types,
    define=_define,
    supersedes=softmax_cross_entropy.FUSION.name,
)
