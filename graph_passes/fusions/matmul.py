r"""A matrix product with one matrix `b` (`matmul`), or with a batch of them (`bmm`).

        b
        |
a   Transpose            a   b
 \   /           =>       \ /
 MatMul               DenseMatMul or BatchedMatMul
"""

from functools import partial

from trt_fuse.graph_passes.fusions.base import Fusion, add_plugin, plugin_fusion
from trt_fuse.graph_passes.fusions.common.casts import require_floats
from trt_fuse.graph_passes.fusions.common.single_ops import known_shape, match_each
from trt_fuse.graph_passes.ir import dims, dtypes
from trt_fuse.graph_passes.ir.graph import Node, TensorType, Value, require
from trt_fuse.graph_passes.ir.writer import Writer
from trt_fuse.graph_passes.match.product import PRODUCTS, last_two_swapped, product_of
from trt_fuse.graph_passes.match.site import Decline, Site
from trt_fuse.graph_passes.match.walks import only_reader
from trt_fuse.plugins.ops.matmul.spec import SPEC
from trt_fuse.plugins.spec import OpSpec


def _site(op: str, is_batched: bool, node: Node) -> Site:
    product = product_of(node)
    a, b, transpose = product.a, product.b, product.transpose
    require_floats(node, a, b)
    left, right = (known_shape(node, value, SPEC.ranks) for value in (a, b))
    if is_batched and left[:-2] != right[:-2]:
        shapes = " and ".join(dims.describe(value.shape) for value in node.inputs)
        raise Decline(node, "shape", f"the batch axes of {shapes} aren't known to be equal")

    def rewrite(writer: Writer, _: bool) -> Node:
        if transpose:
            writer.rebuild_shape_readers(transpose.output, [b], last_two_swapped(len(right)))
        plugin = add_plugin(writer, op, [a, b], transpose_b=int(product.transpose_b))
        result = plugin.output
        if product.addend:
            result = writer.op("Add", result, product.addend)
        writer.replace(node.output, result)
        return plugin

    nodes = [transpose, node] if transpose and only_reader(transpose.output) is node else [node]
    return Site(node, nodes, [a, b, *filter(None, [product.addend])], [node.output], rewrite)


def _output_types(is_batched: bool, node: Node) -> list[TensorType]:
    require(len(node.inputs) == 2, "the inputs A and B")
    a, b = node.inputs
    require(a.dtype == b.dtype in dtypes.PLUGIN_FLOATS, "A and B of one type: FP32, FP16 or BF16")
    if is_batched:
        require(a.rank == b.rank in SPEC.ranks[1:], "A and B of one known rank, from 3 to 8")
    else:
        require(
            a.rank in SPEC.ranks and b.rank == 2, "A of a known rank from 2 to 8, and B of rank 2"
        )
    left, (*batch, depth, columns) = a.shape or (), b.shape or ()
    if node.attrs["transpose_b"]:
        depth, columns = columns, depth
    require(not dims.differ(left[-1], depth), "A and B with equal inner extents")
    require(not any(map(dims.differ, left, batch)), "A and B with equal batch extents")
    return [(a.dtype, (*left[:-1], columns))]


def _define(writer: Writer, node: Node) -> list[Value]:
    a, b = node.inputs
    if node.attrs["transpose_b"]:
        b = writer.op("Transpose", b, perm=last_two_swapped(b.rank or 2))
    return [writer.op("MatMul", a, b)]


def product_fusion(spec: OpSpec, *, is_batched: bool) -> Fusion:
    """Returns the fusion of the products whose `b` has batch axes, or else of the others."""

    def is_wanted(node: Node) -> bool:
        return node.op in PRODUCTS and ((node.inputs[1].rank or 0) > 2) == is_batched

    site = partial(_site, spec.plugin, is_batched)
    match = partial(match_each, is_wanted=is_wanted, site_of=site)
    return plugin_fusion(spec, match, partial(_output_types, is_batched), _define)


FUSION = product_fusion(SPEC, is_batched=False)
