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

from trt_fuse.graph_passes.fusions.base import add_plugin, plugin_fusion
from trt_fuse.graph_passes.fusions.common import (
    attention_operands,
    casts,
    qk_definition,
    qk_operands,
)
from trt_fuse.graph_passes.ir import dims, dtypes
from trt_fuse.graph_passes.ir.graph import Graph, Node, TensorType, Value, require
from trt_fuse.graph_passes.ir.writer import Writer
from trt_fuse.graph_passes.match.attention import attention_nodes
from trt_fuse.graph_passes.match.channels import alike
from trt_fuse.graph_passes.match.dot_product import dot_product, head_counts
from trt_fuse.graph_passes.match.heads import HeadWalker
from trt_fuse.graph_passes.match.key_mask import MaskReader
from trt_fuse.graph_passes.match.prompts import InputTracer
from trt_fuse.graph_passes.match.site import Decline, Site, attempt
from trt_fuse.graph_passes.match.whole_attention import WholeAttention, whole_attention
from trt_fuse.graph_passes.pointwise.folded import constant_tensors
from trt_fuse.plugins.ops.attention_8bit.spec import (
    FEWEST_KEYS,
    HEAD_SIZES,
    LARGEST_HEAD_SIZE,
    SPEC,
    operands,
)
from trt_fuse.plugins.spec import FLOAT32_MAX


def _match(graph: Graph) -> Iterator[Site | Decline]:
    anchors = set(attention_nodes(graph, constant_tensors(graph)).values())
    if anchors:
        tools = HeadWalker(graph), MaskReader(graph), InputTracer(graph)
        for anchor in (node for node in graph.nodes if node in anchors and not node.fault):
            tries = [f for n in head_counts(anchor) for f in attempt(_site, anchor, n, *tools)]
            yield next((found for found in tries if isinstance(found, Site)), tries[0])


def _site(
    anchor: Node, heads: int, walker: HeadWalker, masks: MaskReader, tracer: InputTracer
) -> Site:
    core = dot_product(anchor, masks, heads)
    if (size := core.operands[0].layout.sizes["d"]) not in HEAD_SIZES:
        reason = f"its head size is {size}, not an even number up to {LARGEST_HEAD_SIZE}"
        raise Decline(anchor, "limit", reason)
    found = whole_attention(walker, core)
    _require_many_keys(found, tracer)
    if not np.finfo(np.float32).tiny <= found.scale <= FLOAT32_MAX:
        raise Decline(anchor, "operand", f"its scale is {found.scale:g}, not a positive number")
    _require_floats(found)
    mask_inputs = [value for mask in core.masks for value in mask.inputs]
    return Site(
        anchor,
        nodes=found.nodes,
        inputs=[*found.pair.inputs, *found.value.sources, *mask_inputs],
        outputs=[found.results[-1].value],
        rewrite=lambda writer, _: _rewrite(writer, found),
    )


def _require_many_keys(found: WholeAttention, tracer: InputTracer) -> None:
    anchor = found.core.anchor
    queries, keys = (operand.layout.sizes["s"] for operand in found.core.operands[:2])
    if isinstance(keys, int):
        if keys < FEWEST_KEYS:
            reason = f"it has {keys} keys, and 8 bits gain only from {FEWEST_KEYS}"
            raise Decline(anchor, "limit", reason)
    elif not alike(queries, keys) and tracer.is_prompt(found.key.sources, found.query.sources):
        raise Decline(anchor, "limit", "it is cross attention to a prompt, which has too few keys")


def _require_floats(found: WholeAttention) -> None:
    anchor, output = found.core.anchor, found.results[-1].value
    sources = [value for operand in found.operands for value in operand.sources]
    casts.require_floats(anchor, *sources, *found.pair.results, output)
    casts.require_no_rounding(anchor, found.nodes, [*sources, *found.pair.results, output])
    if not all(dtypes.holds(qk_operands.type_of(found.pair), v.dtype) for v in found.value.sources):
        raise Decline(anchor, "dtype", "the type of its Q and K can't hold its V")


def _rewrite(writer: Writer, found: WholeAttention) -> Node:
    inputs, attributes = attention_operands.write(writer, found)
    plugin = add_plugin(writer, SPEC.plugin, inputs, 1, **attributes)
    attention_operands.replace_result(writer, found, plugin.output)
    return plugin


def _output_types(node: Node) -> list[TensorType]:
    qk_inputs, values, mask = operands(node.inputs, node.attrs)
    (batch, tokens, heads, size), k = qk_definition.checked_shapes(node, qk_inputs)
    dtype, limit = node.inputs[0].dtype, LARGEST_HEAD_SIZE
    require(size in HEAD_SIZES, f"an even head size of at most {limit}")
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
