"""A softmax or its logarithm, with the constant that scales its input.

    x
    |
Mul or Div              x
    |          =>       |
 Softmax           AxisSoftmax
"""

from functools import partial

from trt_fuse.graph_passes.fusions.base import add_plugin, plugin_fusion
from trt_fuse.graph_passes.fusions.common import casts
from trt_fuse.graph_passes.fusions.common.single_ops import known_shape, match_each
from trt_fuse.graph_passes.ir import dtypes, loss_formula
from trt_fuse.graph_passes.ir.graph import Node, TensorType, Value, require
from trt_fuse.graph_passes.ir.writer import Writer
from trt_fuse.graph_passes.match.log_probs import constant_factor
from trt_fuse.graph_passes.match.site import Site
from trt_fuse.graph_passes.match.walks import CASTS, MAX_STEPS, only_reader
from trt_fuse.plugins.ops.softmax.spec import SPEC

_OPS = ("Softmax", "LogSoftmax")


def _site(node: Node) -> Site:
    casts.require_floats(node, node.inputs[0])
    rank = len(known_shape(node, node.inputs[0], SPEC.ranks))
    axis = node.attrs["axis"] % rank
    unscaled, scale, scaling = _unscaled(node.inputs[0])
    boundary = casts.boundary(node, [unscaled], node.output)
    (x,), nodes = boundary.inputs, [*scaling, node, *boundary.casts_after]

    def rewrite(writer: Writer, _: bool) -> Node:
        writer.redirect_shape_readers([*boundary.casts_before, *nodes], x)
        source = writer.cast(x, boundary.dtype)
        spans_axes = writer.opset < loss_formula.FIRST_OPSET_WITH_SOFTMAX_AXIS and axis < rank - 1
        plugin = add_plugin(
            writer,
            SPEC.plugin,
            [writer.op("Flatten", source, axis=axis) if spans_axes else source],
            axis=1 if spans_axes else axis,
            log=int(node.op == "LogSoftmax"),
            scale=scale,
        )
        result = plugin.output
        if spans_axes:
            result = writer.op("Reshape", result, writer.op("Shape", x))
        writer.replace(boundary.output, writer.cast(result, boundary.output.dtype))
        return plugin

    return Site(node, nodes, [x], [boundary.output], rewrite)


def _unscaled(value: Value) -> tuple[Value, float, list[Node]]:
    """Walks back over constant factors with no other reader. Returns x, the scale and the nodes."""
    found: tuple[Value, float, list[Node]] = (value, 1.0, [])
    scale, steps = 1.0, list[Node]()
    while len(steps) < MAX_STEPS and only_reader(value):
        node = value.made_by("Mul", "Div", "Neg", *CASTS)
        if node is None:
            break
        value = node.inputs[node.op == "Mul" and node.inputs[0].scalar is not None]
        factor = constant_factor(node, value)
        if factor is None or value.dtype not in dtypes.PLUGIN_FLOATS:
            break
        scale, steps = scale * factor, [node, *steps]
        if node.op not in CASTS and 1e-30 < abs(scale) < 1e30:
            found = (value, scale, steps)
    return found


def _output_types(node: Node) -> list[TensorType]:
    require(len(node.inputs) == 1, "one input")
    shape = casts.checked_shape(node.inputs[0], SPEC.ranks)
    require(-len(shape) <= node.attrs["axis"] < len(shape), "an axis that X has")
    return [(node.inputs[0].dtype, shape)]


def _define(writer: Writer, node: Node) -> list[Value]:
    (x,), attrs = node.inputs, node.attrs
    wide = writer.cast(x, dtypes.FP32)
    if attrs["scale"] != 1:
        wide = writer.op("Mul", wide, writer.constant(attrs["scale"], dtypes.FP32))
    op, axis = "LogSoftmax" if attrs["log"] else "Softmax", attrs["axis"] % (x.rank or 1)
    return [writer.cast(loss_formula.softmax(writer, op, wide, axis), x.dtype)]


_match = partial(match_each, is_wanted=lambda node: node.op in _OPS, site_of=_site)
FUSION = plugin_fusion(SPEC, _match, _output_types, _define)
