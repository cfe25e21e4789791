"""Checks the inputs of a node that has QKRoPE's attributes, and prepares its Q and K in ONNX."""

from collections.abc import Sequence

from trt_fuse.graph_passes.ir import dims, dtypes
from trt_fuse.graph_passes.ir.dims import Shape
from trt_fuse.graph_passes.ir.graph import Node, Value, require
from trt_fuse.graph_passes.ir.writer import Writer
from trt_fuse.graph_passes.match.slices import TO_THE_END
from trt_fuse.plugins.ops.qk_rope.spec import operands

_SIDES = ("query", "key")


def checked_shapes(node: Node, inputs: Sequence[Value]) -> list[Shape]:
    """Returns the batch, tokens, heads and head size of Q and of K. Raises Fault if invalid."""
    attrs = node.attrs
    count = 2 * attrs["streams"] * (1 + (attrs["norm"] != "none"))
    count += 2 * (attrs["rotation"] != "none")
    require(len(inputs) == count, f"{count} inputs with these attributes")
    heads, weights, tables = operands(inputs, attrs["streams"], attrs["norm"])
    dtype = heads[0].dtype
    is_alike = dtype in dtypes.PLUGIN_FLOATS and all(x.dtype == dtype for x in heads)
    require(is_alike, "Q and K to have one type: FP32, FP16 or BF16")
    for name, group in (("the norms' weights", weights), ("cos and sin", tables)):
        types = {value.dtype for value in group}
        require(types <= {dtype} or types == {dtypes.FP32}, f"{name} all in FP32, or in Q's type")

    extents = [head_shape(node, x, _SIDES[index % 2]) for index, x in enumerate(heads)]
    size = extents[0][3]
    require(isinstance(size, int) and all(e[3] == size for e in extents), "one fixed head size")
    for weight, (_, _, count_of_heads, _) in zip(weights, extents, strict=False):
        width = size if attrs["norm"] == "head" else dims.product([count_of_heads, size])
        require(not dims.conflict(weight.shape, (width,)), "a norm weight for each channel")
    shapes: list[Shape] = []
    for streams in (extents[0::2], extents[1::2]):
        agree = not dims.conflict(dims.without(streams[0], 1), dims.without(streams[-1], 1))
        require(agree, "both streams to have the same batch and heads")
        shapes.append((streams[0][0], dims.total(e[1] for e in streams), *streams[0][2:]))
        for table in tables:
            _check_table(table, shapes[-1], attrs["rotary_size"] or int(size))
    require(not tables or not dims.conflict(*(t.shape for t in tables)), "cos and sin of one shape")
    return shapes


def head_shape(node: Node, x: Value, side: str) -> Shape:
    """Returns the batch, tokens, heads and head size of a "query", "key" or "value" input."""
    (layout, heads), shape = _packing(node, side), x.shape or ()
    require(len(shape) == (3 if layout == "packed" else 4), f"a {side} with 4 axes, or 3 if packed")
    if layout != "packed":
        return tuple(shape[layout.index(axis)] for axis in "bshd")
    size = node.attrs["head_size"]
    require(min(heads, size) > 0, "head_size, query_heads and key_heads for packed inputs")
    end = node.attrs[f"{side}_offset"] + heads * size
    require(isinstance(shape[2], str) or end <= shape[2], "the heads to lie within their input")
    return (*shape[:2], heads, size)


def _packing(node: Node, side: str) -> tuple[str, int]:
    """Returns a side's layout, and its heads if that is packed."""
    if side == "value":
        return node.attrs["value_layout"], node.attrs["key_heads"]
    return node.attrs["input_layout"], node.attrs[f"{side}_heads"]


def _check_table(table: Value, heads: Shape, rotated: int) -> None:
    require(rotated % 2 == 0 and rotated <= int(heads[3]), "an even part of each head to rotate")
    allowed = [
        (batch, heads[1], width) for batch in (1, heads[0]) for width in (rotated, rotated // 2)
    ]
    require(
        table.shape is not None and not all(dims.conflict(table.shape, s) for s in allowed),
        "cos and sin of shape (batch or 1, tokens, rotated channels or half as many)",
    )


def write(writer: Writer, node: Node, inputs: Sequence[Value], layout: str) -> list[Value]:
    """Returns the prepared Q and K in FP32, in `layout`: "bshd" or "bhsd"."""
    attrs = node.attrs
    heads, weights, tables = operands(inputs, attrs["streams"], attrs["norm"])
    own = "bhsd" if attrs["input_layout"] == "bhsd" else "bshd"
    size = int(head_shape(node, heads[0], _SIDES[0])[3])
    streams = [unpacked(writer, node, x, _SIDES[index % 2]) for index, x in enumerate(heads)]
    streams = [writer.cast(x, dtypes.FP32) for x in streams]
    for index, weight in enumerate(weights):
        streams[index] = _normalized(writer, node, streams[index], weight, own, size)
    tables = [writer.along("Unsqueeze", table, [own.index("h")]) for table in tables]
    results = []
    for parts in (streams[0::2], streams[1::2]):
        y = parts[0] if len(parts) == 1 else writer.op("Concat", *parts, axis=own.index("s"))
        if tables:
            y = _rotated(writer, node, y, tables, size)
        results.append(y if own == layout else writer.op("Transpose", y, perm=[0, 2, 1, 3]))
    return results


def _slice(writer: Writer, x: Value, start: int, stop: int, axis: int = -1) -> Value:
    return writer.op("Slice", x, *(writer.ints([number]) for number in (start, stop, axis)))


def unpacked(writer: Writer, node: Node, x: Value, side: str) -> Value:
    """Returns an input with 4 axes, which are "bshd" if it was packed."""
    layout, heads = _packing(node, side)
    if layout == "packed":
        size, start = node.attrs["head_size"], node.attrs[f"{side}_offset"]
        if (x.shape or ())[-1] != heads * size:
            x = _slice(writer, x, start, start + heads * size)
        x = writer.reshape(x, [0, 0, heads, size])
    return x


def _normalized(
    writer: Writer, node: Node, x: Value, weight: Value, layout: str, size: int
) -> Value:
    axes, weight = [3], writer.cast(weight, dtypes.FP32)
    if node.attrs["norm"] == "all":
        axes = [layout.index("h"), 3]
        weight = writer.reshape(weight, [-1, 1, size] if layout == "bhsd" else [-1, size])
    mean_square = writer.along("ReduceMean", writer.op("Mul", x, x), axes)
    padded = writer.op("Add", mean_square, writer.constant(node.attrs["epsilon"], dtypes.FP32))
    return writer.op("Mul", writer.op("Div", x, writer.op("Sqrt", padded)), weight)


def _rotated(writer: Writer, node: Node, x: Value, tables: Sequence[Value], size: int) -> Value:
    rotated = node.attrs["rotary_size"] or size
    axis = 4 if node.attrs["rotation"] == "interleaved" else 3

    def members(value: Value) -> tuple[Value, Value]:
        """Returns the first and second of each pair. A narrow table has one entry for both."""
        width = (value.shape or (None,))[-1]
        count = width // (rotated // 2) if isinstance(width, int) else -1
        inner = [rotated // 2, count] if axis == 4 else [count, rotated // 2]
        pairs = writer.reshape(writer.cast(value, dtypes.FP32), [0, 0, 0, *inner])
        return _slice(writer, pairs, 0, 1, axis), _slice(writer, pairs, -1, TO_THE_END, axis)

    a, b = members(x if rotated == size else _slice(writer, x, 0, rotated))
    (cos_a, cos_b), (sin_a, sin_b) = map(members, tables)
    first = writer.op("Sub", writer.op("Mul", a, cos_a), writer.op("Mul", b, sin_a))
    second = writer.op("Add", writer.op("Mul", b, cos_b), writer.op("Mul", a, sin_b))
    y = writer.reshape(writer.op("Concat", first, second, axis=axis), [0, 0, 0, rotated])
    return (
        y if rotated == size else writer.op("Concat", y, _slice(writer, x, rotated, size), axis=3)
    )
