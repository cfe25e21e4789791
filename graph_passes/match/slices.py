"""Reads which part of the last axis a Split or a Slice takes, as `chunk` exports either."""

from trt_fuse.graph_passes.ir.dims import Dim
from trt_fuse.graph_passes.ir.graph import Node, Value
from trt_fuse.graph_passes.match.site import Decline
from trt_fuse.graph_passes.match.walks import origin

TO_THE_END = 2**31 - 1  # a Slice that ends here or later takes the rest of a dynamic axis


def cuts_of(a: Value, b: Value) -> list[Node]:
    """Returns the Split or the Slices that cut `a` and `b` from one tensor, or []."""
    cuts = [cut for part in (a, b) if (cut := part.made_by("Split", "Slice"))]
    if len(cuts) != 2 or origin(cuts[0].inputs[0]) is not origin(cuts[1].inputs[0]):
        return []
    return list(dict.fromkeys(cuts))


def is_first_half(anchor: Node, whole: Value, part: Value, other: Value) -> bool:
    """Whether `part` comes before `other`. Raises Decline unless they halve `whole`'s last axis."""
    width = whole.shape[-1] if whole.shape else None
    if not isinstance(width, int):
        raise Decline(anchor, "shape", f"the last axis of {whole.name!r} has no fixed length")
    spans = columns_of(anchor, other, width), columns_of(anchor, part, width)
    first, second = range(width // 2), range(width // 2, width)
    if width % 2 or not width or spans not in ((first, second), (second, first)):
        columns = " and ".join(f"{span.start}:{span.stop}" for span in spans)
        raise Decline(anchor, "shape", f"columns {columns} aren't the two halves of {width}")
    return spans[1] == first


def columns_of(anchor: Node, part: Value, width: int) -> range:
    """Returns the columns of the last axis that a Split or Slice puts in `part`.

    Raises Decline if it cuts any other axis.
    """
    cut = part.producer
    assert cut is not None
    shape = cut.inputs[0].shape or ()
    spans = spans_of(cut, part)
    if spans is None:
        raise Decline(anchor, "shape", f"the bounds of {part.name!r} aren't known")
    columns = range(width)
    for axis, span in spans:
        if axis % len(shape) == len(shape) - 1:
            columns = columns[span]
        elif not is_whole(span, shape[axis]):
            raise Decline(anchor, "axis", f"it cuts along axis {axis}, not along the last alone")
    if columns.step != 1:
        raise Decline(anchor, "shape", f"{part.name!r} takes columns in steps of {columns.step}")
    return columns


def spans_of(cut: Node, part: Value) -> list[tuple[int, slice]] | None:
    """Returns each axis that a Split or Slice cuts for `part`, with what it takes, if known."""
    return _split_span(cut, part) if cut.op == "Split" else _slice_spans(cut)


def is_whole(span: slice, size: Dim) -> bool:
    """Whether `span` takes all of an axis of that size, in order."""
    end = size if isinstance(size, int) else TO_THE_END
    return bool((span.start, span.step) == (0, 1) and span.stop >= end)


def _split_span(split: Node, part: Value) -> list[tuple[int, slice]] | None:
    axis = split.attrs["axis"]
    lengths = [value.shape[axis] if value.shape else None for value in split.outputs]
    known = [length for length in lengths if isinstance(length, int)]
    if len(known) != len(lengths):
        return None
    index = split.outputs.index(part)
    return [(axis, slice(sum(known[:index]), sum(known[: index + 1]), 1))]


def _slice_spans(cut: Node) -> list[tuple[int, slice]] | None:
    given = [cut.input(index) for index in range(1, 5)]
    if any(value is not None and value.constant is None for value in given):
        return None
    starts, stops, axes, steps = map(_integers, given)
    bounds = zip(starts, stops, steps or [1] * len(starts), strict=False)
    spans = [slice(*bound) for bound in bounds]
    return list(zip(axes or range(len(spans)), spans, strict=False)) or None


def _integers(value: Value | None) -> list[int]:
    return [] if value is None or value.constant is None else value.constant.reshape(-1).tolist()
