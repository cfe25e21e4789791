"""Writes the inputs and attributes with which a plugin prepares a matched Q and K."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from trt_fuse.graph_passes.ir import dims, dtypes
from trt_fuse.graph_passes.ir.graph import Value
from trt_fuse.graph_passes.ir.writer import Writer
from trt_fuse.graph_passes.match.heads import PACKED, Side, Stream
from trt_fuse.graph_passes.match.qk import QueryKey
from trt_fuse.graph_passes.match.rotation import Entry, Table
from trt_fuse.graph_passes.match.walks import origin
from trt_fuse.plugins.ops.qk_rope.spec import SPEC, pairing


def write(writer: Writer, pair: QueryKey) -> tuple[list[Value], dict[str, Any]]:
    """Returns QKRoPE's inputs, and all of its attributes but `output_layout`."""
    dtype = type_of(pair)
    inputs = [writer.cast(stream.source.value, dtype) for stream in pair.streams]
    if pair.form.norm != "none":
        inputs += _weights(writer, pair.streams, dtype)
    if pair.form.rotation != "none":
        inputs += _tables(writer, pair.sides[0], dtype)
    for side in pair.sides:
        rebuild_shape_readers(writer, side)
    return inputs, _attributes(pair)


def type_of(pair: QueryKey) -> int:
    """Returns the type in which the plugin reads Q and K."""
    ends = [*(stream.source.value for stream in pair.streams), *pair.results]
    return dtypes.common_float([value.dtype for value in ends]) or dtypes.FP32


def _attributes(pair: QueryKey) -> dict[str, Any]:
    form = pair.form
    attributes = SPEC.defaults | {
        "norm": form.norm,
        "rotation": form.rotation,
        "rotary_size": form.rotary_size % form.head_size,
        "streams": form.streams,
        "input_layout": "packed" if form.layout == PACKED else form.layout,
    }
    del attributes["output_layout"]
    if form.norm != "none":
        attributes["epsilon"] = form.epsilon
    if form.layout == PACKED:
        for name, (stream, *_) in zip(("query", "key"), pair.sides, strict=True):
            attributes[f"{name}_heads"], attributes["head_size"] = stream.heads or (0, 0)
            attributes[f"{name}_offset"] = stream.offset or 0
    return attributes


def _parameter_type(values: Sequence[Value], dtype: int) -> int:
    return dtype if all(value.dtype == dtype for value in values) else dtypes.FP32


def _weights(writer: Writer, streams: Sequence[Stream], dtype: int) -> list[Value]:
    norms = [stream.norm for stream in streams if stream.norm]
    dtype = _parameter_type([origin(norm.gamma) for norm in norms if norm.gamma], dtype)
    widths = [int((norm.input.shape or ())[-1]) for norm in norms]
    return [
        writer.cast(writer.reshape(origin(norm.gamma), [width]), dtype)
        if norm.gamma
        else writer.constant(np.ones(width), dtype)
        for norm, width in zip(norms, widths, strict=True)
    ]


def _tables(writer: Writer, side: Side, dtype: int) -> list[Value]:
    """Returns cos and sin, with one entry for each pair if both of its channels read the same."""
    streams = side[:1] if side[0].is_rotated_jointly else side
    rotations = [(s.rotation, s.token_axis) for s in streams if s.rotation]
    dtype = _parameter_type([table.value for r, _ in rotations for table in r.tables], dtype)
    form = side[0].form
    partners, signs, _ = pairing(form.rotation, form.rotary_size)
    is_paired = all(
        entries == tuple(entries[partner] for partner in partners)
        for rotation, _ in rotations
        for entries in (rotation.cos, rotation.sin)
    )
    channels = np.flatnonzero(signs < 0) if is_paired else range(form.rotary_size)
    cos, sin = [], []
    for rotation, token_axis in rotations:
        cos.append(_table(writer, [rotation.cos[c] for c in channels], token_axis, dtype))
        sin.append(_table(writer, [rotation.sin[c] for c in channels], token_axis, dtype))
    return [_joined(writer, parts, 1) for parts in (cos, sin)]


def _table(writer: Writer, entries: Sequence[Entry], token_axis: int, dtype: int) -> Value:
    """Returns a (batch, tokens, entries) tensor. Most models hold just that already."""
    starts, width = {}, 0
    for table in dict.fromkeys(entry.table for entry in entries):
        starts[table], width = width, width + table.width
    parts = [writer.cast(_rows(writer, table, token_axis), dtype) for table in starts]
    rows = _joined(writer, parts, 2)
    columns = [starts[entry.table] + entry.column for entry in entries]
    if columns != list(range(width)):
        rows = writer.op("Gather", rows, writer.ints(columns), axis=2)
    if any(entry.sign < 0 for entry in entries):
        rows = writer.op("Mul", rows, writer.constant([entry.sign for entry in entries], dtype))
    return rows


def _rows(writer: Writer, table: Table, token_axis: int) -> Value:
    rows = table.value
    if missing := table.rank - len(rows.shape or ()):
        rows = writer.along("Unsqueeze", rows, range(missing))
    if table.positions:
        rows = writer.op("Gather", rows, table.positions)
    if (head_axis := 3 - token_axis) in table.order:
        rows = writer.along("Squeeze", rows, [table.order.index(head_axis)])
    is_flat = (rows.shape or ())[2:] == (table.width,)
    return rows if is_flat else writer.reshape(rows, [0, 0, table.width])


def _joined(writer: Writer, parts: Sequence[Value], axis: int) -> Value:
    return parts[0] if len(parts) == 1 else writer.op("Concat", *parts, axis=axis)


def rebuild_shape_readers(writer: Writer, side: Side) -> None:
    """Computes the shapes of the absorbed tensors from the inputs', so that those can go."""
    for stream in side:
        for index, (value, layout) in enumerate(stream.views[1:-1], 1):
            streams = side if index < stream.joined_at else (stream,)
            if value.shape_readers:
                replace_shape_readers(writer, value, [length(writer, streams, a) for a in layout])


def replace_shape_readers(writer: Writer, value: Value, lengths: Sequence[Value]) -> None:
    """Computes the Shape and Size nodes on `value` from the lengths of its axes."""
    readers, value.shape_readers = value.shape_readers, []
    for reader in readers:
        wanted = lengths[reader.attrs.get("start", 0) : reader.attrs.get("end")]
        sizes = writer.op("Concat", *wanted or [writer.ints([])], axis=0)
        if reader.op == "Size":
            sizes = writer.op("ReduceProd", sizes, keepdims=0)
        writer.replace(reader.output, sizes)


def length(writer: Writer, streams: Side, axis: str) -> Value:
    """Returns the length of the streams' joint axis of that name, as a vector of one."""
    count, size = streams[0].heads or (0, 0)
    known = {"h": count, "d": size, "c": dims.product([count, size])}.get(axis)
    if isinstance(known, int):
        return writer.ints([known])
    first, *others = (
        writer.op("Gather", writer.op("Shape", value), writer.ints([layout.index(axis)]))
        for value, layout in (stream.source for stream in streams[: 1 + (axis == "s")])
    )
    return writer.op("Add", first, *others) if others else first
