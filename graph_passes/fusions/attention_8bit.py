r"""Non-causal attention in 8 bits, with whatever `qk_rope` would do to its Q and K.

 Q     K
  \   /
  MatMul                 Q  K  V  mask
    |                     \ |  | /
 Softmax   V     =>     Attention8Bit
      \   /
      MatMul
        |
Transpose, Reshape
"""

from collections.abc import Iterator

import numpy as np

from trt_fuse.graph_passes.fusions.base import plugin_fusion
from trt_fuse.graph_passes.fusions.common import qk_definition
from trt_fuse.graph_passes.ir import dims, dtypes
from trt_fuse.graph_passes.ir.graph import Graph, Node, TensorType, Value, require
from trt_fuse.graph_passes.ir.writer import Writer
from trt_fuse.graph_passes.match.site import Decline, Site
from trt_fuse.plugins.ops.attention_8bit.spec import LARGEST_HEAD_SIZE, SPEC, operands


def _match(graph: Graph) -> Iterator[Site | Decline]:
    yield from ()


def _output_types(node: Node) -> list[TensorType]:
    qk_inputs, values, mask = operands(node.inputs, node.attrs)
    (batch, tokens, heads, size), k = qk_definition.checked_shapes(node, qk_inputs)
    dtype, limit = node.inputs[0].dtype, LARGEST_HEAD_SIZE
    require(size in range(2, limit + 1, 2), f"an even head size of at most {limit}")
    require(not dims.differ(batch, k[0]), "Q and K to have one batch size")
    is_fixed = isinstance(heads, int) and isinstance(k[2], int) and k[2] > 0
    require(is_fixed and int(heads) % int(k[2]) == 0, "fixed heads, with Q's a multiple of K's")
    for key, value in zip(qk_inputs[1::2], values, strict=False):
        require(value.dtype == dtype, "V in Q's type")
        wanted = qk_definition.head_shape(node, key, "key")
        agrees = not dims.conflict(qk_definition.head_shape(node, value, "value"), wanted)
        require(agrees, "V with K's batch, tokens, heads and head size")
    if mask:
        fits = mask.rank == 2 and not all(dims.conflict(mask.shape, (n, k[1])) for n in (1, batch))
        require(fits and mask.dtype == dtypes.INT32, "an INT32 mask of shape (batch or 1, keys)")
    return [(dtype, (batch, tokens, int(heads) * int(size)))]


def _define(writer: Writer, node: Node) -> list[Value]:
    """Writes exact attention. The products stay in Q's type, so that TensorRT fuses them."""
    qk_inputs, values, mask = operands(node.inputs, node.attrs)
    dtype = node.inputs[0].dtype
    query, key = qk_definition.checked_shapes(node, qk_inputs)
    heads, key_heads, size = int(query[2]), int(key[2]), int(query[3])
    q, k = qk_definition.write(writer, node, qk_inputs, "bhsd")
    q = writer.op("Mul", q, writer.constant(node.attrs["scale"] or size**-0.5, dtypes.FP32))
    q, k = writer.cast(q, dtype), writer.cast(k, dtype)
    parts = [qk_definition.unpacked(writer, node, value, "value") for value in values]
    if node.attrs["value_layout"] != "bhsd":
        parts = [writer.op("Transpose", part, perm=[0, 2, 1, 3]) for part in parts]
    v = parts[0] if len(parts) == 1 else writer.op("Concat", *parts, axis=2)
    if key_heads != heads:
        shared = writer.ints(np.arange(heads) * key_heads // heads)
        k, v = (writer.op("Gather", x, shared, axis=1) for x in (k, v))
    scores = writer.op("MatMul", q, writer.op("Transpose", k, perm=[0, 1, 3, 2]))
    if mask:
        # A sample with no key gets the mean of V's rows, which are then all zeros.
        scores = _masked(writer, scores, mask, [1, 2], -65504 if dtype == dtypes.FP16 else -1e30)
        v = _masked(writer, v, mask, [1, 3], 0)
    y = writer.op("MatMul", writer.op("Softmax", scores, axis=3), v)
    return [writer.reshape(writer.op("Transpose", y, perm=[0, 2, 1, 3]), [0, 0, heads * size])]


def _masked(writer: Writer, x: Value, mask: Value, new_axes: list[int], fill: float) -> Value:
    keep = writer.cast(writer.along("Unsqueeze", mask, new_axes), dtypes.BOOL)
    return writer.op("Where", keep, x, writer.constant(fill, x.dtype))


FUSION = plugin_fusion(SPEC, _match, _output_types, _define, supersedes=("qk_rope",))
