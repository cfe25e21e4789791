"""Reads softmax(scale Q K^T, masked) V from an Attention node, or from two products."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from trt_fuse.graph_passes.ir import dims, dtypes
from trt_fuse.graph_passes.ir.dims import Dim
from trt_fuse.graph_passes.ir.graph import Node, Value
from trt_fuse.graph_passes.match.key_mask import KeyMask, MaskReader
from trt_fuse.graph_passes.match.layouts import Layout, Placed
from trt_fuse.graph_passes.match.site import Decline
from trt_fuse.graph_passes.match.walks import (
    MAX_STEPS,
    is_float_cast,
    is_view,
    steps_after,
    trace,
)

_PRODUCTS = ("MatMul", "Einsum")
_MATMUL_BY_RANK = {3: "bij,bjk->bik", 4: "bhij,bhjk->bhik"}

Route = list[tuple[Node, Value]]  # each node in order, and the scores as it reads them


@dataclass(frozen=True)
class DotProduct:
    anchor: Node
    operands: Sequence[Placed]  # Q, K and V, each with its own tokens as the role s
    result: Placed
    scale: float
    masks: Sequence[KeyMask]
    nodes: Sequence[Node]
    scores: Sequence[Placed] = ()  # each tensor between the products


def head_counts(anchor: Node) -> list[int]:
    """Returns the numbers of heads to try, for scores whose first axis is batch x heads.

    Any divisor of that axis is right. The one that the model splits off again saves copies.
    """
    if anchor.op != "Softmax" or not (route := _route_after(anchor.output)):
        return [1]
    split = (step.output.shape or () for step in steps_after(route[-1][0].output, is_view))
    return [*(s[1] for s in split if len(s) == 4 and isinstance(s[1], int) and s[1] > 1), 1][-2:]


def dot_product(anchor: Node, reader: MaskReader, heads: int) -> DotProduct:
    """Reads the attention at a Softmax or an Attention node. Raises Decline if it isn't plain."""
    if anchor.op == "Attention":
        return _of_node(anchor, reader)
    if anchor.op != "Softmax":
        raise Decline(anchor, "operand", "it is neither a Softmax nor ONNX's Attention")
    before, after = _route_before(anchor.inputs[0]), _route_after(anchor.output)
    if not before or not after:
        raise Decline(anchor, "operand", "it does more to its scores than to scale and mask them")
    first, steps = before[0][0], [*before[1:], (anchor, anchor.inputs[0]), *after[:-1]]
    query, key, layout = _first_product(anchor, first, heads)
    scores = [Placed(first.output, layout)]
    for node, _ in steps:
        found = scores[-1].layout.after(node)
        if found is None or found.axes[-1:] != layout.axes[-1:]:
            raise Decline(anchor, "shape", f"node {node.label!r} regroups or repeats its scores")
        scores.append(Placed(node.output, found))
    if anchor.attrs["axis"] not in (-1, (anchor.output.rank or 0) - 1):
        raise Decline(anchor, "axis", "its softmax isn't over the keys")
    scale, masks = _scale_and_masks(anchor, reader, before[1:], scores)
    second = after[-1][0]
    value, result = _second_product(anchor, second, scores[-1].layout)
    guards = [guard for node, p in after for guard in _nan_test(node, p)]
    nodes = [first, *(node for node, _ in steps), *guards, second]
    return DotProduct(anchor, (query, key, value), result, scale, masks, nodes, scores)


def scaling(node: Node) -> tuple[Value, float] | None:
    """Returns the tensor that the node multiplies by a constant number, and that number."""
    if node.op == "Div" and node.inputs[1].scalar:
        return node.inputs[0], 1 / float(node.inputs[1].scalar)
    for x, factor in (node.inputs, node.inputs[::-1]) if node.op == "Mul" else ():
        if factor.scalar is not None:
            return x, float(factor.scalar)
    return None


def _route_before(value: Value) -> Route:
    """Returns the nodes from the nearest product to `value`, or none."""
    pending: list[tuple[Value, Route]] = [(value, [])]
    for result, route in pending:
        node = result.producer
        if node is None or node.fault or len(pending) > 4 * MAX_STEPS:
            continue
        if node.op in _PRODUCTS:
            return [(node, node.inputs[0]), *route]
        operands = {"Add": node.inputs, "Where": node.inputs[1:]}.get(node.op, [])
        if scaled := scaling(node):
            operands = [scaled[0]]
        elif is_view(node):
            operands = node.inputs[:1]
        pending += ((x, [(node, x), *route]) for x in operands)
    return []


def _route_after(p: Value) -> Route:
    """Returns the nodes from the probabilities to their product with V, or none."""
    pending: list[tuple[Value, Route]] = [(p, [])]
    for x, route in pending:
        for node in x.readers if len(pending) < MAX_STEPS else ():
            is_data = not node.fault and node.inputs[0] is x
            if is_data and node.op in _PRODUCTS:
                return [*route, (node, x)]
            if (is_data and (is_view(node) or _is_idle_dropout(node))) or _nan_test(node, x):
                pending.append((node.output, [*route, (node, x)]))
    return []


def _is_idle_dropout(node: Node) -> bool:
    return node.op == "Dropout" and ((training := node.input(2)) is None or training.scalar == 0)


def _nan_test(node: Node, p: Value) -> list[Node]:
    """Returns the IsNaN and its casts, if the node zeroes the `p` of a query that has no key."""
    if node.op != "Where" or node.inputs[2] is not p or node.inputs[1].scalar != 0:
        return []
    if (test := node.inputs[0].made_by("IsNaN")) is None:
        return []
    tested, casts = trace(test.inputs[0], is_float_cast)
    return [*casts, test] if tested is trace(p, is_float_cast)[0] else []


def _scale_and_masks(
    anchor: Node, reader: MaskReader, route: Route, scores: Sequence[Placed]
) -> tuple[float, list[KeyMask]]:
    layouts = {placed.value: placed.layout for placed in scores}
    scale, masks = 1.0, []
    for node, x in reversed(route):
        if scaled := scaling(node):
            scale *= scaled[1]
        elif node.op == "Add":
            masks += reader.added(anchor, node.inputs[node.inputs[0] is x], layouts[x], scale)
        elif node.op == "Where":
            keeps = node.inputs[1] is x
            masks += reader.chosen(anchor, node.inputs[0], layouts[x], keeps)
            reader.require_dropping(anchor, node.inputs[1 + keeps], scale)
    return scale, masks


def _terms(anchor: Node, product: Node) -> list[str]:
    """Returns the letters of a product's two operands and result, as an Einsum has them."""
    equation = product.attrs.get("equation") or _MATMUL_BY_RANK.get(product.output.rank or 0, "")
    terms = equation.replace(" ", "").replace("->", ",").split(",")
    tensors = (*product.inputs, product.output)
    ranks = {*(len(set(term)) for term in terms), *map(len, terms), *(x.rank for x in tensors)}
    if len(terms) != 3 or len(tensors) != 3 or ranks not in ({3}, {4}):
        raise Decline(anchor, "shape", f"{product.label!r} isn't a product of two stacks of heads")
    return terms


def _leading_axes(term: str) -> list[str]:
    return ["b", "h"] if len(term) == 4 else ["bh"]


def _first_product(anchor: Node, product: Node, heads: int) -> tuple[Placed, Placed, Layout]:
    q, k, scores = _terms(anchor, product)
    *outer, queries, keys = list(scores)
    if set(q) - {queries} != set(k) - {keys} or not set(outer) < set(q):
        raise Decline(anchor, "axis", f"{product.label!r} doesn't multiply queries by keys")
    roles = dict(zip(scores, [*_leading_axes(scores), "s", "s"], strict=True))
    query, key = (
        _placed(anchor, x, [roles.get(letter, "d") for letter in term], heads)
        for x, term in zip(product.inputs, (q, k), strict=True)
    )
    sizes = {**query.layout.sizes, "t": key.layout.sizes["s"]}
    return query, key, Layout.of([*_leading_axes(scores), "s", "t"], sizes)


def _second_product(anchor: Node, product: Node, scores: Layout) -> tuple[Placed, Placed]:
    p, v, y = _terms(anchor, product)
    *outer, queries, keys = list(p)
    is_weighted_sum = set(v) - {keys} == set(y) - {queries} and set(outer) < set(v)
    if not is_weighted_sum or not scores.fits(*_leading_axes(p), "s", "t"):
        raise Decline(anchor, "axis", f"{product.label!r} doesn't sum each head's values")
    roles = dict(zip(p, [*_leading_axes(p), "s", "s"], strict=True))
    v_axes, y_axes = ([roles.get(letter, "d") for letter in term] for term in (v, y))
    value = _placed(anchor, product.inputs[1], v_axes, int(scores.sizes["h"]))
    return value, Placed(product.output, Layout.of(y_axes, scores.sizes))


def _placed(anchor: Node, x: Value, axes: Sequence[str], heads: int) -> Placed:
    """Gives `x` a layout, in which an axis of two roles has that many heads."""
    if x.shape is None or x.rank != len(axes) or sorted("".join(axes)) != sorted("bhsd"):
        raise Decline(anchor, "shape", f"{x.name!r} has no known batch, heads and tokens")
    sizes: dict[str, Dim] = {}
    for axis, size in zip(axes, x.shape, strict=True):
        if len(axis) == 1:
            sizes[axis] = size
        else:
            sizes |= {
                "h": heads,
                axis.replace("h", ""): dims.quotient(size, heads) or dims.unknown(),
            }
    if not all(isinstance(sizes[role], int) and sizes[role] for role in "hd"):
        raise Decline(anchor, "shape", f"the heads of {x.name!r} have no fixed number and size")
    return Placed(x, Layout.of(axes, sizes))


def _of_node(node: Node, reader: MaskReader) -> DotProduct:
    attrs: Mapping[str, float] = node.attrs
    features = {
        "a causal mask": attrs["is_causal"],
        "a softcap": attrs["softcap"],
        "a sliding window": any(attrs[name] >= 0 for name in attrs if "window" in name),
        "a cache or key lengths": any(value.name for value in node.inputs[4:]),
        "several outputs": any(value.outputs or value.escapes for value in node.outputs[1:]),
    }
    if present := [feature for feature, is_present in features.items() if is_present]:
        raise Decline(node, "operand", f"it has {' and '.join(present)}")
    axes = ["b", "s", "hd"] if node.inputs[0].rank == 3 else [*"bhsd"]
    counts = [int(attrs.get(f"{side}_num_heads", 0)) for side in ("q", "kv", "kv")]
    operands = [_placed(node, x, axes, n) for x, n in zip(node.inputs, counts, strict=False)]
    sizes = {**operands[0].layout.sizes, "t": operands[1].layout.sizes["s"]}
    scores, masks = Layout.of("bhst", sizes), []
    if mask := node.input(3):
        length = (mask.shape or (1,))[-1]
        if length == 1 or dims.differ(length, sizes["t"]):
            raise Decline(node, "shape", f"its mask {mask.name!r} has no entry for each key")
        is_boolean = mask.dtype == dtypes.BOOL
        masks = (
            reader.chosen(node, mask, scores, True)
            if is_boolean
            else reader.added(node, mask, scores, 1)
        )
    scale = attrs.get("scale", int(sizes["d"]) ** -0.5)
    return DotProduct(node, operands, Placed(node.output, operands[0].layout), scale, masks, [node])
