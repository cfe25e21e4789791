r"""A gated linear unit with its projections, so that the value and the gate are never written.

      X                     X
      |                   /   \
 MatMul, Add     MatMul, Add   MatMul, Add          X  weights  biases
      |        or     |           |           =>     \    |    /
    Split           value    GELU or SiLU             LinearGLU
   /     \               \   /
value  GELU or SiLU       Mul
   \     /
     Mul
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from trt_fuse.graph_passes.fusions.base import add_plugin, plugin_fusion
from trt_fuse.graph_passes.fusions.common import casts, gating
from trt_fuse.graph_passes.ir import dims, dtypes
from trt_fuse.graph_passes.ir.graph import Graph, Node, TensorType, Value, require
from trt_fuse.graph_passes.ir.quantize_ops import DEQUANTIZE
from trt_fuse.graph_passes.ir.writer import Writer
from trt_fuse.graph_passes.match.gated_activation import (
    GELU_OPS,
    SILU_OPS,
    GatedActivation,
    gated_activations,
)
from trt_fuse.graph_passes.match.product import (
    Product,
    Route,
    product_of,
    require_no_lora,
    route_from_product,
)
from trt_fuse.graph_passes.match.site import Decline, Site, attempt
from trt_fuse.graph_passes.match.slices import cuts_of, is_first_half
from trt_fuse.graph_passes.match.walks import (
    CASTS,
    RESHAPES,
    casts_from,
    is_float_cast,
    is_vector_along,
    is_view,
    only_reader,
    origin,
    trace,
)
from trt_fuse.plugins.ops.linear_glu.spec import SPEC

_AFTER_A_PRODUCT = (*CASTS, *RESHAPES, "Add", "Split", "Slice")
_OTHER_ACTIVATIONS = ("Elu", "HardSwish", "LeakyRelu", "Mish", "Relu", "Sigmoid", "Softplus")


@dataclass(frozen=True)
class _Projection:
    """A product, then its bias, casts and reshapes."""

    product: Product
    bias: Value | None
    columns: int
    nodes: list[Node]  # the first is the product's


@dataclass(frozen=True)
class _Match:
    gated: GatedActivation
    projections: list[_Projection]  # one for both halves, or the value's and the gate's
    gate_first: bool
    x: Value
    new_shape: list[int] | None  # of the result, if its rows are grouped unlike X's
    output: Value
    nodes: list[Node]


def _match(graph: Graph) -> Iterator[Site | Decline]:
    found = {gated.anchor: gated for gated in gated_activations(graph, GELU_OPS + SILU_OPS)}
    for node in graph.nodes:
        if gated := found.get(node) or _gated_otherwise(node):
            yield from attempt(_site, gated)


def _gated_otherwise(node: Node) -> GatedActivation | None:
    """Matches a gate with an activation that the plugin lacks, as in ReGLU, to report it."""
    reader = only_reader(node.output) if node.op in _OTHER_ACTIVATIONS and not node.fault else None
    if reader is None or reader.op != "Mul" or reader.fault:
        return None
    value, gate = origin(reader.inputs[reader.inputs[0] is node.output]), origin(node.inputs[0])
    gated = GatedActivation(node, (node, reader), value, gate, reader.output, node.op)
    return None if value is gate else gated


def _site(gated: GatedActivation) -> Site | None:
    anchor, cuts = gated.anchor, cuts_of(gated.value, gated.gate)
    results = [origin(cuts[0].inputs[0])] if cuts else [gated.value, gated.gate]
    routes = [way for result in results if (way := route_from_product(result, _AFTER_A_PRODUCT))]
    if len(routes) != len(results):
        return None
    if not SPEC.attributes["activation"].accepts(gated.activation):
        reason = f"the gate's activation is {gated.activation}, not GELU or SiLU"
        raise Decline(anchor, "operand", reason)
    projections = [_projection(anchor, *way) for way in routes]
    _require_alike(anchor, projections[0], projections[-1])
    gate_first = bool(cuts) and is_first_half(anchor, results[0], gated.gate, gated.value)
    if any(result.rank != gated.output.rank for result in results):
        raise Decline(anchor, "shape", "the products and the result aren't known to have one rank")
    x, new_shape = _input_for(anchor, projections[0].product.a, results[0], gated.value)

    output, casts_after = casts.narrowed(gated.output, x.dtype)
    if not dtypes.holds(x.dtype, output.dtype):
        reason = f"{output.name!r} would have to be rounded to {dtypes.name(x.dtype)}"
        raise Decline(anchor, "dtype", reason)
    nodes = [node for projection in projections for node in projection.nodes]
    nodes += [*casts_from(results[0], cuts), *cuts, *gated.nodes, *casts_after]
    found = _Match(gated, projections, gate_first, x, new_shape, output, nodes)
    parameters = [value for p in projections for value in (p.product.b, p.bias) if value]
    return Site(anchor, nodes, [x, *parameters], [output], lambda w, _: _rewrite(w, found))


def _projection(anchor: Node, start: Node, route: Route) -> _Projection:
    """Reads a product and the steps after it. Those may only add one bias, or regroup the rows."""
    require_no_lora(anchor, start, route)
    product = product_of(start)
    a, b = product.a, product.b
    casts.require_floats(anchor, a, b)
    if any(trace(value, is_view)[0].made_by(*DEQUANTIZE) for value in (a, b)):
        raise Decline(anchor, "dtype", "it reads a quantized tensor, which TensorRT keeps narrow")
    columns = b.shape[not product.transpose_b] if b.shape and b.rank == 2 else None
    if not isinstance(columns, int):
        raise Decline(
            anchor, "shape", f"{b.name!r} isn't one matrix with a fixed number of columns"
        )

    addends = [(product.addend, start.output)] if product.addend else []
    for node, result in route:
        if node.op == "Add":
            addends.append((node.inputs[node.inputs[0] is result], result))
        elif node.op in ("Split", "Slice"):
            reason = f"the {node.op} {node.label!r} takes only a part of the product"
            raise Decline(anchor, "shape", reason)
        elif not is_view(node) or (node.output.shape or ())[-1:] != (columns,):
            reason = f"the {node.op} {node.label!r} isn't known to keep the product's rows whole"
            raise Decline(anchor, "shape", reason)
    for index, (addend, result) in enumerate(addends):
        if index or not is_vector_along(addend, (result.rank or 0) - 1, result):
            reason = f"{addend.name!r} is added to the product, which may only have one bias"
            raise Decline(anchor, "operand", reason)
    bias = origin(addends[0][0]) if addends else None
    if bias and not dtypes.holds(a.dtype, bias.dtype):
        reason = f"{bias.name!r} would have to be rounded to {dtypes.name(a.dtype)}"
        raise Decline(anchor, "dtype", reason)
    return _Projection(product, bias, columns, [start, *(node for node, _ in route)])


def _require_alike(anchor: Node, value: _Projection, gate: _Projection) -> None:
    """Requires two projections to read the same numbers, and to give one shape."""

    def numbers_of(x: Value) -> tuple[Value, set[int]]:
        source, steps = trace(x, is_view)
        return source, {step.output.dtype for step in steps if is_float_cast(step)} | {x.dtype}

    a, b = value.product.a, gate.product.a
    if a.dtype != b.dtype or a.shape != b.shape or numbers_of(a) != numbers_of(b):
        raise Decline(anchor, "operand", f"its products read both {a.name!r} and {b.name!r}")
    shapes = [projection.nodes[-1].output.shape for projection in (value, gate)]
    if shapes[0] != shapes[1]:
        both = " and ".join(map(dims.describe, shapes))
        raise Decline(anchor, "shape", f"the value and the gate have the shapes {both}")


def _input_for(
    anchor: Node, a: Value, projected: Value, half: Value
) -> tuple[Value, list[int] | None]:
    """Returns X, and the shape to give the result if X doesn't lead to it.

    Exporters flatten the rows for a Gemm and restore them after it. The plugin needs neither.
    """
    if a.shape and projected.shape and half.shape:
        rows = projected.shape[:-1]
        for x in (a, trace(a, lambda node: node.op in RESHAPES)[0]):
            if x.shape == (*rows, a.shape[-1]) and x.rank in SPEC.ranks:
                return x, None
        shape = [size if isinstance(size, int) else -1 for size in (*rows, half.shape[-1])]
        if a.rank in SPEC.ranks and shape.count(-1) <= 1 and 0 not in shape:
            return a, shape
    reason = f"{a.name!r} isn't known to have the result's rows, and a rank from 1 to 8"
    raise Decline(anchor, "shape", reason)


def _rewrite(writer: Writer, found: _Match) -> Node:
    x, projections = found.x, found.projections
    is_transposed = all(p.product.transpose_b for p in projections)
    weights = [
        p.product.b if p.product.transpose_b == is_transposed else _transposed(writer, p.product.b)
        for p in projections
    ]
    with_bias = any(p.bias for p in projections)
    biases = [_bias_vector(writer, p, x.dtype) for p in projections if with_bias]
    plugin = add_plugin(
        writer,
        SPEC.plugin,
        [x, *weights, *biases],
        outputs=1,
        activation=found.gated.activation,
        weights=len(weights),
        gate_first=int(found.gate_first),
        transpose_weight=int(is_transposed),
        with_bias=int(with_bias),
    )
    result = plugin.output
    if found.new_shape:
        result = writer.reshape(result, found.new_shape)
    for projection in projections:
        _rebuild_shapes(writer, found.nodes, projection.product, x)
    writer.redirect_shape_readers(found.nodes[:-1], result)
    writer.replace(found.output, writer.cast(result, found.output.dtype))
    return plugin


def _transposed(writer: Writer, weight: Value) -> Value:
    return writer.op("Transpose", weight, perm=[1, 0])


def _bias_vector(writer: Writer, projection: _Projection, dtype: int) -> Value:
    if projection.bias is None:  # only the other projection has one
        return writer.constant(np.zeros(projection.columns), dtype)
    return writer.reshape(writer.cast(projection.bias, dtype), [projection.columns])


def _rebuild_shapes(writer: Writer, nodes: Sequence[Node], product: Product, x: Value) -> None:
    """Has the Shape nodes on tensors as wide as the product read its operands instead."""
    axis = int(not product.transpose_b)
    for source in (x, product.a):
        *rows, _ = source.shape or ()
        shape = (*rows, (product.b.shape or ())[axis])
        places = [*range(len(rows)), len(shape) + axis]
        for value in (value for node in nodes[:-1] for value in node.outputs):
            if value.shape == shape:
                writer.rebuild_shape_readers(value, [source, product.b], places)


def _output_types(node: Node) -> list[TensorType]:
    count = node.attrs["weights"]
    need = "the inputs X, that many weights and, if with_bias, as many biases"
    require(len(node.inputs) == 1 + count * (1 + node.attrs["with_bias"]), need)
    x, *parameters = node.inputs
    weights, biases = parameters[:count], parameters[count:]
    *rows, width = casts.checked_shape(x, SPEC.ranks)
    require(all(value.dtype == x.dtype for value in parameters), "weights and biases of X's type")
    require(all(weight.rank == 2 for weight in weights), "weights of rank 2")
    require(not dims.conflict(weights[0].shape, weights[-1].shape), "weights of one shape")
    depth, columns = (weights[0].shape or ())[:: -1 if node.attrs["transpose_weight"] else 1]
    require(not dims.differ(depth, width), "X and its weights to have equal inner extents")
    require(not any(dims.conflict(v.shape, (columns,)) for v in biases), "a bias for each column")
    if count == 2:
        return [(x.dtype, (*rows, columns))]
    require(isinstance(columns, str) or columns % 2 == 0, "a single weight to have even columns")
    half = dims.quotient(columns, 2)
    return [(x.dtype, (*rows, dims.unknown() if half is None else half))]


def _define(writer: Writer, node: Node) -> list[Value]:
    """Keeps the products in X's type: in FP32, an engine without the plugin would be far slower."""
    x, *parameters = node.inputs
    count, pair = node.attrs["weights"], []
    for index, weight in enumerate(parameters[:count]):
        matrix = _transposed(writer, weight) if node.attrs["transpose_weight"] else weight
        result = writer.cast(writer.op("MatMul", x, matrix), dtypes.FP32)
        if node.attrs["with_bias"]:
            result = writer.op("Add", result, writer.cast(parameters[count + index], dtypes.FP32))
        pair += [result] if count == 2 else gating.halves(writer, result)
    y = gating.gated(writer, pair, node.attrs["gate_first"], node.attrs["activation"])
    return [writer.cast(y, x.dtype)]


FUSION = plugin_fusion(
    SPEC, _match, _output_types, _define, supersedes=("geglu", "matmul", "pointwise")
)
