"""Extends a dot-product attention to all that one plugin can do before and after it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from trt_fuse.graph_passes.ir import dims
from trt_fuse.graph_passes.ir.graph import Node, Value
from trt_fuse.graph_passes.match.channels import alike
from trt_fuse.graph_passes.match.dot_product import DotProduct, scaling
from trt_fuse.graph_passes.match.heads import PACKED, Form, HeadWalker, Side, Stream, View
from trt_fuse.graph_passes.match.layouts import Layout, Placed, ungrouped
from trt_fuse.graph_passes.match.qk import QueryKey, mismatch
from trt_fuse.graph_passes.match.site import Decline
from trt_fuse.graph_passes.match.walks import MAX_STEPS, is_view, steps_after

_AXES_BY_LAYOUT = {"bshd": "bshd", "bhsd": "bhsd", PACKED: ("b", "s", "hd")}


@dataclass(frozen=True)
class Operand:
    """One way for the plugin to compute Q, K or V."""

    path: tuple[Placed, ...]  # from the product back to the side's result
    nodes: tuple[Node, ...]
    scale: float = 1.0
    side: Side = ()

    @property
    def heads(self) -> int:
        return int(self.path[-1].layout.sizes["h"])

    @property
    def sources(self) -> list[Value]:
        return [stream.source.value for stream in self.side]

    @property
    def tokens(self) -> list[dims.Dim]:
        views = (stream.source for stream in self.side)
        return [(value.shape or ())[layout.index("s")] for value, layout in views]


@dataclass(frozen=True)
class WholeAttention:
    core: DotProduct
    query: Operand
    key: Operand
    value: Operand
    results: Sequence[Placed]  # from the second product on to the site's output
    closing: Sequence[Node]  # the nodes between those

    @property
    def operands(self) -> tuple[Operand, ...]:
        return self.query, self.key, self.value

    @property
    def pair(self) -> QueryKey:
        return QueryKey(self.core.anchor, (self.query.side, self.key.side))

    @property
    def scale(self) -> float:
        return self.core.scale * self.query.scale * self.key.scale

    @property
    def nodes(self) -> list[Node]:
        before = (node for x in self.operands for stream in x.side for node in stream.nodes)
        return sorted({*before, *self.closing}, key=lambda node: node.position)


def whole_attention(walker: HeadWalker, core: DotProduct) -> WholeAttention:
    """Returns the most that the plugin can take in. Raises Decline if it can't read an operand."""
    _require_matching_extents(core)
    queries, keys, values = (
        list(_operands(walker, core, start, role))
        for start, role in zip(core.operands, "qkv", strict=True)
    )
    merit = _merit_in(core.operands[2].value.dtype)
    best_query: dict[Form, Operand] = {q.side[0].form: q for q in sorted(queries, key=merit)}

    def rank(key: Operand) -> tuple[object, ...]:
        form = key.side[0].form
        return form.rotation != "none", form.norm != "none", form.streams, -key.heads, merit(key)

    for key in sorted(keys, key=rank, reverse=True):
        query = best_query.get(key.side[0].form)
        value = max((v for v in values if _is_value_of(key, v)), key=merit, default=None)
        if query and value:
            found = WholeAttention(core, query, key, value, *_closing(core.result))
            if found.pair.form.rotation == "none" or not mismatch(walker.graph, found.pair):
                return found
    reason = "its Q, K and V are in no layouts that the plugin reads together"
    raise Decline(core.anchor, "permutation", reason)


def _require_matching_extents(core: DotProduct) -> None:
    """A product may broadcast any outer axis, but the plugin shares only K's and V's heads."""
    q, k, v = (operand.layout.sizes for operand in core.operands)
    if q["d"] != v["d"]:
        raise Decline(core.anchor, "shape", f"V's head size is {v['d']}, but Q's is {q['d']}")
    shares_batch = any((x["b"] == 1) != (q["b"] == 1) for x in (k, v))
    if shares_batch or any(int(q["h"]) % int(x["h"]) for x in (k, v)):
        raise Decline(core.anchor, "shape", "it broadcasts an operand over the batch or Q's heads")


def _operands(walker: HeadWalker, core: DotProduct, start: Placed, role: str) -> Iterator[Operand]:
    operand: Operand | None = Operand((start,), tuple(core.nodes))
    while operand and len(operand.path) < MAX_STEPS:
        value, layout = operand.path[-1].value, operand.path[-1].layout
        heads = operand.heads, int(layout.sizes["d"])
        for name, axes in _AXES_BY_LAYOUT.items():
            if layout.fits(*axes):
                for side in walker.walk(Stream((View(value, name),), operand.nodes, heads)):
                    yield replace(operand, side=side)
        if value.escapes or not set(value.readers) <= set(operand.nodes):
            return  # others read it, so it stays
        operand = _step_back(operand, role)


def _step_back(operand: Operand, role: str) -> Operand | None:
    last = operand.path[-1]
    if (node := last.value.producer) is None or node.fault:
        return None
    if role != "q" and (grouped := ungrouped(last)):
        return Operand((*operand.path, *grouped[0]), (*grouped[1], *operand.nodes), operand.scale)
    scaled = scaling(node) if role != "v" else None
    if not (scaled or _is_rearrangement(node)):
        return None
    x, factor = scaled or (node.inputs[0], 1.0)
    if (layout := last.layout.before(node, x)) is None:
        return None
    path = (*operand.path, Placed(x, layout))
    return Operand(path, (node, *operand.nodes), operand.scale * factor)


def _is_rearrangement(node: Node) -> bool:
    return is_view(node) or node.op == "Transpose"


def _merit_in(dtype: int) -> Callable[[Operand], tuple[bool, int, int]]:
    """Orders operands: the best needs no cast, starts earliest, and absorbs the most."""

    def merit(operand: Operand) -> tuple[bool, int, int]:
        ends = (*operand.sources, operand.path[-1].value)
        start = sum(x.producer.position if x.producer else -1 for x in operand.sources)
        absorbed = sum(len(stream.nodes) for stream in operand.side)
        return all(x.dtype == dtype for x in ends), -start, absorbed

    return merit


def _is_value_of(key: Operand, value: Operand) -> bool:
    form = value.side[0].form
    if (form.norm, form.rotation, value.heads) != ("none", "none", key.heads):
        return False
    # The product proves that the streams' total lengths agree.
    return len(key.side) == form.streams and (
        form.streams == 1 or any(map(alike, key.tokens, value.tokens))
    )


def _closing(result: Placed) -> tuple[list[Placed], list[Node]]:
    """Follows the result until its heads are joined, or else as far as they are in that order."""
    path, steps = [result], steps_after(result.value, _is_rearrangement)
    for node in steps:
        layout = path[-1].layout
        if layout.fits("b", "s", "hd") or (found := layout.after(node)) is None:
            break
        path.append(Placed(node.output, found))
    joined = Layout.of("bshd", result.layout.sizes).order
    end = max((i for i, placed in enumerate(path) if placed.layout.order == joined), default=0)
    return path[: end + 1], steps[:end]
