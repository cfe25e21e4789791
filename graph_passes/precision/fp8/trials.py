"""Adds a trial to a model for each layer: what changes if that layer alone is rounded to FP8.

A trial repeats the product on rounded operands, and then the nodes from there to the next layer.
The product's own error is a poor guide. Attention multiplies the error of a query by the size of
its scores, while a residual sum dilutes that of a branch.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import onnx

from trt_fuse.graph_passes.io.model_io import Model
from trt_fuse.graph_passes.ir import dtypes
from trt_fuse.graph_passes.ir.graph import Graph, Node, Value
from trt_fuse.graph_passes.ir.order import arrange
from trt_fuse.graph_passes.ir.writer import Writer
from trt_fuse.graph_passes.precision.formats import NARROW_TYPES
from trt_fuse.graph_passes.precision.fp8.layers import Layer, float_layers
from trt_fuse.graph_passes.precision.fp8.rounding import HEADROOM
from trt_fuse.graph_passes.precision.ops import values_read
from trt_fuse.graph_passes.view import copy_of, open_view
from trt_fuse.plugins.spec import FP8_MAX


@dataclass(frozen=True)
class Trial:
    """The names of a trial's results. An error has a mean square and a variance for each row."""

    peak: str  # of the layer's input
    own_error: str
    next_error: str  # where the next layer reads it


def with_trials(model: Model, layers: Sequence[Layer]) -> tuple[Model, list[Trial]]:
    """Returns a copy of `model` that also runs the trial of each layer."""
    model = copy_of(model)
    graph = open_view(model)
    readers = {layer.node for _, layer in float_layers(graph)}
    readers.update(n for n in graph.nodes if n.op in ("Conv", "ConvTranspose") or n.bodies)
    trials, added_after = [], defaultdict[Node, list[onnx.NodeProto]](list)
    for layer in layers:
        product = graph.values[layer.node.output.name].inputs[0]
        route, end = _route_to_next(graph, product, readers)
        trials.append(_trial(Writer(graph, product), product, layer.output_axis, route, end))
        added_after[[product, *route][-1]] += (node.proto for node in graph.added)
        graph.added.clear()
    arrange(graph.proto.node, [p for n in graph.nodes for p in (n.proto, *added_after[n])])
    return model, trials


def _route_to_next(
    graph: Graph, product: Node, layers: Collection[Node]
) -> tuple[list[Node], Value]:
    """Returns the nodes from `product` to the first input of a layer or output, and that tensor."""
    reached, passed, end = {product.output}, [], product.output
    for node in graph.nodes[product.position + 1 :]:
        if read := [value for value in values_read(node) if value in reached]:
            if node in layers:
                end = read[0]
                break
            reached.update(node.outputs)
            passed.append(node)
    else:
        end = next((value for value in graph.results if value in reached), end)
    if end.dtype not in dtypes.FLOATS or not end.rank:
        return [], product.output
    needed, route = {end}, []
    for node in reversed(passed):
        if not needed.isdisjoint(node.outputs):
            needed.update(node.inputs)
            route.append(node)
    return route[::-1], end


def _trial(writer: Writer, product: Node, axis: int, route: Sequence[Node], end: Value) -> Trial:
    x, weight = (writer.cast(value, dtypes.FP32) for value in product.inputs[:2])
    base = NARROW_TYPES[product.output.dtype]

    def rounded(value: Value, peak: Value, headroom: int) -> Value:
        scale = writer.op("Mul", peak, writer.constant(headroom / FP8_MAX, dtypes.FP32))
        scale = writer.op("Max", scale, writer.constant(base.smallest_normal, dtypes.FP32))
        levels = writer.cast(writer.op("Div", value, scale), dtypes.FP8)
        return writer.cast(
            writer.op("Mul", writer.cast(levels, dtypes.FP32), scale), base.onnx_type
        )

    peak = writer.op("ReduceMax", writer.op("Abs", x), keepdims=0)
    weight_peaks = writer.along("ReduceMax", writer.op("Abs", weight), [1 - axis])
    operands = [rounded(x, peak, HEADROOM), rounded(weight, weight_peaks, 1), *product.inputs[2:]]
    copies = {product.output: writer.copy(product, operands).output}
    for node in route:
        copy = writer.copy(node, [copies.get(value, value) for value in node.inputs])
        copies.update(zip(node.outputs, copy.outputs, strict=True))
    own, following = (_row_errors(writer, copies[v], v).name for v in (product.output, end))
    return Trial(peak.name, own, following)


def _row_errors(writer: Writer, actual: Value, expected: Value) -> Value:
    def mean_square(a: Value, b: Value) -> Value:
        difference = writer.op("Sub", a, b)
        return writer.along("ReduceMean", writer.op("Mul", difference, difference), [-1])

    actual, expected = (writer.cast(value, dtypes.FP32) for value in (actual, expected))
    variance = mean_square(expected, writer.along("ReduceMean", expected, [-1]))
    return writer.op("Concat", mean_square(actual, expected), variance, axis=-1)
