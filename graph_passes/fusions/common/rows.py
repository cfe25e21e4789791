"""The checks and the rewrite that add_layernorm, add_rmsnorm and adaln share."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from trt_fuse.graph_passes.fusions.common import casts, norms
from trt_fuse.graph_passes.fusions.common.fp8_output import Fp8Output, fp8_output
from trt_fuse.graph_passes.ir import dims, dtypes
from trt_fuse.graph_passes.ir.graph import Graph, Node, Value, require
from trt_fuse.graph_passes.ir.writer import Writer
from trt_fuse.graph_passes.match.layer_norm import LayerNorm, layer_norms
from trt_fuse.graph_passes.match.modulation import Modulation, modulations_of, without_modulation
from trt_fuse.graph_passes.match.residual import Residual, source_of
from trt_fuse.graph_passes.match.rms_norm import rms_norms
from trt_fuse.graph_passes.match.site import Decline, Site
from trt_fuse.graph_passes.match.walks import RESHAPES, casts_after, origin
from trt_fuse.graph_passes.pointwise.folded import constant_tensors
from trt_fuse.plugins.spec import MAX_RANK


@dataclass(frozen=True)
class Survey:
    """A graph's LayerNorms and RMSNorms, each with its modulations."""

    norms: dict[LayerNorm, list[Modulation]]
    taken: set[Node]  # their nodes, none of which is the residual, bias or gate of another norm
    constants: set[Value]


@dataclass(frozen=True)
class Operands:
    """A plugin's inputs. `x`, `branch` and `bias` have the type that it stores."""

    channels: int
    x: Value
    branch: Value | None = None
    bias: Value | None = None
    gate: Value | None = None
    scale: Value | None = None
    shift: Value | None = None
    fp8_scale: float = 0.0  # of the result, if the plugin is to write FP8


# Adds the plugin node for a norm, with the sum as a second output if the flag says so.
AddPlugin = Callable[[Writer, LayerNorm, Operands, bool], Node]


@dataclass(frozen=True)
class _Match:
    norm: LayerNorm
    residual: Residual | None
    modulation: Modulation | None
    operands: Operands  # in the types that the model has them in
    after: list[Node]  # the norm, its modulation, and the casts back to the stored type
    fp8: Fp8Output | None


def survey(graph: Graph) -> Survey:
    found = [*layer_norms(graph), *rms_norms(graph)]
    constants = constant_tensors(graph) if found else set()
    found = [without_modulation(norm, constants) for norm in found]
    sources = {source_of(norm)[0] for norm in found}
    modulated = {norm: modulations_of(norm, sources) for norm in found}
    parts: list[LayerNorm | Modulation] = [*found, *(m for ms in modulated.values() for m in ms)]
    return Survey(modulated, {node for part in parts for node in part.nodes}, constants)


def site(
    add_plugin: AddPlugin,
    norm: LayerNorm,
    residual: Residual | None,
    modulation: Modulation | None = None,
    *,
    may_widen_terms: bool = False,
    may_write_fp8: bool = False,
) -> Site:
    """Checks a norm with its sum and its modulation. Raises Decline if the plugin can't do them.

    `may_widen_terms` accepts a 16-bit sum with an FP32 result, which takes a Cast for each term.
    """
    operands = _operands(norm, residual, modulation)
    norms.require_epsilon(norm.anchor, norm.epsilon)
    stored = _stored(operands)
    dtype = dtypes.common_float([value.dtype for value in stored]) or dtypes.FP32
    last = modulation or norm
    after = [*norm.nodes, *(modulation.nodes if modulation else ()), *_back_to(dtype, last.output)]
    output = after[-1].output
    inputs = [*stored, *filter(None, [operands.gate, operands.scale, operands.shift])]
    casts.require_floats(norm.anchor, *inputs, output)

    sums: Sequence[Node] = ()
    views: Sequence[Node] = ()
    if residual:
        residual = _with_rounding(residual, _back_to(dtype, residual.total))
        sums, views = residual.nodes, residual.views
        if not may_widen_terms:
            _require_held(norm, residual.total, output)
    scale_views = modulation.scale_views if modulation else ()
    casts.require_no_rounding(norm.anchor, [*sums, *views, *after, *scale_views], [*stored, output])

    keeps_its_shape = not any(view.op in RESHAPES for view in views)
    fp8 = fp8_output(output) if may_write_fp8 and keeps_its_shape else None
    found = _Match(norm, residual, modulation, operands, after, fp8)
    reshapes = (view for view in (*views, *scale_views) if view.op in RESHAPES)
    targets = [value for reshape in reshapes for value in reshape.inputs[1:]]
    return Site(
        norm.anchor,
        nodes=[*sums, *views, *after],
        inputs=[*inputs, *filter(None, [norm.gamma, norm.beta]), *targets],
        outputs=[output],
        optional=[residual.total, *(view.output for view in views)] if residual else [],
        rewrite=lambda writer, with_sum: _rewrite(writer, found, add_plugin, with_sum),
    )


def broadcast_shape(x: Value, others: Sequence[Value], ranks: range) -> dims.Shape:
    """Returns the shape of a plugin's result. Raises Fault unless the operands' rows broadcast."""
    shapes = [casts.checked_shape(x, ranks), *(value.shape or () for value in others)]
    require(all(0 < len(shape) <= MAX_RANK for shape in shapes), "operands of rank 1 to 8")
    result = dims.broadcast(*shapes)
    for shape in shapes:
        sizes = zip(shape[-2::-1], result[-2::-1], strict=False)
        clash = any(size != 1 and dims.differ(size, wanted) for size, wanted in sizes)
        is_short = dims.differ(shape[-1], result[-1])
        require(not (clash or is_short), "operands with one last axis, and others that broadcast")
    return result


def _operands(
    norm: LayerNorm, residual: Residual | None, modulation: Modulation | None
) -> Operands:
    terms = [residual.x, residual.branch] if residual else [norm.input]
    factors = [residual.gate] if residual and residual.gate else []
    if modulation:
        views = modulation.scale_views
        factors += [views[-1].output if views else modulation.scale]
        factors += filter(None, [modulation.shift])
    for value in (*terms, norm.input, *factors):
        if value.shape is None:
            raise Decline(norm.anchor, "shape", f"the rank of {value.name!r} is unknown")
        if len(value.shape) > MAX_RANK:
            raise Decline(norm.anchor, "shape", f"{value.name!r} has rank {value.rank}, above 8")
    if norm.axes != ((norm.input.rank or 0) - 1,):
        reason = f"it normalises over axes {list(norm.axes)}, not over the last alone"
        raise Decline(norm.anchor, "axis", reason)

    source = residual.total if residual else norm.input
    channels = norms.row_length(norm, source, -1)
    for value in (*terms, *factors):
        if not value.shape or value.shape[-1] not in (channels, *(source.shape or ())[-1:]):
            shape = dims.describe(value.shape)
            reason = f"{value.name!r} has shape {shape}, which may broadcast along the channels"
            raise Decline(norm.anchor, "shape", reason)

    operands = Operands(channels, _as_stored(terms[0]))
    if residual:
        branch, bias, gate = (v and _as_stored(v) for v in (terms[1], residual.bias, residual.gate))
        operands = replace(operands, branch=branch, bias=bias, gate=gate)
    if modulation:
        operands = replace(operands, scale=modulation.scale, shift=modulation.shift)
    return operands


def _as_stored(value: Value) -> Value:
    """Looks behind exact casts, but not into another site, whose result may end in no-op casts."""
    source = origin(value)
    return source if source.made_by("Add") else casts.narrowed(source, source.dtype)[0]


def _stored(operands: Operands) -> list[Value]:
    return [value for value in (operands.x, operands.branch, operands.bias) if value]


def _back_to(dtype: int, value: Value) -> list[Node]:
    """Returns the fewest casts after `value` that give it `dtype`, or none."""
    steps = casts_after(value)
    types = [value.dtype, *(cast.output.dtype for cast in steps)]
    return steps[: types.index(dtype)] if dtype in types else []


def _with_rounding(residual: Residual, rounding: Sequence[Node]) -> Residual:
    """Makes the casts that narrow an FP32 sum part of it: the plugin writes the narrow one."""
    if not rounding:
        return residual
    nodes, views = (*residual.nodes, *rounding), residual.views[len(rounding) :]
    return replace(residual, nodes=nodes, total=rounding[-1].output, views=views)


def _require_held(norm: LayerNorm, total: Value, output: Value) -> None:
    if not dtypes.holds(total.dtype, output.dtype):
        types = f"{dtypes.name(total.dtype)} and its result {dtypes.name(output.dtype)}"
        raise Decline(norm.anchor, "dtype", f"its sum is {types}, but the plugin has one type")


def _rewrite(writer: Writer, found: _Match, add_plugin: AddPlugin, with_sum: bool) -> Node:
    residual, output = found.residual, found.after[-1].output
    needed = [
        *_stored(found.operands),
        output,
        *([residual.total] if residual and with_sum else []),
    ]
    dtype = dtypes.common_float([value.dtype for value in needed]) or dtypes.FP32
    operands = _converted(writer, found, dtype)
    plugin = add_plugin(writer, found.norm, operands, with_sum)

    y, *total = plugin.outputs
    if found.fp8:
        y = found.fp8.dequantize(writer, y)
    alike = [*filter(None, [found.operands.x, found.operands.branch]), y, *total]
    writer.redirect_shape_readers(list(_before_the_views(found)), *alike)
    for view in residual.views if residual else ():
        y = writer.repeat(view, y) if view.op in RESHAPES else y
        writer.redirect_shape_readers([view], y, *alike)
    writer.redirect_shape_readers(found.after[:-1], y, *alike)
    if found.fp8:
        writer.redirect_shape_readers([found.after[-1], *found.fp8.skipped], *alike)
    writer.replace(output, writer.cast(y, output.dtype))
    if residual and with_sum:
        writer.replace(residual.total, writer.cast(total[0], residual.total.dtype))
    return plugin


def _converted(writer: Writer, found: _Match, dtype: int) -> Operands:
    given = found.operands
    scale = given.scale
    for view in found.modulation.scale_views if found.modulation else ():
        scale = writer.repeat(view, scale) if scale and view.op in RESHAPES else scale
    bias = given.bias and writer.reshape(given.bias, [given.channels])
    x = writer.cast(given.x, dtype)
    branch, bias = (value and writer.cast(value, dtype) for value in (given.branch, bias))
    factors = (given.gate, scale, given.shift)
    common = dtype if all(value.dtype == dtype for value in factors if value) else dtypes.FP32
    gate, scale, shift = (value and writer.cast(value, common) for value in factors)
    fp8_scale = found.fp8.scale if found.fp8 else 0.0
    return Operands(given.channels, x, branch, bias, gate, scale, shift, fp8_scale)


def _before_the_views(found: _Match) -> Iterator[Node]:
    """Yields the sum's nodes, and the casts that widen the inputs, for their Shape readers."""
    residual = found.residual
    yield from residual.nodes if residual else found.norm.input_casts
    for term in (residual.x, residual.branch) if residual else (found.norm.input,):
        if term is not origin(term) and term.producer:
            yield term.producer
