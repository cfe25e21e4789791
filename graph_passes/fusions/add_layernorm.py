r"""A residual sum, the bias of the layer before it, and the layer normalisation of that sum.

 X    bias
  \   /
   Add   residual            X   residual   bias
     \   /                    \     |      /
      Add             =>        AddLayerNorm
     /   \                       |Y     |sum
LayerNorm  next residual
"""

from collections.abc import Iterator

from trt_fuse.graph_passes.fusions.base import add_plugin, plugin_fusion
from trt_fuse.graph_passes.fusions.common import norms, rows
from trt_fuse.graph_passes.ir import dims, dtypes
from trt_fuse.graph_passes.ir.graph import Graph, Node, TensorType, Value, require
from trt_fuse.graph_passes.ir.writer import Writer
from trt_fuse.graph_passes.match.layer_norm import LayerNorm
from trt_fuse.graph_passes.match.residual import Residual, biased_residual_of
from trt_fuse.graph_passes.match.site import Decline, Site, attempt
from trt_fuse.plugins.ops.add_layernorm.spec import SPEC


def _match(graph: Graph) -> Iterator[Site | Decline]:
    survey = rows.survey(graph)
    for norm in survey.norms:
        if not norm.is_rms and (residual := biased_residual_of(norm, survey.taken)):
            yield from attempt(_site, norm, residual)


def _site(norm: LayerNorm, residual: Residual) -> Site | None:
    if norm.axes == (1,) and (norm.input.rank or 0) > 2:
        return None  # transpose_layernorm's site
    if residual.x.rank in (0, 1):
        raise Decline(norm.anchor, "shape", f"its input has rank {residual.x.rank}, not 2 to 8")
    return rows.site(_add_plugin, norm, residual, may_widen_terms=True)


def _add_plugin(writer: Writer, norm: LayerNorm, given: rows.Operands, with_sum: bool) -> Node:
    weights = norms.affine(writer, norm.gamma, norm.beta, given.channels, given.x)
    return add_plugin(
        writer,
        SPEC.plugin,
        [value for value in (given.x, given.branch, *weights, given.bias) if value],
        outputs=1 + with_sum,
        epsilon=float(norm.epsilon),
        with_bias=int(given.bias is not None),
        output_sum=int(with_sum),
    )


def _output_types(node: Node) -> list[TensorType]:
    expected = ["X", "residual", "gamma", "beta"] + ["bias"] * node.attrs["with_bias"]
    require(len(node.inputs) == len(expected), f"the inputs {', '.join(expected)}")
    x, residual, gamma, beta, *biases = node.inputs
    shape = rows.broadcast_shape(x, [residual], SPEC.ranks)
    require(residual.dtype == x.dtype, "the residual to have X's type")
    norms.check_parameters(node, gamma, beta, shape[-1])
    for bias in biases:
        fits = bias.dtype == x.dtype and not dims.conflict(bias.shape, shape[-1:])
        require(fits, "the bias to have X's type, and one element for each channel")
    return [(x.dtype, shape)] * (2 if node.attrs["output_sum"] else 1)


def _define(writer: Writer, node: Node) -> list[Value]:
    x, residual, gamma, beta, *biases = node.inputs
    total = writer.cast(x, dtypes.FP32)
    for term in (*biases, residual):  # the bias first, where TensorRT folds it into a MatMul
        total = writer.op("Add", total, writer.cast(term, dtypes.FP32))
    y = norms.write_layer_norm(writer, total, gamma, beta, node.attrs["epsilon"])
    return [writer.cast(value, x.dtype) for value in (y, total)][: len(node.outputs)]


FUSION = plugin_fusion(SPEC, _match, _output_types, _define)
