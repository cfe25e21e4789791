"""Writes the inputs and attributes of a plugin for a whole attention, and restores its result."""

import functools
from collections.abc import Sequence
from typing import Any

from trt_fuse.graph_passes.fusions.common import qk_operands
from trt_fuse.graph_passes.ir import dims, dtypes
from trt_fuse.graph_passes.ir.graph import Value
from trt_fuse.graph_passes.ir.writer import Writer
from trt_fuse.graph_passes.match.heads import PACKED, Side
from trt_fuse.graph_passes.match.layouts import Layout, Placed
from trt_fuse.graph_passes.match.whole_attention import WholeAttention
from trt_fuse.plugins.ops.attention_8bit.spec import SPEC


def write(writer: Writer, found: WholeAttention) -> tuple[list[Value], dict[str, Any]]:
    """Returns Attention8Bit's inputs and attributes."""
    inputs, attributes = qk_operands.write(writer, found.pair)
    inputs += [writer.cast(value, inputs[0].dtype) for value in found.value.sources]
    if found.core.masks:
        inputs.append(_mask(writer, found))
    attributes |= {"scale": found.scale, "with_mask": int(bool(found.core.masks))}
    value = found.value.side[0]
    if value.source.layout == PACKED:
        attributes["key_heads"], attributes["head_size"] = value.heads or (0, 0)
        attributes |= {"value_layout": "packed", "value_offset": value.offset or 0}
    else:
        attributes["value_layout"] = value.source.layout
    _rebuild_shape_readers(writer, found)
    return inputs, SPEC.defaults | attributes


def replace_result(writer: Writer, found: WholeAttention, y: Value) -> None:
    """Arranges the plugin's (batch, tokens, heads x size) as the site's output is."""
    old, layout = found.results[-1].value, found.results[-1].layout
    if layout.order != Layout.of("bshd", layout.sizes).order:
        order = [*(role for role in "bshd" if role not in layout.order), *layout.order]
        heads = writer.reshape(y, [0, 0, layout.sizes["h"], layout.sizes["d"]])
        y = writer.op("Transpose", heads, perm=["bshd".index(role) for role in order])
    if not layout.fits("b", "s", "hd"):
        lengths = _lengths(writer, layout, found.query.side, found.key.side)
        y = writer.op("Reshape", y, writer.op("Concat", *lengths, axis=0))
    writer.replace(old, writer.cast(y, old.dtype))


def _mask(writer: Writer, found: WholeAttention) -> Value:
    keys = qk_operands.length(writer, found.key.side, "s")
    kept = (writer.cast(mask.write(writer), dtypes.INT32) for mask in found.core.masks)
    rows = (writer.op("Flatten", writer.op("Expand", keep, keys), axis=-1) for keep in kept)
    return functools.reduce(functools.partial(writer.op, "Mul"), rows)


def _rebuild_shape_readers(writer: Writer, found: WholeAttention) -> None:
    """Computes the shapes of the absorbed tensors from the inputs', so that those can go."""
    qk_operands.rebuild_shape_readers(writer, found.value.side)
    groups: list[tuple[Sequence[Placed], Side]] = [(x.path, x.side) for x in found.operands]
    groups.append(((*found.core.scores, *found.results[:-1]), found.query.side))
    absorbed = set(found.nodes)
    for tensors, side in groups:
        for placed in tensors:
            if placed.value.producer in absorbed and placed.value.shape_readers:
                lengths = _lengths(writer, placed.layout, side, found.key.side)
                qk_operands.replace_shape_readers(writer, placed.value, lengths)


def _lengths(writer: Writer, layout: Layout, side: Side, keys: Side) -> list[Value]:
    """Returns the length of each axis, as a vector of one."""

    def of_role(role: str) -> Value:
        if isinstance(size := layout.sizes[role], int):
            return writer.ints([size])
        return qk_operands.length(writer, *((keys, "s") if role == "t" else (side, role)))

    def of_axis(axis: str) -> Value:
        if isinstance(size := dims.product(layout.sizes[role] for role in axis), int):
            return writer.ints([size])
        return functools.reduce(functools.partial(writer.op, "Mul"), map(of_role, axis))

    return [of_axis(axis) for axis in layout.axes]
