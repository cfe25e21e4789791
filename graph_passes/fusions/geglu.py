r"""One half of a tensor times the GELU of its other half.

  X (...,2H)
      |                   X
    Split                 |
   /     \       =>     GeGLU
value    Gelu             |
   \     /
     Mul
"""

from collections.abc import Iterator
from dataclasses import dataclass

from trt_fuse.graph_passes.fusions.base import (
    add_plugin,
    plugin_fusion,
)
from trt_fuse.graph_passes.fusions.common import casts
from trt_fuse.graph_passes.ir import dims, dtypes
from trt_fuse.graph_passes.ir.graph import Graph, Node, TensorType, Value, require
from trt_fuse.graph_passes.ir.writer import Writer
from trt_fuse.graph_passes.match import gated_gelu
from trt_fuse.graph_passes.match.gated_gelu import GatedGelu
from trt_fuse.graph_passes.match.site import Decline, Site, attempt
from trt_fuse.graph_passes.match.slices import TO_THE_END, columns_of
from trt_fuse.graph_passes.match.walks import origin
from trt_fuse.plugins.ops.geglu.spec import SPEC


@dataclass(frozen=True)
class _Match:
    product: GatedGelu
    gate_first: bool
    boundary: casts.Boundary
    nodes: list[Node]


def _match(graph: Graph) -> Iterator[Site | Decline]:
    for product in gated_gelu.gated_gelus(graph):
        yield from attempt(_site, product)


def _site(product: GatedGelu) -> Site | None:
    anchor, parts = product.anchor, (product.value, product.gate)
    cuts = [cut for part in parts if (cut := part.made_by("Split", "Slice"))]
    if len(cuts) != 2 or origin(cuts[0].inputs[0]) is not origin(cuts[1].inputs[0]):
        return None
    x = cuts[0].inputs[0]
    if x.shape is None or x.rank not in SPEC.ranks or product.output.rank != x.rank:
        reason = f"{x.name!r} and the result aren't known to have one rank, from 1 to 8"
        raise Decline(anchor, "shape", reason)
    width = x.shape[-1]
    if not isinstance(width, int):
        raise Decline(anchor, "shape", f"the last axis of {x.name!r} has no fixed length")
    value, gate = (columns_of(anchor, part, width) for part in parts)
    first, second = range(width // 2), range(width // 2, width)
    if width % 2 or not width or (value, gate) not in ((first, second), (second, first)):
        spans = " and ".join(f"{span.start}:{span.stop}" for span in (value, gate))
        raise Decline(anchor, "shape", f"columns {spans} aren't the two halves of {width}")

    boundary = casts.boundary(anchor, [x], product.output)
    nodes = [*dict.fromkeys(cuts), *product.nodes, *boundary.casts_after]
    found = _Match(product, gate == first, boundary, nodes)
    return Site(
        anchor,
        nodes=nodes,
        inputs=boundary.inputs,
        outputs=[boundary.output],
        rewrite=lambda writer, _: _rewrite(writer, found),
    )


def _rewrite(writer: Writer, found: _Match) -> Node:
    boundary = found.boundary
    plugin = add_plugin(
        writer,
        SPEC.plugin,
        [writer.cast(boundary.inputs[0], boundary.dtype)],
        outputs=1,
        approximate=found.product.approximate,
        gate_first=int(found.gate_first),
    )
    writer.redirect_shape_readers(boundary.casts_before, *boundary.inputs)
    writer.redirect_shape_readers(found.nodes[:-1], plugin.output)
    writer.replace(boundary.output, writer.cast(plugin.output, boundary.output.dtype))
    return plugin


def _output_types(node: Node) -> list[TensorType]:
    require(len(node.inputs) == 1, "the one input X")
    (x,) = node.inputs
    *rows, width = casts.checked_shape(x, SPEC.ranks)
    require(isinstance(width, str) or width % 2 == 0, "X's last axis to have an even length")
    half = dims.quotient(width, 2)
    return [(x.dtype, (*rows, dims.unknown() if half is None else half))]


def _define(writer: Writer, node: Node) -> list[Value]:
    def apply(op: str, value: Value, number: float) -> Value:
        return writer.op(op, value, writer.constant(number, dtypes.FP32))

    (x,) = node.inputs
    middle = writer.op("Div", writer.reshape(writer.size(x, -1), [1]), writer.ints([2]))
    halves = [
        writer.op("Slice", writer.cast(x, dtypes.FP32), start, stop, writer.ints([-1]))
        for start, stop in ((writer.ints([0]), middle), (middle, writer.ints([TO_THE_END])))
    ]
    value, gate = halves[::-1] if node.attrs["gate_first"] else halves
    if node.attrs["approximate"] == "tanh":
        cubic = apply("Mul", apply("Pow", gate, 3), gated_gelu.TANH_CUBIC)
        curve = writer.op(
            "Tanh", apply("Mul", writer.op("Add", gate, cubic), gated_gelu.TANH_SLOPE)
        )
    else:
        curve = writer.op("Erf", apply("Div", gate, 1 / gated_gelu.ERF_SLOPE))
    gelu = apply("Mul", writer.op("Mul", gate, apply("Add", curve, 1)), 0.5)
    return [writer.cast(writer.op("Mul", value, gelu), x.dtype)]


FUSION = plugin_fusion(SPEC, _match, _output_types, _define)
