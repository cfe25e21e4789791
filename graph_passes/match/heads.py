"""Walks back from an attention's Q or K, through all that `qk_rope` can do to it.

Backwards, that is a rotation, the joining of two streams (on either side of it), an RMSNorm and the
cut from a wider product, with casts and changes of layout anywhere between. Each is optional.

A layout names the axes: batch, sequence, heads and d for a head's channels, or c for all heads'.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from trt_fuse.graph_passes.ir.dims import Dim
from trt_fuse.graph_passes.ir.graph import Graph, Node, Value
from trt_fuse.graph_passes.match.channels import Channels, is_move, keeps_outer_axes, moved
from trt_fuse.graph_passes.match.layer_norm import LayerNorm
from trt_fuse.graph_passes.match.rms_norm import rms_norms
from trt_fuse.graph_passes.match.rotation import Rotation, rotations
from trt_fuse.graph_passes.match.walks import (
    MAX_STEPS,
    is_float_cast,
    is_sealed,
    is_vector_along,
    permutation,
    trace,
)
from trt_fuse.plugins.ops.normalization import EPSILON

PACKED = "bsc"
_READABLE = ("bshd", "bhsd", PACKED)


class View(NamedTuple):
    value: Value
    layout: str


class Form(NamedTuple):
    """What Q and K must have in common to share a plugin."""

    streams: int
    layout: str
    norm: str
    epsilon: float
    rotation: str
    rotary_size: int
    head_size: int


@dataclass(frozen=True)
class Stream:
    """The way from one input of the plugin to its result."""

    views: tuple[View, ...]  # from the result back to the input
    nodes: tuple[Node, ...] = ()
    heads: tuple[Dim, int] | None = None  # their number and size
    norm: LayerNorm | None = None
    norm_kind: str = "none"
    rotation: Rotation | None = None
    token_axis: int = 1  # of the rotation's input
    joined_at: int = 0  # how many of `views` hold both streams
    is_rotated_jointly: bool = False
    offset: int | None = None  # of its heads, if they are cut from a wider input

    @property
    def source(self) -> View:
        return self.views[-1]

    @property
    def result(self) -> View:
        return self.views[0]

    @property
    def form(self) -> Form:
        norm, rotation = self.norm, self.rotation
        return Form(
            2 if self.joined_at else 1,
            self.source.layout,
            self.norm_kind,
            float(np.float32(norm.epsilon)) if norm else 0,
            rotation.kind if rotation else "none",
            len(rotation.cos) if rotation else 0,
            self.heads[1] if self.heads else 0,
        )

    @property
    def merit(self) -> tuple[bool, int]:
        """Orders the streams of one form: the best needs no cast, and absorbs the most."""
        return self.source.value.dtype == self.result.value.dtype, len(self.views)

    def through(self, nodes: tuple[Node, ...], value: Value, layout: str) -> "Stream":
        return replace(self, views=(*self.views, View(value, layout)), nodes=(*nodes, *self.nodes))


Side = tuple[Stream, ...]  # the one or two streams of Q, or of K


def merit(side: Side) -> tuple[bool, int]:
    return all(stream.merit[0] for stream in side), sum(stream.merit[1] for stream in side)


class HeadWalker:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.rotations: Mapping[Value, Rotation] = rotations(graph)
        self.norms = {norm.output: norm for norm in rms_norms(graph)}

    def sides(self, result: Value) -> Iterator[Side]:
        """Yields each way in which the plugin could compute `result`."""
        for layout in {4: ("bhsd", "bshd", "bhds"), 3: (PACKED,)}.get(result.rank or 0, ()):
            yield from self.walk(Stream((View(result, layout),)))

    def walk(self, start: Stream) -> Iterator[Side]:
        """Yields each way in which the plugin could extend `start` towards the inputs."""
        stream: Stream | None = start
        while stream and len(stream.views) < 2 * MAX_STEPS and (stream := _with_heads(stream)):
            value, layout = stream.source
            if stream.heads and layout in _READABLE:
                if layout != PACKED or isinstance(stream.heads[0], int):
                    yield (stream,)
                if in_place := self._cut(stream):
                    yield (in_place,)
            if stream.nodes and (value.escapes or not set(value.readers) <= set(stream.nodes)):
                return  # others read it, so it stays
            if (concat := value.made_by("Concat")) and value not in self.rotations:
                yield from self._join(stream, concat)
                return
            stream = self._rotated(stream) or self._normalized(stream) or _rearranged(stream)

    def _join(self, stream: Stream, concat: Node) -> Iterator[Side]:
        layout = stream.source.layout
        is_of_tokens = layout[concat.attrs["axis"]] == "s"
        if stream.joined_at or len(concat.inputs) != 2 or not is_of_tokens:
            return
        joint = replace(
            stream, joined_at=len(stream.views), is_rotated_jointly=stream.rotation is not None
        )
        first, second = (
            best_by_form(self.walk(joint.through((concat,), part, layout)))
            for part in concat.inputs
        )
        for form, (a,) in first.items():
            for b in second.get(form, ()):
                if (a.offset or 0, a.heads) == (b.offset or 0, b.heads):
                    yield a, b

    def _rotated(self, stream: Stream) -> Stream | None:
        value, layout = stream.source
        rotation = self.rotations.get(value)
        if rotation is None or stream.rotation or stream.norm:
            return None
        roles = layout.replace("c", "hd")
        before = "".join(roles[rotation.order.index(axis)] for axis in range(4))
        is_flat = rotation.input.rank == 3
        if before not in (("bshd",) if is_flat else _READABLE):
            return None
        heads = rotation.shape[before.index("h")], int(rotation.shape[3])
        per_token, per_head = (rotation.varies_along(before.index(axis)) for axis in "sh")
        if not _may_be(stream.heads, heads) or (per_head and not per_token):
            return None  # the tables show that the layout was guessed wrongly
        found = replace(stream, rotation=rotation, token_axis=before.index("s"), heads=heads)
        return found.through(rotation.nodes, rotation.input, PACKED if is_flat else before)

    def _normalized(self, stream: Stream) -> Stream | None:
        value, layout = stream.source
        norm = self.norms.get(value)
        if norm is None or stream.norm or layout[-1] not in "cd" or not stream.heads:
            return None
        last, width = len(layout) - 1, (norm.input.shape or (None,))[-1]
        nodes = (*norm.input_casts, *norm.nodes)
        if norm.axes != (last,) or not isinstance(width, int) or not is_sealed(nodes, value):
            return None
        has_vector = norm.gamma is None or is_vector_along(norm.gamma, last, norm.input)
        if not has_vector or not EPSILON.accepts(norm.epsilon):
            return None
        found = replace(stream, norm=norm, norm_kind="all" if layout == PACKED else "head")
        return found.through(nodes, norm.input, layout)

    def _cut(self, stream: Stream) -> Stream | None:
        """Reads the heads in place, if they lie side by side in an earlier, wider tensor."""
        value, layout = stream.source
        count, size = stream.heads or (None, 0)
        _, steps = trace(value, lambda node: is_move(node) and node.op != "Concat")
        path = [*(node.inputs[0] for node in steps), value]
        for index, source in enumerate(path[:-1]):
            *outer, width = source.shape or (None,)
            is_like = source.dtype == stream.result.value.dtype
            if len(outer) != 2 or not (
                isinstance(width, int) and isinstance(count, int) and is_like
            ):
                continue
            known = {source: Channels.of(np.arange(width), (source.shape or ())[:2])}
            for step in path[index + 1 :]:
                if channels := moved(self.graph, step, known):
                    known[step] = channels
            found = known.get(value)
            if not found or found.axes != tuple({"b": 0, "s": 1}.get(role) for role in layout):
                continue
            columns = found.labels.ravel()
            if columns.size and np.array_equal(columns - columns[0], np.arange(count * size)):
                # The nodes between aren't the site's: V is cut by them too.
                return replace(stream, offset=int(columns[0])).through((), source, PACKED)
        return None


def best_by_form(sides: Iterator[Side]) -> dict[Form, Side]:
    return {side[0].form: side for side in sorted(sides, key=merit)}


def _may_be(known: tuple[Dim, int] | None, heads: tuple[Dim, int]) -> bool:
    return known in (None, heads)


def _with_heads(stream: Stream) -> Stream | None:
    """Notes the number and size of the heads. Returns None if a reshape has changed them."""
    value, layout = stream.source
    if value.shape is None or len(value.shape) != len(layout):
        return None
    if layout == PACKED or not isinstance(size := value.shape[layout.index("d")], int):
        return stream
    heads = value.shape[layout.index("h")], size
    return replace(stream, heads=heads) if size and _may_be(stream.heads, heads) else None


def _rearranged(stream: Stream) -> Stream | None:
    """Steps back through a cast, a Transpose, or a Reshape that splits or merges the heads."""
    value, layout = stream.source
    node = value.made_by("Cast", "CastLike", "Identity", "Transpose", "Reshape")
    if node is None:
        return None
    x = node.inputs[0]
    if node.op == "Transpose" and x.rank == 4:
        layout = "".join(layout[permutation(node).index(axis)] for axis in range(4))
    elif node.op == "Reshape" and layout in ("bshd", PACKED) and x.rank in (3, 4):
        sizes = (*(x.shape or ())[2:], *(value.shape or ())[2:])
        is_static = all(isinstance(size, int) for size in sizes)
        if not is_static or not keeps_outer_axes(x.shape or (), value.shape or (), 2):
            return None
        layout = PACKED if x.rank == 3 else "bshd"
    elif not is_float_cast(node):
        return None
    return stream.through((node,), x, layout)
