r"""The RMSNorm, the joining of two streams and the rotary embedding of an attention's Q and K.

 text Q   image Q      (and K alike)
   |         |
RMSNorm   RMSNorm             text Q  text K  image Q  image K
    \       /                      \     |      |     /
     Concat            =>              QKRoPE
       |                               |    |
    rotation                           Q    K
       |
   Transpose
"""

from collections.abc import Collection, Iterator

from trt_fuse.graph_passes.fusions.base import add_plugin, plugin_fusion
from trt_fuse.graph_passes.fusions.common import casts, qk_definition, qk_operands
from trt_fuse.graph_passes.ir import dims
from trt_fuse.graph_passes.ir.graph import Graph, Node, TensorType, Value
from trt_fuse.graph_passes.ir.writer import Writer
from trt_fuse.graph_passes.match.heads import PACKED
from trt_fuse.graph_passes.match.qk import QueryKey, query_key_pairs
from trt_fuse.graph_passes.match.rotation import of_dynamic_heads
from trt_fuse.graph_passes.match.site import Decline, Site, attempt
from trt_fuse.plugins.ops.qk_rope.spec import SPEC


def _match(graph: Graph) -> Iterator[Site | Decline]:
    found = list(query_key_pairs(graph))
    results = {value for pair in found if isinstance(pair, QueryKey) for value in pair.results}
    for pair in found:
        yield from attempt(_site, pair, results) if isinstance(pair, QueryKey) else [pair]
    for node, heads in of_dynamic_heads(graph):
        reason = f"{heads.name!r} has shape {dims.describe(heads.shape)}, with no fixed head size"
        yield Decline(node, "shape", reason)


def _site(pair: QueryKey, all_results: Collection[Value]) -> Site:
    ends = [*(stream.source.value for stream in pair.streams), *pair.results]
    casts.require_floats(pair.anchor, *ends)
    casts.require_no_rounding(pair.anchor, pair.nodes, ends)
    _require_no_cycle(pair, all_results)
    return Site(
        pair.anchor,
        nodes=pair.nodes,
        inputs=pair.inputs,
        outputs=pair.results,
        rewrite=lambda writer, _: _rewrite(writer, pair),
    )


def _require_no_cycle(pair: QueryKey, all_results: Collection[Value]) -> None:
    """No cycle can form if each site depends only on results that come before both of its own."""
    first = min(value.producer.position for value in pair.results if value.producer)
    pending, seen = pair.inputs, set()
    while pending:
        value = pending.pop()
        if (node := value.producer) is None or node.position < first or value in seen:
            continue
        if value in all_results:
            reason = f"its inputs depend on {value.name!r}, which may depend on its results"
            raise Decline(pair.anchor, "cycle", reason)
        seen.add(value)
        pending += (*node.inputs, *node.captures)


def _rewrite(writer: Writer, pair: QueryKey) -> Node:
    results = [side[0].result for side in pair.sides]
    layout = "bhsd" if all(result.layout[1] == "h" for result in results) else "bshd"
    inputs, attributes = qk_operands.write(writer, pair)
    plugin = add_plugin(writer, SPEC.plugin, inputs, 2, **attributes, output_layout=layout)
    for (old, wanted), y in zip(results, plugin.outputs, strict=True):
        if wanted == PACKED:
            heads, size = map(int, (y.shape or ())[2:])
            y = writer.reshape(y, [0, 0, heads * size])
        elif wanted != layout:
            y = writer.op("Transpose", y, perm=[layout.index(axis) for axis in wanted])
        writer.replace(old, writer.cast(y, old.dtype))
    return plugin


def _output_types(node: Node) -> list[TensorType]:
    order = ["bshd".index(axis) for axis in node.attrs["output_layout"]]
    shapes = qk_definition.checked_shapes(node, node.inputs)
    return [(node.inputs[0].dtype, tuple(shape[axis] for axis in order)) for shape in shapes]


def _define(writer: Writer, node: Node) -> list[Value]:
    results = qk_definition.write(writer, node, node.inputs, node.attrs["output_layout"])
    return [writer.cast(y, node.inputs[0].dtype) for y in results]


FUSION = plugin_fusion(SPEC, _match, _output_types, _define)
