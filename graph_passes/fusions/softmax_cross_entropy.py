"""A log-softmax, and the loss that is taken from it.

logits
   |
LogSoftmax  labels                  logits  labels
   |    \\   |                          |      |
   |     pick or Mul      =>      SoftmaxCrossEntropy
   |        |                         |extra   |loss
 other    sum, Neg, mean            other
"""

from collections.abc import Iterator

from trt_fuse.graph_passes.fusions.base import add_plugin, plugin_fusion
from trt_fuse.graph_passes.fusions.common import loss_sites
from trt_fuse.graph_passes.ir import dims, dtypes, loss_formula
from trt_fuse.graph_passes.ir.graph import Graph, Node, TensorType, Value, require
from trt_fuse.graph_passes.ir.loss_nodes import loss_shape
from trt_fuse.graph_passes.ir.writer import Writer
from trt_fuse.graph_passes.match.cross_entropy import losses
from trt_fuse.graph_passes.match.loss import Loss
from trt_fuse.graph_passes.match.site import Decline, Site, attempt
from trt_fuse.graph_passes.match.walks import RESHAPES, is_exact_cast, origin, trace
from trt_fuse.plugins.ops.softmax_cross_entropy.spec import NO_IGNORE_INDEX, SPEC


def _match(graph: Graph) -> Iterator[Site | Decline]:
    for found in losses(graph):
        yield from [found] if isinstance(found, Decline) else attempt(_site, found)


def _site(loss: Loss) -> Site:
    loss_sites.require_fusible(loss)
    form = loss.log_probs
    operands = [form.logits, loss.labels, loss.weights, loss.ignore.labels if loss.ignore else None]
    return Site(
        loss.anchor,
        nodes=loss.nodes,
        inputs=[*filter(None, operands), *(form.view.inputs[1:] if form.view else ())],
        outputs=[loss.output],
        optional=_optional(loss),
        rewrite=lambda writer, with_extra: _rewrite(writer, loss, with_extra),
    )


def _optional(loss: Loss) -> list[Value]:
    """Returns the softmax or log-softmax, and what is computed from it without the labels."""
    form = loss.log_probs
    if form.written is None or (loss.is_soft and not loss.aligned):
        return []
    first = form.written[0]
    assert first.producer is not None
    labelled = [node.position for node, factor in form.factors if factor is not loss.weights]
    span = range(first.producer.position + 1, min(labelled, default=loss.anchor.position))
    return [first, *(node.output for node in form.nodes if node.position in span)]


def _rewrite(writer: Writer, loss: Loss, with_extra: bool) -> Node:
    form, scale = loss.log_probs, loss_sites.scale_of(loss)
    logits = writer.repeat(form.view, form.logits) if form.view else form.logits
    for value in (value for node in loss.nodes for value in node.outputs):
        if substitute := next((v for v in (form.logits, logits) if v.shape == value.shape), None):
            writer.move_shape_readers(value, substitute)

    written = form.written if with_extra else None
    if written:
        source, axis = writer.cast(logits, written[0].dtype), loss.axis
    else:
        source, axis = _as_stored(writer, logits, loss)
    if loss.is_soft:
        source, labels = _soft_operands(writer, source, loss)
        ignore_index = NO_IGNORE_INDEX
    else:
        labels, ignore_index = loss_sites.hard_labels(writer, loss, logits, (logits, loss.axis))
    inputs = [source, labels]
    if loss.weights:
        weights = _storable(writer, loss.weights, source)
        inputs.append(weights if weights.rank == 1 else writer.reshape(weights, [-1]))
    plugin = add_plugin(
        writer,
        SPEC.plugin,
        inputs,
        outputs=1 + with_extra,
        axis=axis,
        weighted=int(len(inputs) == 3),
        reduction=loss.reduction,
        ignore_index=ignore_index,
        label_smoothing=1 + loss.picked / scale,
        from_probabilities=int(form.from_probabilities),
        extra_output=written[1] if written else "none",
    )
    loss_sites.replace_loss(writer, loss, plugin.output)
    if written:
        writer.replace(written[0], writer.cast(plugin.outputs[1], written[0].dtype))
    return plugin


def _as_stored(writer: Writer, logits: Value, loss: Loss) -> tuple[Value, int]:
    """Returns the logits and their class axis from before any widening cast or transpose."""
    axis = loss.axis
    if (transpose := logits.made_by("Transpose")) and not loss.is_soft:
        perm = transpose.attrs.get("perm", range(len(loss.shape))[::-1])
        others = dims.without(tuple(perm), axis)
        if list(others) == sorted(others) and transpose.inputs[0].rank == len(loss.shape):
            logits, axis = transpose.inputs[0], perm[axis]
    stored, steps = trace(logits, lambda node: node.op in RESHAPES or is_exact_cast(node))
    if stored.dtype == logits.dtype or stored.dtype not in dtypes.PLUGIN_FLOATS:
        return logits, axis
    for node in steps:
        stored = writer.repeat(node, stored) if node.op in RESHAPES else stored
    stored.shape = logits.shape
    return stored, axis


def _storable(writer: Writer, value: Value, logits: Value) -> Value:
    narrow = origin(value)
    return narrow if narrow.dtype == logits.dtype else writer.cast(value, dtypes.FP32)


def _soft_operands(writer: Writer, logits: Value, loss: Loss) -> tuple[Value, Value]:
    assert loss.labels is not None
    labels = _storable(writer, loss.labels, logits)
    if loss.aligned:
        return logits, labels
    # Mul would have broadcast an axis that turns out to have length 1.
    return (
        writer.op("Expand", logits, writer.op("Shape", labels)),
        writer.op("Expand", labels, writer.op("Shape", logits)),
    )


def _output_types(node: Node) -> list[TensorType]:
    count = 2 + node.attrs["weighted"]
    require(len(node.inputs) == count, "the inputs logits, labels and, if weighted, weights")
    logits, labels, *weights = node.inputs
    attrs, floats = node.attrs, (logits.dtype, dtypes.FP32)
    require(logits.dtype in dtypes.PLUGIN_FLOATS, "logits that are FP32, FP16 or BF16")
    require(logits.rank in SPEC.ranks, "logits of a known rank, from 2 to 8")
    assert logits.rank is not None
    require(labels.dtype in (*dtypes.INDICES, *floats), "labels in INT32, INT64, FP32 or as logits")
    require(all(w.dtype in floats for w in weights), "weights that are FP32 or of the logits' type")
    require(-logits.rank <= attrs["axis"] < logits.rank, "an axis that the logits have")
    has_extra = attrs["extra_output"] != "none"
    require(not (has_extra and attrs["from_probabilities"]), "extra_output to be none")
    axis = attrs["axis"] % logits.rank
    shape = loss_shape(logits, labels, node.input(2), axis, attrs["reduction"])
    types: list[TensorType] = [(dtypes.FP32, shape or (1,)), (logits.dtype, logits.shape)]
    return types[: 1 + has_extra]


def _define(writer: Writer, node: Node) -> list[Value]:
    logits, attrs = node.inputs[0], node.attrs
    axis, wide = attrs["axis"] % (logits.rank or 1), writer.cast(logits, dtypes.FP32)
    if attrs["from_probabilities"]:
        log_probs = writer.op("Log", wide)
    else:
        log_probs = loss_formula.softmax(writer, "LogSoftmax", wide, axis)
    extras = {"weights": node.input(2), "smoothing": attrs["label_smoothing"]}
    loss = loss_sites.define_loss(writer, node, log_probs, node.inputs[1], axis, **extras)
    is_softmax = attrs["extra_output"] == "softmax"
    extra = loss_formula.softmax(writer, "Softmax", wide, axis) if is_softmax else log_probs
    return [loss, writer.cast(extra, logits.dtype)][: len(node.outputs)]


FUSION = plugin_fusion(SPEC, _match, _output_types, _define)
