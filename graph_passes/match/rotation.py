"""Matches rotary embeddings by what they compute, and ONNX's RotaryEmbedding.

Each channel of a head is followed as a sum of terms, through data movement, negation, products
with tables, and sums. A tensor is a rotation once each channel is its own value times one table
entry, plus its partner's times another.
"""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from trt_fuse.graph_passes.ir.dims import Shape
from trt_fuse.graph_passes.ir.graph import Graph, Node, Value
from trt_fuse.graph_passes.match.channels import Channels, Known, keeps_outer_axes, moved
from trt_fuse.graph_passes.match.walks import is_float_cast, is_view, origin, steps_after, trace
from trt_fuse.plugins.ops.qk_rope.spec import pairing

# No model comes near either, and they keep matching linear in the graph's size.
_MAX_NODES, _MAX_HEAD_SIZE = 128, 1024


@dataclass(frozen=True)
class Table:
    """A tensor that multiplies the heads. It has `width` numbers at each of its outer indices."""

    value: Value
    width: int
    outer: Shape  # its lengths along the heads' three outer axes
    order: tuple[int | None, ...]  # which of those each of its first axes is, once it has `rank`
    rank: int
    positions: Value | None = None  # if `value` is a cache, the row for each token


class Entry(NamedTuple):
    table: Table
    column: int
    sign: int


@dataclass(frozen=True, eq=False)
class Rotation:
    """`output` is `input` rotated. Either may have its last two axes merged into one."""

    anchor: Node
    nodes: tuple[Node, ...]
    input: Value
    output: Value
    shape: Shape  # of the input, with 4 axes
    order: tuple[int, ...]  # the input's axis at each of the output's
    kind: str  # "interleaved" or "halves"
    # One entry for each rotated channel. They come first in a head, and the rest are copied.
    cos: tuple[Entry, ...]
    sin: tuple[Entry, ...]

    def varies_along(self, axis: int) -> bool:
        return any(table.outer[axis] != 1 for table in self.tables)

    @property
    def tables(self) -> list[Table]:
        return list(dict.fromkeys(entry.table for entry in (*self.cos, *self.sin)))


class _Term(NamedTuple):
    channel: int
    sign: int = 1
    factor: tuple[Table, int] | None = None  # a table and its column


_Sum = frozenset[_Term]


def rotations(graph: Graph) -> dict[Value, Rotation]:
    """Maps each tensor that is a rotation of another to that rotation."""
    found: dict[Value, Rotation] = {}
    sources: dict[Value, None] = {}
    for node in graph.nodes:
        if node.fault:
            continue
        if node.op == "RotaryEmbedding" and (rotation := _from_node(node)):
            found[node.output] = rotation
        elif node.op in ("Slice", "Split", "Gather", "Reshape", "Unsqueeze"):
            sources[trace(node.inputs[0], is_float_cast)[0]] = None
            if node.inputs[0].rank == 3 and node.output.rank == 5:
                found |= {r.output: r for r in _from_flat_heads(graph, node)}
    for x in sources:
        if x.shape and x.rank == 4 and x.data is None and (start := _heads(x.shape)):
            found |= {r.output: r for r in _follow(graph, x, {x: start})}
    return found


def of_dynamic_heads(graph: Graph) -> Iterator[tuple[Node, Value]]:
    """Yields a node and the heads of each likely rotation whose channels can't be counted."""
    for node in graph.nodes:
        heads = None
        if node.op == "RotaryEmbedding" and not node.fault:
            heads = node.inputs[0]
        elif node.op == "Neg" and not node.fault:  # one of each pair is negated, and put back
            cut = trace(node.inputs[0], is_view)[0].made_by("Slice", "Split", "Gather")
            last = [node, *steps_after(node.output, is_view)][-1]
            if cut and cut.inputs[0].rank in (4, 5) and _is_concatenated(last.output):
                heads = cut.inputs[0]
        if heads and heads.shape and heads.rank in (3, 4, 5):
            channels = heads.shape[3:] or heads.shape[2:]
            if not all(isinstance(size, int) for size in channels):
                yield node, heads


def _is_concatenated(value: Value) -> bool:
    return any(reader.op == "Concat" for reader in value.readers)


def _from_node(node: Node) -> Rotation | None:
    x, cos, sin = node.inputs[:3]
    shape, heads, positions = x.shape or (), node.attrs.get("num_heads"), node.input(3)
    if len(shape) == 3 and heads and isinstance(shape[2], int) and shape[2] % heads == 0:
        shape = (*shape[:2], heads, shape[2] // heads)
    if len(shape) != 4 or not isinstance(shape[3], int):
        return None
    size = node.attrs.get("rotary_embedding_dim") or shape[3]
    if size % 2 or not 0 < size <= shape[3]:
        return None
    kind = "interleaved" if node.attrs.get("interleaved") else "halves"
    entries = []
    for table in (cos, sin):
        rows, columns = (positions or table).shape or (), (table.shape or ())[-1:]
        if {table.rank, len(rows)} != {2 if positions else 3}:
            return None
        if isinstance(columns[0], int) and columns[0] != size // 2:
            return None
        outer, order = ((*rows[:2], 1), (0, 1)) if x.rank == 3 else ((rows[0], 1, rows[1]), (0, 2))
        found = Table(table, size // 2, outer, order, len(rows), positions)
        entries.append(tuple(Entry(found, int(pair), 1) for pair in pairing(kind, size)[2]))
    return Rotation(node, (node,), x, node.output, shape, (0, 1, 2, 3), kind, *entries)


def _heads(shape: Shape, inner: Sequence[int] = (-1,)) -> Channels | None:
    size = shape[3]
    if not isinstance(size, int) or not 2 <= size <= _MAX_HEAD_SIZE:
        return None
    labels = np.array([frozenset([_Term(channel)]) for channel in range(size)])
    return Channels.of(labels.reshape(inner), shape[:3])


def _from_flat_heads(graph: Graph, reshape: Node) -> Iterator[Rotation]:
    """Starts at one Reshape into heads and pairs, to which optimisers merge the two."""
    x, shape = reshape.inputs[0], reshape.output.shape or ()
    rows, columns = shape[3:]
    if reshape.op != "Reshape" or not (isinstance(rows, int) and isinstance(columns, int)):
        return
    start = _heads((*shape[:3], rows * columns), (rows, columns))
    if start and keeps_outer_axes(x.shape or (), shape, 2):
        yield from _follow(graph, x, {reshape.output: start})


def _follow(graph: Graph, x: Value, known: dict[Value, Channels]) -> Iterator[Rotation]:
    """Follows the one tensor in `known` through its readers, in the graph's order."""
    ((first, start),) = known.items()
    pending = sorted({(node.position, node) for node in first.readers})
    seen = {node for _, node in pending}
    while pending and len(known) < _MAX_NODES:
        _, node = heapq.heappop(pending)
        for value in node.outputs:
            found = moved(graph, value, known) or _computed(node, known)
            if found is None or found.labels.size > 2 * start.labels.size:
                continue
            known[value] = found
            if rotation := _as_rotation(x, value, start.labels.size, known):
                yield rotation
                continue
            for reader in set(value.readers) - seen:
                seen.add(reader)
                heapq.heappush(pending, (reader.position, reader))


def _computed(node: Node, known: Known) -> Channels | None:
    if node.fault or node.op not in ("Neg", "Add", "Sub", "Mul"):
        return None
    operands = [known[value] for value in node.inputs if value in known]
    x, y = operands[0], operands[-1]
    if not (x.labels.size and y.labels.size and x.labels.all() and y.labels.all()):
        return None  # part of it is unknown
    if node.op == "Neg":
        return x.holding(_each(_scaled, x.labels, -1))
    if node.op == "Mul":
        return _product(x, node.inputs[node.inputs[0] in known]) if len(operands) == 1 else None
    if len(operands) != 2 or (x.axes, x.labels.shape) != (y.axes, y.labels.shape):
        return None
    addend = _each(_scaled, y.labels, -1) if node.op == "Sub" else y.labels
    return x.holding(_each(lambda a, b: None if a & b else a | b, x.labels, addend))


def _each(function: Any, *arrays: Any) -> Any:
    return np.frompyfunc(function, len(arrays), 1)(*arrays)


def _scaled(terms: _Sum, sign: float) -> _Sum:
    return frozenset(term._replace(sign=term.sign * int(sign)) for term in terms)


def _product(x: Channels, factor: Value) -> Channels | None:
    rank, count = len(x.axes), len(x.outer)
    if factor.shape is None or len(factor.shape) > rank or not x.has_outer_axes_first:
        return None
    shape = (1,) * (rank - len(factor.shape)) + factor.shape
    # A dynamic width is taken to be the heads'. The rewrite's Reshape fails on any other.
    pairs = list(zip(shape[count:], x.labels.shape[count:], strict=True))
    inner = [size if isinstance(size, int) else own for size, own in pairs]
    if any(isinstance(size, str) and own == 1 for size, own in pairs) or x.axes[0] != 0:
        return None
    if any(size not in (1, own) and own != 1 for size, (_, own) in zip(inner, pairs, strict=True)):
        return None
    signs = factor.constant
    if signs is not None and set(shape[:count]) == {1} and set(signs.ravel().tolist()) <= {-1, 1}:
        return x.holding(_each(_scaled, x.labels, signs.reshape(inner)))
    if (width := int(np.prod(inner))) > _MAX_HEAD_SIZE:
        return None
    outer = tuple(shape[x.axes.index(axis)] for axis in range(count))
    table = Table(origin(factor), width, outer, x.axes[:count], rank)

    def multiplied(terms: _Sum, column: int) -> _Sum | None:
        if any(term.factor for term in terms):
            return None
        return frozenset(term._replace(factor=(table, column)) for term in terms)

    return x.holding(_each(multiplied, x.labels, np.arange(width).reshape(inner)))


def _as_rotation(x: Value, y: Value, head_size: int, known: Known) -> Rotation | None:
    channels = known[y]
    sums = channels.labels.ravel().tolist()
    if len(channels.axes) != 4 or len(sums) != head_size or not all(sums):
        return None
    size = sum(terms != {_Term(channel)} for channel, terms in enumerate(sums))
    if not size or size % 2 or any(sums[c] != {_Term(c)} for c in range(size, head_size)):
        return None
    for kind in ("interleaved", "halves"):
        if (entries := _entries(sums[:size], kind)) and y.producer:
            order = tuple(3 if axis is None else axis for axis in channels.axes)
            shape = (*channels.outer, head_size)
            return Rotation(y.producer, _between(x, y, known), x, y, shape, order, kind, *entries)
    return None


def _entries(sums: list[_Sum], kind: str) -> tuple[tuple[Entry, ...], tuple[Entry, ...]] | None:
    """Returns each channel's cosine and sine, if its terms are its own and its partner's."""
    partners, signs, _ = pairing(kind, len(sums))
    cos, sin = [], []
    for channel, terms in enumerate(sums):
        by_channel = {term.channel: term for term in terms}
        own, other = by_channel.get(channel), by_channel.get(partners[channel])
        if len(terms) != 2 or not (own and own.factor and other and other.factor):
            return None
        cos.append(Entry(*own.factor, own.sign))
        sin.append(Entry(*other.factor, other.sign * int(signs[channel])))
    return tuple(cos), tuple(sin)


def _between(x: Value, y: Value, known: Known) -> tuple[Node, ...]:
    nodes: set[Node] = set()
    pending = [y]
    while pending:
        value = pending.pop()
        if value is not x and value in known and (node := value.producer) and node not in nodes:
            nodes.add(node)
            pending += node.inputs
    # TorchScript cuts out what a ScatterND will overwrite, only to learn its shape.
    measured = [v.producer for v in known if v.producer and not (v.readers or v.escapes)]
    nodes.update([node for node in measured if node.inputs[0].producer in nodes])
    return tuple(sorted(nodes, key=lambda node: node.position))
