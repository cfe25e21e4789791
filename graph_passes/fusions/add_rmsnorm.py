r"""A residual sum, and the RMSNorm of that sum.

   X   residual              X   residual
    \   /                     \   /
     Add            =>      AddRMSNorm
    /   \                    |Y     |sum
RMSNorm  next residual
"""

from collections.abc import Iterator

from trt_fuse.graph_passes.fusions.base import add_plugin, plugin_fusion
from trt_fuse.graph_passes.fusions.common import norms, rows
from trt_fuse.graph_passes.ir import dtypes
from trt_fuse.graph_passes.ir.graph import Graph, Node, TensorType, Value, require
from trt_fuse.graph_passes.ir.writer import Writer
from trt_fuse.graph_passes.match.layer_norm import LayerNorm
from trt_fuse.graph_passes.match.residual import clamp_before, residual_of
from trt_fuse.graph_passes.match.rms_norm import with_epsilon_outside
from trt_fuse.graph_passes.match.site import Decline, Site, attempt
from trt_fuse.plugins.ops.add_rmsnorm.spec import SPEC


def _match(graph: Graph) -> Iterator[Site | Decline]:
    survey = rows.survey(graph)
    for norm in survey.norms:
        if norm.is_rms and (residual := residual_of(norm, survey.taken)):
            yield from attempt(rows.site, _add_plugin, norm, residual)
        elif norm.is_rms and (clamp := clamp_before(norm)):
            reason = f"the {clamp.op} {clamp.label!r} clamps its sum, which the plugin doesn't do"
            yield Decline(norm.anchor, "operand", reason)
    for last, x in with_epsilon_outside(graph):
        if x.made_by("Add"):
            yield Decline(last, "operand", "it adds its epsilon after the square root, not before")


def _add_plugin(writer: Writer, norm: LayerNorm, given: rows.Operands, with_sum: bool) -> Node:
    assert given.branch is not None
    gamma, _ = norms.affine(writer, norm.gamma, None, given.channels, given.x)
    return add_plugin(
        writer,
        SPEC.plugin,
        [given.x, given.branch, gamma],
        outputs=1 + with_sum,
        epsilon=float(norm.epsilon),
        output_sum=int(with_sum),
    )


def _output_types(node: Node) -> list[TensorType]:
    require(len(node.inputs) == 3, "the inputs X, residual and gamma")
    x, residual, gamma = node.inputs
    shape = rows.broadcast_shape(x, [residual], SPEC.ranks)
    require(residual.dtype == x.dtype, "the residual to have X's type")
    norms.check_parameters(node, gamma, gamma, shape[-1])
    return [(x.dtype, shape)] * (1 + node.attrs["output_sum"])


def _define(writer: Writer, node: Node) -> list[Value]:
    x, residual, gamma = (writer.cast(value, dtypes.FP32) for value in node.inputs)
    total = writer.op("Add", x, residual)
    y = writer.op("Mul", norms.write_rms_norm(writer, total, node.attrs["epsilon"]), gamma)
    return [writer.cast(value, node.inputs[0].dtype) for value in (y, total)][: len(node.outputs)]


FUSION = plugin_fusion(SPEC, _match, _output_types, _define)
