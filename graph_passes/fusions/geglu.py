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

from trt_fuse.graph_passes.fusions.base import add_plugin, plugin_fusion
from trt_fuse.graph_passes.fusions.common import casts, gating
from trt_fuse.graph_passes.ir import dims, dtypes
from trt_fuse.graph_passes.ir.graph import Graph, Node, TensorType, Value, require
from trt_fuse.graph_passes.ir.writer import Writer
from trt_fuse.graph_passes.match.gated_activation import (
    GELU_OPS,
    GatedActivation,
    gated_activations,
)
from trt_fuse.graph_passes.match.site import Decline, Site, attempt
from trt_fuse.graph_passes.match.slices import cuts_of, is_first_half
from trt_fuse.plugins.ops.geglu.spec import SPEC


def _match(graph: Graph) -> Iterator[Site | Decline]:
    for product in gated_activations(graph, GELU_OPS):
        yield from attempt(_site, product)


def _site(product: GatedActivation) -> Site | None:
    anchor, cuts = product.anchor, cuts_of(product.value, product.gate)
    if not cuts:
        return None
    x = cuts[0].inputs[0]
    if x.shape is None or x.rank not in SPEC.ranks or product.output.rank != x.rank:
        reason = f"{x.name!r} and the result aren't known to have one rank, from 1 to 8"
        raise Decline(anchor, "shape", reason)
    gate_first = is_first_half(anchor, x, product.gate, product.value)
    boundary = casts.boundary(anchor, [x], product.output)
    nodes = [*cuts, *product.nodes, *boundary.casts_after]

    def rewrite(writer: Writer, _: bool) -> Node:
        source = writer.cast(boundary.inputs[0], boundary.dtype)
        form = "tanh" if product.activation == "gelu_tanh" else "none"
        plugin = add_plugin(
            writer, SPEC.plugin, [source], approximate=form, gate_first=int(gate_first)
        )
        writer.redirect_shape_readers(boundary.casts_before, *boundary.inputs)
        writer.redirect_shape_readers(nodes[:-1], plugin.output)
        writer.replace(boundary.output, writer.cast(plugin.output, boundary.output.dtype))
        return plugin

    return Site(anchor, nodes, boundary.inputs, [boundary.output], rewrite)


def _output_types(node: Node) -> list[TensorType]:
    require(len(node.inputs) == 1, "the one input X")
    (x,) = node.inputs
    *rows, width = casts.checked_shape(x, SPEC.ranks)
    require(isinstance(width, str) or width % 2 == 0, "X's last axis to have an even length")
    half = dims.quotient(width, 2)
    return [(x.dtype, (*rows, dims.unknown() if half is None else half))]


def _define(writer: Writer, node: Node) -> list[Value]:
    (x,) = node.inputs
    halves = gating.halves(writer, writer.cast(x, dtypes.FP32))
    activation = "gelu_tanh" if node.attrs["approximate"] == "tanh" else "gelu"
    y = gating.gated(writer, halves, node.attrs["gate_first"], activation)
    return [writer.cast(y, x.dtype)]


FUSION = plugin_fusion(SPEC, _match, _output_types, _define)
