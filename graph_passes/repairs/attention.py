"""Rewrites an Attention node to the form that TensorRT's parser imports.

That form has one output, no cache, and either one mask or `is_causal`. The parser refuses most
else, but ignores windows and `nonpad_kv_seqlen`. What can be said with a Concat and a mask stays an
Attention node, so that TensorRT can still choose a fused kernel. The rest is inlined.
"""

import functools
import itertools
import math

from trt_fuse.graph_passes.ir import dims, dtypes
from trt_fuse.graph_passes.ir.graph import Graph, Node, Value
from trt_fuse.graph_passes.ir.writer import Writer
from trt_fuse.graph_passes.match.walks import is_view, trace
from trt_fuse.graph_passes.repairs.function_body import inline_body
from trt_fuse.graph_passes.repairs.profile_shapes import ProfileShapes
from trt_fuse.graph_passes.repairs.rule import Decline, Fix, rule

_MASK, _PAST_KEY, _PAST_VALUE, _KEY_LENGTHS = 3, 4, 5, 6
_TOKENS = 2  # the axis, in (batch, heads, tokens, head size)
_SWAP_HEADS_AND_TOKENS = [0, 2, 1, 3]
_MOVES = ("Expand", "Slice", "Tile", "Transpose")
_FIRST_OPSET_WITH_SHORT_MASKS = 24


@rule("attention", ["Attention"])
def attention(graph: Graph, node: Node, _: ProfileShapes) -> Fix | Decline | None:
    if features := _beyond_the_layer(node):
        return inline_body(
            graph, node, f"has {' and '.join(features)}, which TensorRT's attention layer lacks"
        )
    features = _beyond_the_parser(node, graph.context.opset)
    if not features:
        return None
    listed = " and ".join(features)
    if _rank(node) is None or not all(value.dtype for value in node.inputs if value.name):
        return Decline(f"it has {listed}, and the rank or type of its inputs is unknown")
    return Fix(
        f"Node {node.label!r} (Attention) has {listed}, which TensorRT can't import. "
        "Rewrote it around a plain Attention node.",
        lambda: _simplify(Writer(graph, node), node),
    )


def _beyond_the_layer(node: Node) -> list[str]:
    """What no Attention node that TensorRT imports can compute."""
    query_type = node.inputs[0].dtype
    features = {
        "FP64 inputs": query_type == dtypes.FP64,
        "a softcap": node.attrs["softcap"] != 0,
        "its scores as an output": any(v.outputs or v.escapes for v in node.outputs[3:]),
        "values of another head size than its keys": dims.differ(
            _width(node.inputs[1]), _width(node.inputs[2])
        ),
        "values of another type than its keys": node.inputs[1].dtype != node.inputs[2].dtype,
        "a softmax in a narrower type": "softmax_precision" in node.attrs
        and not dtypes.holds(node.attrs["softmax_precision"], query_type),
    }
    return [feature for feature, is_present in features.items() if is_present]


def _beyond_the_parser(node: Node, opset: int) -> list[str]:
    mask = node.input(_MASK)
    mask_types = (dtypes.UNKNOWN, dtypes.BOOL, node.inputs[0].dtype)
    has_cache = node.input(_PAST_KEY) or node.input(_PAST_VALUE)
    features = {
        "a key-value cache": has_cache,
        "several outputs": len(node.outputs) > 1 and not has_cache,
        "both a mask and is_causal": mask and node.attrs["is_causal"],
        "a mask of another type than its queries": mask and mask.dtype not in mask_types,
        "a boolean mask at a head size that is no multiple of 8": mask
        and (mask.dtype == dtypes.BOOL or _is_made_of_booleans(mask))
        and _needs_float_mask(node),
        "a mask shorter than its keys": not has_cache
        and _is_short(node, _token_count(node.inputs[1]), opset),
        "nonpad_kv_seqlen": node.input(_KEY_LENGTHS),
        "a sliding window": max(_window(node)) >= 0,
        "softmax_precision": "softmax_precision" in node.attrs,
    }
    return [feature for feature, is_present in features.items() if is_present]


def _is_made_of_booleans(mask: Value) -> bool:
    """Whether it is a Where of 0 and minus infinity, which TensorRT turns into a boolean mask."""
    source, _ = trace(mask, lambda node: is_view(node) or node.op in _MOVES)
    where = source.made_by("Where")
    return where is not None and any(
        shown.is_filled_with(0) and hidden.is_filled_with(-math.inf)
        for shown, hidden in itertools.permutations(where.inputs[1:])
    )


def _needs_float_mask(node: Node) -> bool:
    """Whether TensorRT's builder fails on a boolean mask at this head size, in FP16 and BF16.

    An FP32 node counts too, since `--precision` may convert it after the repairs.
    """
    width = _width(node.inputs[0])
    heads = node.attrs.get("q_num_heads") if _rank(node) == 3 else 1
    if not isinstance(width, int) or not heads:
        return False
    return width // heads in range(8, 256) and width // heads % 8 != 0


def _simplify(writer: Writer, node: Node) -> None:
    query, key, value = node.inputs[:3]
    is_3d = _rank(node) == 3
    if is_3d:
        query = _split_heads(writer, query, node.attrs["q_num_heads"])
        key, value = (_split_heads(writer, x, node.attrs["kv_num_heads"]) for x in (key, value))
    is_one_step = _token_count(key) == 1
    if past_key := node.input(_PAST_KEY):
        key = writer.op("Concat", past_key, key, axis=_TOKENS)
    if past_value := node.input(_PAST_VALUE):
        value = writer.op("Concat", past_value, value, axis=_TOKENS)
    for present, cache in zip(node.outputs[1:], (key, value), strict=False):
        if present.name:
            writer.replace(present, cache)

    mask, lengths = _given_mask(writer, node, key), node.input(_KEY_LENGTHS)
    # The one new key of a decoding step is the last, and every query may see it.
    is_causal = bool(node.attrs["is_causal"]) and not (is_one_step and not lengths)
    attrs = {"scale": node.attrs["scale"]} if "scale" in node.attrs else {}
    may_hide_all_keys = lengths or max(_window(node)) >= 0 or (is_causal and mask)
    if may_hide_all_keys or (is_causal and past_key):
        mask = _combine(writer, mask, _visible_keys(writer, node, query, key, is_causal))
    else:
        attrs["is_causal"] = int(is_causal)
    if mask and mask.dtype == dtypes.BOOL and _needs_float_mask(node):
        # Not a Where, which TensorRT would turn back into a boolean mask.
        mask, may_hide_all_keys = writer.op("Log", writer.cast(mask, query.dtype)), True
    result = writer.op("Attention", query, key, value, *filter(None, [mask]), **attrs)
    if mask and may_hide_all_keys:
        result = _zero_masked_rows(writer, result, mask)
    if is_3d:
        result = writer.op("Transpose", result, perm=_SWAP_HEADS_AND_TOKENS)
        result = writer.op("Reshape", result, writer.ints([0, 0, -1]))
    writer.replace(node.output, result)


def _given_mask(writer: Writer, node: Node, key: Value) -> Value | None:
    """The node's own mask, boolean or in the queries' type, and as long as the keys."""
    mask = node.input(_MASK)
    if mask is None:
        return None
    if _is_made_of_booleans(mask) and _needs_float_mask(node):
        mask = writer.op("Equal", mask, writer.constant(0, mask.dtype))
    elif mask.dtype != dtypes.BOOL:
        mask = writer.cast(mask, node.inputs[0].dtype)
    if not _is_short(node, _token_count(key), writer.opset):
        return mask
    total = writer.op("Shape", key, start=_TOKENS, end=_TOKENS + 1)
    missing = writer.op("Sub", total, writer.op("Shape", mask, start=-1))
    shape = writer.op("Concat", writer.op("Shape", mask, end=-1), missing, axis=0)
    hidden = writer.constant(False if mask.dtype == dtypes.BOOL else -math.inf, mask.dtype)
    return writer.op("Concat", mask, writer.op("Expand", hidden, shape), axis=-1)


def _is_short(node: Node, key_count: dims.Dim, opset: int) -> bool:
    """Whether the mask may end before the keys do. ONNX then hides the remaining keys."""
    mask = node.input(_MASK)
    if mask is None or opset < _FIRST_OPSET_WITH_SHORT_MASKS or _width(mask) == key_count:
        return False
    width = _width(mask)
    return width == 1 or dims.differ(width, key_count) or bool(node.input(_KEY_LENGTHS))


def _visible_keys(writer: Writer, node: Node, query: Value, key: Value, is_causal: bool) -> Value:
    """A boolean mask of what causality, the window and the key lengths let each query see."""
    query_count, key_count = writer.size(query, _TOKENS), writer.size(key, _TOKENS)
    zero, one = writer.ints(0), writer.ints(1)
    keys = writer.op("Range", zero, key_count, one)
    queries = writer.along("Unsqueeze", writer.op("Range", zero, query_count, one), [1])
    # A query's position among the keys counts the cached keys before it.
    if lengths := node.input(_KEY_LENGTHS):
        lengths = writer.along("Unsqueeze", lengths, [1, 2, 3])
        queries = writer.op("Add", queries, writer.op("Sub", lengths, query_count))
    elif past_key := node.input(_PAST_KEY):
        queries = writer.op("Add", queries, writer.size(past_key, _TOKENS))

    left, right = _window(node)
    right = 0 if is_causal else right
    ahead = writer.op("Sub", keys, queries)
    tests = []
    if left >= 0:
        tests.append(writer.op("GreaterOrEqual", ahead, writer.ints(-left)))
    if right >= 0:
        tests.append(writer.op("LessOrEqual", ahead, writer.ints(right)))
    if lengths:  # ONNX Runtime wants a mask with a row for each query
        every_row = writer.op("Expand", keys, writer.op("Shape", ahead))
        tests.append(writer.op("Less", every_row, lengths))
    return functools.reduce(functools.partial(writer.op, "And"), tests)


def _combine(writer: Writer, mask: Value | None, visible: Value) -> Value:
    if mask is None:
        return visible
    if mask.dtype == dtypes.BOOL:
        return writer.op("And", mask, visible)
    return writer.op("Where", visible, mask, writer.constant(-math.inf, mask.dtype))


def _zero_masked_rows(writer: Writer, result: Value, mask: Value) -> Value:
    """ONNX gives zeros to a query that sees no key, such as left padding. TensorRT may not."""
    hidden = 0 if mask.dtype == dtypes.BOOL else -math.inf
    highest = writer.along("ReduceMax", writer.cast(mask, result.dtype), [-1])
    sees_nothing = writer.op("Equal", highest, writer.constant(hidden, result.dtype))
    return writer.op("Where", sees_nothing, writer.constant(0, result.dtype), result)


def _split_heads(writer: Writer, value: Value, heads: int) -> Value:
    split = writer.op("Reshape", value, writer.ints([0, 0, heads, -1]))
    return writer.op("Transpose", split, perm=_SWAP_HEADS_AND_TOKENS)


def _rank(node: Node) -> int | None:
    """Of the queries, keys and values, which ONNX requires to be the same."""
    return next((value.rank for value in node.inputs[:3] if value.rank), None)


def _token_count(value: Value) -> dims.Dim:
    return value.shape[-2] if value.shape else dims.unknown()


def _width(value: Value) -> dims.Dim:
    return value.shape[-1] if value.shape else dims.unknown()


def _window(node: Node) -> tuple[int, int]:
    """How many keys a query sees to its left and right, or -1 for all."""
    return node.attrs.get("left_window_size", -1), node.attrs.get("right_window_size", -1)
