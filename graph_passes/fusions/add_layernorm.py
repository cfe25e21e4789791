r"""A residual sum, the bias of the layer before it, and the layer normalisation of that sum.

 X    bias
  \   /
   Add   residual            X   residual   bias
     \   /                    \     |      /
      Add             =>        AddLayerNorm
     /   \                       |Y     |sum
LayerNorm  next residual
"""

from collections.abc import Container, Iterator
from dataclasses import dataclass

from trt_fuse.graph_passes.fusions.base import add_plugin, plugin_fusion
from trt_fuse.graph_passes.fusions.common import casts, norms
from trt_fuse.graph_passes.ir import dims, dtypes
from trt_fuse.graph_passes.ir.graph import Graph, Node, TensorType, Value, require
from trt_fuse.graph_passes.ir.writer import Writer
from trt_fuse.graph_passes.match.layer_norm import LayerNorm, layer_norms
from trt_fuse.graph_passes.match.site import Decline, Site, attempt
from trt_fuse.graph_passes.match.walks import RESHAPES, is_vector_along, is_view, only_reader, trace
from trt_fuse.plugins.ops.add_layernorm.spec import SPEC


@dataclass(frozen=True)
class _Biased:
    """`nodes` add `bias` to `rows`."""

    rows: Value
    bias: Value | None = None
    nodes: tuple[Node, ...] = ()


@dataclass(frozen=True)
class _Match:
    norm: LayerNorm
    channels: int
    x: Value
    residual: Value
    bias: Value | None
    sums: list[Node]  # all that lies between those three and `total`
    total: Value
    views: list[Node]  # the reshapes and casts between that and the normalisation
    boundary: casts.Boundary


def _match(graph: Graph) -> Iterator[Site | Decline]:
    found = list(layer_norms(graph))
    # The Add of another normalisation's beta belongs to that normalisation.
    taken = {node for norm in found for node in norm.nodes}
    for norm in found:
        yield from attempt(_site, norm, taken)


def _site(norm: LayerNorm, taken: Container[Node]) -> Site | None:
    total, views = trace(norm.input, lambda node: is_view(node) or _is_unit_scale(node))
    last = _without_bias(total, taken) or _Biased(total)
    add = last.rows.made_by("Add")
    if add is None or add in taken or (last.bias and only_reader(last.rows) is None):
        return None
    if any(_is_one_row(value, add.output) for value in add.inputs):
        return None  # a bias alone is no residual
    if norm.axes == (1,) and (norm.input.rank or 0) > 2:
        return None  # transpose_layernorm's site
    _require_rows(norm, add)
    channels = norms.row_length(norm, total, -1)
    norms.require_epsilon(norm.anchor, norm.epsilon)

    boundary = casts.boundary(norm.anchor, [*add.inputs, *filter(None, [last.bias])], norm.output)
    x, residual, *rest = boundary.inputs
    bias, sums = rest[0] if rest else None, [add, *last.nodes]
    for term, other in ((x, residual), (residual, x)):
        if bias is None and (first := _private_bias(term, add, taken)):
            x, residual, bias, sums = first.rows, other, first.bias, [*first.nodes, *sums]
    views += norm.input_casts
    found = _Match(norm, channels, x, residual, bias, sums, total, views, boundary)
    targets = [value for view in views if view.op in RESHAPES for value in view.inputs[1:]]
    return Site(
        norm.anchor,
        nodes=[*sums, *views, *norm.nodes, *boundary.casts_after],
        inputs=[value for value in (x, residual, bias, norm.gamma, norm.beta, *targets) if value],
        outputs=[boundary.output],
        optional=[total, *(view.output for view in views)],
        rewrite=lambda writer, with_sum: _rewrite(writer, found, with_sum),
    )


def _is_unit_scale(node: Node) -> bool:
    """Whether the node multiplies or divides by 1, as diffusers does after every attention."""
    is_scale = node.op in ("Mul", "Div") and node.inputs[1].scalar == 1
    return is_scale and node.output.rank == node.inputs[0].rank


def _is_one_row(value: Value, like: Value) -> bool:
    if value.shape is None or value.shape == like.shape:
        return False
    return all(size == 1 for size in value.shape[:-1])


def _without_bias(value: Value, taken: Container[Node]) -> _Biased | None:
    add = value.made_by("Add")
    if add is None or add in taken:
        return None
    for rows, bias in (add.inputs, add.inputs[::-1]):
        if (
            rows.shape
            and _is_one_row(bias, rows)
            and is_vector_along(bias, len(rows.shape) - 1, rows)
        ):
            return _Biased(rows, bias, (add,))
    return None


def _private_bias(term: Value, add: Node, taken: Container[Node]) -> _Biased | None:
    """Splits the bias off a term of the sum, if only `add` reads that term."""
    biased, scales = trace(term, _is_unit_scale)
    found = _without_bias(biased, taken)
    if found is None:
        return None
    nodes = [*found.nodes, *scales]
    if (reader := only_reader(term)) and reader is not add:
        nodes.append(reader)  # the cast that widens it
    if not all(only_reader(node.output) for node in nodes):
        return None
    return _Biased(found.rows, found.bias, tuple(nodes))


def _require_rows(norm: LayerNorm, add: Node) -> None:
    for value in (*add.inputs, norm.input):
        if value.shape is None:
            raise Decline(norm.anchor, "shape", f"the rank of {value.name!r} is unknown")
    if norm.axes != ((norm.input.rank or 0) - 1,):
        reason = f"it normalises over axes {list(norm.axes)}, not over the last alone"
        raise Decline(norm.anchor, "axis", reason)
    if add.output.rank not in SPEC.ranks:
        raise Decline(norm.anchor, "shape", f"its input has rank {add.output.rank}, not 2 to 8")
    a, b = (value.shape or () for value in add.inputs)
    if len(a) != len(b) or any((m == 1) != (n == 1) for m, n in zip(a, b, strict=True)):
        reason = f"its sum broadcasts {dims.describe(a)} against {dims.describe(b)}"
        raise Decline(norm.anchor, "shape", reason)


def _rewrite(writer: Writer, found: _Match, with_sum: bool) -> Node:
    norm, output = found.norm, found.boundary.output
    needed = [found.boundary.dtype, found.total.dtype] if with_sum else [found.boundary.dtype]
    dtype = dtypes.common_float(needed) or dtypes.FP32
    x, residual = (
        writer.cast(_stretched(writer, term, other, found.total), dtype)
        for term, other in ((found.x, found.residual), (found.residual, found.x))
    )
    inputs = [x, residual, *norms.affine(writer, norm.gamma, norm.beta, found.channels, x)]
    if found.bias:
        inputs.append(writer.cast(writer.reshape(found.bias, [found.channels]), dtype))
    plugin = add_plugin(
        writer,
        SPEC.plugin,
        inputs,
        outputs=1 + with_sum,
        epsilon=float(norm.epsilon),
        with_bias=int(found.bias is not None),
        output_sum=int(with_sum),
    )
    y, *extra = plugin.outputs
    writer.redirect_shape_readers([*found.sums, *found.boundary.casts_before], x, found.x)
    for view in found.views:
        y = writer.repeat(view, y) if view.op in RESHAPES else y
        writer.move_shape_readers(view.output, y)
    writer.redirect_shape_readers([*norm.nodes, *found.boundary.casts_after][:-1], y)
    writer.replace(output, writer.cast(y, output.dtype))
    if with_sum:
        writer.replace(found.total, writer.cast(extra[0], found.total.dtype))
    return plugin


def _stretched(writer: Writer, term: Value, other: Value, total: Value) -> Value:
    """Expands a term to the sum's shape: the plugin can't broadcast a dynamic axis that is 1."""
    if term.shape == total.shape:
        return term
    return writer.op("Expand", term, writer.op("Shape", other))


def _output_types(node: Node) -> list[TensorType]:
    expected = ["X", "residual", "gamma", "beta"] + ["bias"] * node.attrs["with_bias"]
    require(len(node.inputs) == len(expected), f"the inputs {', '.join(expected)}")
    x, residual, gamma, beta, *biases = node.inputs
    shape = casts.checked_shape(x, SPEC.ranks)
    is_alike = residual.dtype == x.dtype and not dims.conflict(residual.shape, shape)
    require(is_alike, "the residual to have X's type and shape")
    norms.check_parameters(node, gamma, beta, shape[-1])
    for bias in biases:
        fits = bias.dtype == x.dtype and not dims.conflict(bias.shape, shape[-1:])
        require(fits, "the bias to have X's type, and one element for each channel")
    return [(x.dtype, shape)] * (2 if node.attrs["output_sum"] else 1)


def _define(writer: Writer, node: Node) -> list[Value]:
    x, residual, gamma, beta, *biases = node.inputs
    total = writer.cast(x, dtypes.FP32)
    for term in (*biases, residual):  # the bias first, where TensorRT folds it into a MatMul
        total = writer.op("Add", total, writer.cast(term, dtypes.FP32))
    y = norms.write_layer_norm(writer, total, gamma, beta, node.attrs["epsilon"])
    return [writer.cast(value, x.dtype) for value in (y, total)][: len(node.outputs)]


FUSION = plugin_fusion(SPEC, _match, _output_types, _define)
