"""Writes out a GroupNormalization with one group, which the parser takes for an instance norm."""

from trt_fuse.graph_passes.ir import dtypes
from trt_fuse.graph_passes.ir.graph import Graph, Node, Value
from trt_fuse.graph_passes.ir.writer import Writer
from trt_fuse.graph_passes.repairs.profile_shapes import ProfileShapes
from trt_fuse.graph_passes.repairs.rule import Fix, rewrite, rule


@rule("single_group_norm", ["GroupNormalization"])
def single_group_norm(graph: Graph, node: Node, profile: ProfileShapes) -> Fix | None:
    if node.attrs.get("num_groups") != 1 or len(node.inputs) != 3:
        return None
    summary = (
        "has one group, which TensorRT imports as one group a channel. "
        "Wrote it as an InstanceNormalization between two Reshapes."
    )
    return rewrite(graph, node, summary, lambda writer: [_write_out(writer, node)])


def _write_out(writer: Writer, node: Node) -> Value:
    """Uses PyTorch's spelling of a group norm, which the `groupnorm` fusion matches."""
    source, scale, bias = node.inputs
    x = source if source.rank is not None else writer.reshape(source, [0, 0, -1])
    wide = dtypes.FP64 if x.dtype == dtypes.FP64 else dtypes.FP32
    # Before opset 21 they hold a number for each group, and from then on for each channel.
    is_per_group = scale.shape == bias.shape == (1,)
    if is_per_group:
        operands = [writer.cast(scale, wide), writer.cast(bias, wide)]
    else:
        operands = [writer.constant([1], wide), writer.constant([0], wide)]
    rows = writer.cast(writer.reshape(x, [0, 1, -1]), wide)
    y = writer.op("InstanceNormalization", rows, *operands, epsilon=node.attrs.get("epsilon", 1e-5))
    y = writer.cast(y, x.dtype) if x.dtype else writer.op("CastLike", y, x)
    y = writer.op("Reshape", y, writer.op("Shape", x))
    if not is_per_group:
        per_channel = [-1] + [1] * ((x.rank or 3) - 2)
        y = writer.op("Mul", y, writer.reshape(scale, per_channel))
        y = writer.op("Add", y, writer.reshape(bias, per_channel))
    return y if x is source else writer.op("Reshape", y, writer.op("Shape", source))
