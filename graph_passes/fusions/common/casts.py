"""Chooses the type that a plugin reads and writes, and which casts around it it absorbs."""

from collections.abc import Sequence
from dataclasses import dataclass

from trt_fuse.graph_passes.ir import dims, dtypes
from trt_fuse.graph_passes.ir.graph import Node, Value, require
from trt_fuse.graph_passes.match.site import Decline
from trt_fuse.graph_passes.match.walks import CASTS, casts_after, is_exact_cast


@dataclass(frozen=True)
class Boundary:
    """The inputs and the output of a site, once it has absorbed the casts around it."""

    inputs: list[Value]
    output: Value
    casts_before: list[Node]
    casts_after: list[Node]
    dtype: int  # holds the inputs and the output


def boundary(anchor: Node, inputs: Sequence[Value], result: Value) -> Boundary:
    """Absorbs the casts that widen half-precision inputs and narrow the result again.

    The plugins compute in FP32 whatever they store, so they do both conversions themselves.
    """
    widenings = [cast for value in inputs if (cast := _widening(value))]
    if len(widenings) == len(inputs):
        stored = [cast.inputs[0] for cast in widenings]
        output, casts = narrowed(result, stored[0].dtype)
        if all(value.dtype == output.dtype for value in stored):
            return Boundary(stored, output, widenings, casts, output.dtype)
    output, casts = narrowed(result, inputs[0].dtype)
    require_floats(anchor, *inputs, output)
    dtype = dtypes.common_float([value.dtype for value in (*inputs, output)])
    return Boundary(list(inputs), output, [], casts, dtype or dtypes.FP32)


def narrowed(result: Value, dtype: int) -> tuple[Value, list[Node]]:
    """Follows the casts after `result` as far as they lead back to `dtype`, if they do."""
    casts = casts_after(result)
    while casts and casts[-1].output.dtype != dtype:
        casts.pop()
    return (casts[-1].output if casts else result), casts


def require_floats(anchor: Node, *values: Value) -> None:
    for value in values:
        if value.dtype not in dtypes.PLUGIN_FLOATS:
            reason = f"{value.name!r} is {dtypes.name(value.dtype)}, not FP32, FP16 or BF16"
            raise Decline(anchor, "dtype", reason)


def require_no_rounding(anchor: Node, nodes: Sequence[Node], ends: Sequence[Value]) -> None:
    """A cast may be dropped if the site's inputs or result are rounded as coarsely anyway."""
    for cast in (node for node in nodes if node.op in CASTS):
        dtype = cast.output.dtype
        if not any(dtypes.holds(dtype, value.dtype) for value in (*ends, cast.inputs[0])):
            reason = f"node {cast.label!r} rounds an intermediate to {dtypes.name(dtype)}"
            raise Decline(anchor, "dtype", reason)


def checked_shape(x: Value, ranks: range) -> dims.Shape:
    """Returns the shape of a plugin's input X. Raises Fault for a wrong type or rank."""
    require(x.dtype in dtypes.PLUGIN_FLOATS, "X to be FP32, FP16 or BF16")
    require(x.rank in ranks, f"X to have a known rank, from {ranks[0]} to {ranks[-1]}")
    return x.shape or ()


def _widening(value: Value) -> Node | None:
    cast = value.made_by("Cast", "CastLike")
    is_from_half = cast is not None and cast.inputs[0].dtype in (dtypes.FP16, dtypes.BF16)
    return cast if cast and is_from_half and is_exact_cast(cast) else None
