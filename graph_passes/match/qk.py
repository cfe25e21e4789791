"""Pairs the Q and the K of each attention, with all that one plugin can do to both."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from trt_fuse.graph_passes.ir import dims
from trt_fuse.graph_passes.ir.graph import Graph, Node, Value
from trt_fuse.graph_passes.ir.quantize_ops import DEQUANTIZE, QUANTIZE
from trt_fuse.graph_passes.match.equality import same_values
from trt_fuse.graph_passes.match.heads import Form, HeadWalker, Side, Stream, best_by_form, merit
from trt_fuse.graph_passes.match.rotation import Rotation, Table
from trt_fuse.graph_passes.match.site import Decline
from trt_fuse.graph_passes.match.walks import CASTS, MAX_STEPS, RESHAPES, steps_after

_PRODUCTS = ("MatMul", "Einsum", "Attention", "com.microsoft.MultiHeadAttention")
_LAYOUT = (*CASTS, *RESHAPES, "Transpose")
# Between the prepared heads and their product: grouped heads, quantization and a KV cache.
_BEFORE_PRODUCT = (*_LAYOUT, "Expand", "Tile", "Concat", *QUANTIZE, *DEQUANTIZE)


@dataclass(frozen=True)
class QueryKey:
    """Q and K, in one form. Their streams at the same index have the same tables."""

    anchor: Node
    sides: tuple[Side, Side]

    @property
    def form(self) -> Form:
        return self.sides[0][0].form

    @property
    def streams(self) -> list[Stream]:
        """Q and K of the first stream, then of the second, as the plugin takes them."""
        return [stream for both in zip(*self.sides, strict=True) for stream in both]

    @property
    def results(self) -> list[Value]:
        return [side[0].result.value for side in self.sides]

    @property
    def nodes(self) -> list[Node]:
        nodes = {node for stream in self.streams for node in stream.nodes}
        return sorted(nodes, key=lambda node: node.position)

    @property
    def inputs(self) -> list[Value]:
        streams = self.streams
        tables = [table for s in self.sides[0] if s.rotation for table in s.rotation.tables]
        return [
            *(stream.source.value for stream in streams),
            *(stream.norm.gamma for stream in streams if stream.norm and stream.norm.gamma),
            *(value for table in tables for value in (table.value, table.positions) if value),
        ]


def query_key_pairs(graph: Graph) -> Iterator[QueryKey | Decline]:
    """Yields the pair of each attention. Rotations that lead to none are paired in their order."""
    walker = HeadWalker(graph)
    if not walker.rotations and not walker.norms:
        return
    left = {rotation.anchor: rotation for rotation in walker.rotations.values()}
    for node in graph.nodes:
        if node.op in _PRODUCTS and not node.fault and len(node.inputs) > 1:
            operands = [_before_product(value) for value in node.inputs[:2]]
            if found := pair(walker, *operands):
                yield found
                covered = (
                    found.nodes if isinstance(found, QueryKey) else _rotating(walker, operands)
                )
                for done in covered:
                    left.pop(done, None)
    yield from _pair_the_rest(walker, list(left.values()))


def pair(
    walker: HeadWalker, queries: Sequence[Value], keys: Sequence[Value]
) -> QueryKey | Decline | None:
    """Returns the most that the plugin can do to compute one of `queries` and one of `keys`."""
    q, k = (
        best_by_form(side for value in values for side in walker.sides(value) if _has_work(side))
        for values in (queries, keys)
    )
    if not q or not k:
        return None

    def rank(form: Form) -> tuple[object, ...]:
        merits = merit(q[form]), merit(k[form])
        work = form.rotation != "none", form.norm != "none", form.streams
        return *work, all(m[0] for m in merits), sum(m[1] for m in merits)

    declines = []
    for form in sorted((form for form in q if form in k), key=rank, reverse=True):
        found = QueryKey(_anchor(q[form][0]), (q[form], k[form]))
        if not (reason := mismatch(walker.graph, found)):
            return found
        declines.append(Decline(found.anchor, "operand", reason))
    query, key = (max(sides.values(), key=merit)[0] for sides in (q, k))
    reason = f"Q has {_describe(query.form)}, but K has {_describe(key.form)}"
    return declines[0] if declines else Decline(_anchor(query), "operand", reason)


def _before_product(operand: Value) -> list[Value]:
    """Returns the operand, and the tensors of which it is only scaled, repeated or extended."""
    values = [operand]
    for value in values:
        if len(values) > 2 * MAX_STEPS:
            break
        if node := value.made_by(*_BEFORE_PRODUCT):
            values += node.inputs if node.op == "Concat" else node.inputs[:1]
        elif node := value.made_by("Mul", "Div"):
            others = [v for v in node.inputs if v.shape is None or dims.product(v.shape) != 1]
            values += others if len(others) == 1 else []
    return values


def _rotating(walker: HeadWalker, operands: Sequence[Sequence[Value]]) -> Iterator[Node]:
    for value in itertools.chain(*operands):
        yield from walker.rotations[value].nodes if value in walker.rotations else ()


def _pair_the_rest(walker: HeadWalker, left: list[Rotation]) -> Iterator[QueryKey | Decline]:
    inner = {node for rotation in left for node in rotation.nodes if node is not rotation.anchor}
    left = sorted((r for r in left if r.anchor not in inner), key=lambda r: r.anchor.position)
    while left:
        results = [_after(rotation.output) for rotation in left[:2]]
        found = pair(walker, *results) if len(results) == 2 else None
        if isinstance(found, QueryKey):
            yield found
            del left[:2]
        else:
            first = left.pop(0)
            reason = "it rotates one tensor, and no other is rotated alike as its Q or K"
            yield Decline(first.anchor, "operand", reason)


def _after(value: Value) -> list[Value]:
    return [value, *(node.output for node in steps_after(value, lambda node: node.op in _LAYOUT))]


def _has_work(side: Side) -> bool:
    return bool(side[0].norm or side[0].rotation)


def _anchor(stream: Stream) -> Node:
    work = stream.rotation or stream.norm
    assert work is not None
    return work.anchor


def _describe(form: Form) -> str:
    span = "each head" if form.norm == "head" else "all heads"
    norm = f"an RMSNorm of {span} with epsilon {form.epsilon:g}"
    rotated = f"{form.rotary_size} of {form.head_size} channels rotated ({form.rotation})"
    return " and ".join([norm] * (form.norm != "none") + [rotated] * bool(form.rotary_size))


def mismatch(graph: Graph, found: QueryKey) -> str | None:
    """Says why the plugin's one pair of tables can't stand for those of all streams."""
    if found.results[0] is found.results[1]:
        return "Q and K are one tensor"
    batches = set()
    for q, k in zip(*found.sides, strict=True):
        if not (q.rotation and k.rotation):
            return None
        for stream, rotation in ((q, q.rotation), (k, k.rotation)):
            for table in rotation.tables:
                if not _has_a_row_for_each_token(table, rotation, stream.token_axis):
                    name, shape = table.value.name, dims.describe(table.value.shape)
                    return f"its table {name!r} is {shape}, not one row a token for all heads"
                batches.add(table.outer[0] == 1)
        if q.is_rotated_jointly != k.is_rotated_jointly or not _same_tables(graph, q, k):
            return "Q and K are rotated with different tables"
    return "only some of its tables have a batch axis" if len(batches) > 1 else None


def _has_a_row_for_each_token(table: Table, rotation: Rotation, token_axis: int) -> bool:
    batch, tokens, heads = (table.outer[axis] for axis in (0, token_axis, 3 - token_axis))
    stretches_batch = rotation.shape[0] == 1 and batch != 1
    return heads == 1 and not stretches_batch and (tokens == 1) == (rotation.shape[token_axis] == 1)


def _same_tables(graph: Graph, q: Stream, k: Stream) -> bool:
    assert q.rotation is not None and k.rotation is not None
    entries = [
        *zip(q.rotation.cos, k.rotation.cos, strict=True),
        *zip(q.rotation.sin, k.rotation.sin, strict=True),
    ]

    def same(a: Table, b: Table) -> bool:
        axes = a.order.index(q.token_axis), b.order.index(k.token_axis)
        if (a.width, a.rank, axes[0]) != (b.width, b.rank, axes[1]):
            return False
        positions = a.positions or Value(""), b.positions or Value("")
        return same_values(graph, a.value, b.value) and same_values(graph, *positions)

    tables = {(a.table, b.table) for a, b in entries}
    is_aligned = all((a.column, a.sign) == (b.column, b.sign) for a, b in entries)
    return is_aligned and all(itertools.starmap(same, tables))
