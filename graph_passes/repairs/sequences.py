"""Replaces sequences of a fixed length by their tensors. TensorRT has no sequence type.

The nodes that make a sequence from something else (SplitToSequence, SequenceMap, a Loop) become
SequenceConstruct and SequenceInsert. The nodes that read a sequence then take its tensors
directly, which leaves the rest unused.
"""

from collections.abc import Sequence

from trt_fuse.graph_passes.ir import dtypes
from trt_fuse.graph_passes.ir.graph import Graph, Node, Value
from trt_fuse.graph_passes.ir.writer import Writer
from trt_fuse.graph_passes.repairs.profile_shapes import ProfileShapes
from trt_fuse.graph_passes.repairs.rule import Decline, Fix, rewrite, rule

_KIND = "sequences"
_LONGEST = 1024  # each tensor or iteration becomes nodes of its own
_SPLIT_INPUT_OPSET = 13  # before it, the lengths of a Split are an attribute
_EDITS = ("SequenceInsert", "SequenceErase", "Identity")
_NOT_FIXED = Decline(
    "TensorRT has no sequences, and the length or order of this one is only known at run time; "
    "export with a tensor in its place, or fix the size that decides it in the profile"
)
_TOO_LONG = Decline(
    f"TensorRT has no sequences, and this one is too long to write out (over {_LONGEST}); "
    "export with a tensor in its place"
)


@rule(_KIND, ["SequenceLength"])
def sequence_length(graph: Graph, node: Node, profile: ProfileShapes) -> Fix | Decline:
    items = _items(graph, node.inputs[0], profile)
    if items is None:
        return _NOT_FIXED
    return rewrite(graph, node, _summary(len(items)), lambda writer: [writer.ints(len(items))])


@rule(_KIND, ["SequenceAt"])
def sequence_at(graph: Graph, node: Node, profile: ProfileShapes) -> Fix | Decline:
    items = _items(graph, node.inputs[0], profile)
    if not items:
        return _NOT_FIXED
    position = profile.number(graph, node.inputs[1])
    if position is None and not all(
        x.shape is not None and x.shape == items[0].shape for x in items
    ):
        return Decline(
            "its position is computed at run time, and the sequence's tensors may differ in "
            "shape; export with a constant position, or with one stacked tensor"
        )
    if position is not None and not -len(items) <= position < len(items):
        return Decline(f"its position {position} is outside a sequence of {len(items)} tensors")

    def write(writer: Writer) -> list[Value]:
        if position is not None:
            return [items[position]]
        index = writer.reshape(node.inputs[1], [])
        return [writer.op("Gather", _stack(writer, items, 0), index)]

    return rewrite(graph, node, _summary(len(items)), write)


@rule(_KIND, ["ConcatFromSequence"])
def concat_from_sequence(graph: Graph, node: Node, profile: ProfileShapes) -> Fix | Decline:
    items = _items(graph, node.inputs[0], profile)
    if not items:
        return _NOT_FIXED

    def write(writer: Writer) -> list[Value]:
        if node.attrs["new_axis"]:
            return [_stack(writer, items, node.attrs["axis"])]
        return [writer.op("Concat", *items, axis=node.attrs["axis"])]

    return rewrite(graph, node, _summary(len(items)), write)


@rule(_KIND, ["SplitToSequence"])
def split_to_sequence(graph: Graph, node: Node, profile: ProfileShapes) -> Fix | Decline:
    x, split, axis = node.inputs[0], node.input(1), node.attrs["axis"]
    lengths: list[int] | Value
    if split is not None and split.rank != 0:
        lengths, count = split, profile.size(graph, split, 0) or 0
        if (listed := profile.values(graph, split)) is not None:
            lengths = listed.tolist()
    else:
        step = 1 if split is None else profile.number(graph, split)
        size = profile.size(graph, x, axis)
        if step is None or size is None or step < 1:
            return _NOT_FIXED
        starts = range(0, size, step)
        lengths, count = [min(step, size - start) for start in starts[:_LONGEST]], len(starts)
    if not 0 < count <= _LONGEST:
        return _TOO_LONG if count else _NOT_FIXED

    def write(writer: Writer) -> list[Value]:
        if isinstance(lengths, Value):
            made = writer.node("Split", [x, writer.cast(lengths, dtypes.INT64)], count, axis=axis)
        elif writer.opset < _SPLIT_INPUT_OPSET:
            made = writer.node("Split", [x], count, axis=axis, split=lengths)
        else:
            made = writer.node("Split", [x, writer.ints(lengths)], count, axis=axis)
        parts = list(made.outputs)
        if split is None and not node.attrs["keepdims"]:
            parts = [writer.along("Squeeze", part, [axis]) for part in parts]
        return [writer.op("SequenceConstruct", *parts)]

    min_opset = _SPLIT_INPUT_OPSET if isinstance(lengths, Value) else 0
    return rewrite(graph, node, _summary(count), write, min_opset=min_opset)


@rule(_KIND, ["SequenceMap"])
def sequence_map(graph: Graph, node: Node, profile: ProfileShapes) -> Fix | Decline:
    first = _items(graph, node.inputs[0], profile) if node.inputs and node.bodies else None
    if not first:
        return _NOT_FIXED
    columns = [
        [value] * len(first) if value.other_type is None else _items(graph, value, profile) or []
        for value in node.inputs
    ]
    if any(len(column) != len(first) for column in columns):
        return _NOT_FIXED

    def write(writer: Writer) -> list[Value]:
        body = node.bodies[0]
        shared = writer.initializers(body)
        rows = [
            writer.inline(body, shared | _bound(body, row)) for row in zip(*columns, strict=True)
        ]
        return [writer.op("SequenceConstruct", *column) for column in zip(*rows, strict=True)]

    return rewrite(graph, node, _summary(len(first)), write, also=node.nested_nodes())


@rule(_KIND, ["Loop"])
def loop_over_sequence(graph: Graph, node: Node, profile: ProfileShapes) -> Fix | Decline | None:
    carries = any(map(_is_sequence, node.inputs))
    if not carries and not any(map(_is_sequence, node.captures)):
        return None
    count = _trip_count(graph, node, profile)
    if count is None or count > _LONGEST:
        # One that only reads a sequence may still be repaired from inside.
        return (_NOT_FIXED if count is None else _TOO_LONG) if carries else None

    def write(writer: Writer) -> list[Value]:
        body, state = node.bodies[0], list(node.inputs[2:])
        shared, true, scanned = writer.initializers(body), writer.constant(True, dtypes.BOOL), []
        for iteration in range(count):
            arguments = _bound(body, [writer.ints(iteration), true, *state])
            _, *results = writer.inline(body, shared | arguments)
            state = results[: len(state)]
            scanned.append(results[len(state) :])
        return [*state, *(_stack(writer, column, 0) for column in zip(*scanned, strict=True))]

    summary = f"uses a sequence. Unrolled its {count} iterations."
    return rewrite(graph, node, summary, write, also=node.nested_nodes())


def _items(graph: Graph, sequence: Value, profile: ProfileShapes) -> list[Value] | None:
    """Returns the tensors of a sequence, by replaying its edits. None if they aren't known."""
    edits: list[tuple[Graph, Node]] = []
    graph, sequence = graph.origin(sequence)
    while (edit := sequence.made_by(*_EDITS)) is not None:
        edits.append((graph, edit))
        graph, sequence = graph.origin(edit.inputs[0])
    start = sequence.made_by("SequenceConstruct", "SequenceEmpty")
    if start is None:
        return None
    items = list(start.inputs)
    for owner, edit in reversed(edits):
        if edit.op == "Identity":
            continue
        inserts = edit.op == "SequenceInsert"
        last = len(items) if inserts else len(items) - 1
        given = edit.input(2 if inserts else 1)
        position = last if given is None else profile.number(owner, given)
        if position is None or not -len(items) <= position <= last:
            return None
        if inserts:
            items.insert(position, edit.inputs[1])
        else:
            del items[position]
    return items


def _trip_count(graph: Graph, loop: Node, profile: ProfileShapes) -> int | None:
    """Returns the number of iterations of a Loop whose condition stays true."""
    limit, condition = loop.input(0), loop.input(1)
    if limit is None or not loop.bodies:
        return None
    body = loop.bodies[0]
    if len(body.proto.input) != len(loop.inputs) or len(body.results) != len(loop.outputs) + 1:
        return None
    if condition is not None and not profile.number(graph, condition):
        return None
    goes_on = body.results[0]
    while (copy := goes_on.made_by("Identity", "Cast")) is not None:
        goes_on = copy.inputs[0]
    if goes_on.name != body.proto.input[1].name and not profile.number(body, goes_on):
        return None
    count = profile.number(graph, limit)
    has_scan_outputs = len(loop.outputs) > len(loop.inputs) - 2
    return None if count is None or (count < 1 and has_scan_outputs) else max(count, 0)


def _is_sequence(value: Value) -> bool:
    return value.other_type is not None and value.other_type.HasField("sequence_type")


def _bound(body: Graph, arguments: Sequence[Value]) -> dict[str, Value]:
    return dict(zip((value.name for value in body.proto.input), arguments, strict=True))


def _stack(writer: Writer, items: Sequence[Value], axis: int) -> Value:
    return writer.op("Concat", *(writer.along("Unsqueeze", x, [axis]) for x in items), axis=axis)


def _summary(length: int) -> str:
    tensors = f"{length} tensor{'s' * (length != 1)}"
    return f"uses a sequence, which TensorRT lacks. Replaced that by its {tensors}."
