"""Converts a model: measures its activations, chooses the nodes, and retypes them."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from trt_fuse.errors import InputError
from trt_fuse.graph_passes.fusions.base import Fusion, functions_of
from trt_fuse.graph_passes.io.model_io import Model
from trt_fuse.graph_passes.io.proto_walk import model_nodes
from trt_fuse.graph_passes.ir import dtypes
from trt_fuse.graph_passes.ir.graph import DOMAIN, Graph
from trt_fuse.graph_passes.ir.inline import inline
from trt_fuse.graph_passes.precision.formats import BF16, FP16, NARROW_TYPES, Format, peak_of
from trt_fuse.graph_passes.precision.ops import MOVES
from trt_fuse.graph_passes.precision.policy import narrow_nodes, operands
from trt_fuse.graph_passes.precision.retype import retype
from trt_fuse.graph_passes.precision.summaries import with_summaries
from trt_fuse.graph_passes.precision.weights import constant_stats, fp32_constants, store
from trt_fuse.graph_passes.report import Conversion
from trt_fuse.graph_passes.user_ops.calls import write_out_calls
from trt_fuse.graph_passes.view import copy_of, open_view

_HEADROOM = 4  # other inputs give other peaks
_FIRST_OPSET_WITH_BF16 = 13

# Runs a model on sample inputs. For each set, it returns the inputs and the named tensors.
Measure = Callable[[Model, Collection[str]], Sequence[Mapping[str, NDArray[Any]]]]


class NotMeasured(Exception):
    """Raised by a `Measure` that can't run the model. The message says why."""


@dataclass(frozen=True)
class Converted:
    model: Model
    source: Model | None = None  # before it, with the same names. None if nothing changed
    conversion: Conversion | None = None
    warnings: tuple[str, ...] = ()


def convert(
    model: Model,
    target: Format | None,
    activations: Measure | Collection[str],
    scratch: Callable[[], Path],
    extra: Sequence[Fusion] = (),
) -> Converted:
    """Returns a copy of `model` that computes in `target` wherever that is safe.

    `activations` measures the activations, or names those that an earlier run found out of range.
    The copy's external data goes in `scratch()`. Nodes of the user ops in `extra` stay in FP32.
    """
    if target is None:
        return Converted(model)
    result = _inlined(model, extra)
    source = write_out_calls(copy_of(result), extra)
    graph = open_view(result, extra)
    if _is_converted_already(graph, target):
        return Converted(model, warnings=(f"The model computes in {target} already. Left it so.",))

    if target == BF16 and graph.context.opset < _FIRST_OPSET_WITH_BF16:
        raise InputError(
            f"The model's opset is {graph.context.opset}, and BF16 needs {_FIRST_OPSET_WITH_BF16} "
            "or later. Pass a newer export, or --precision fp16."
        )

    warnings, constants = [], constant_stats(graph)
    try:
        out_of_range = _out_of_range(source, graph, target, constants, activations)
    except NotMeasured as error:
        out_of_range = ()
        warnings.append(f"The activations were not measured, and may overflow {target}: {error}.")
    narrow = narrow_nodes(graph, target, constants, set(out_of_range))
    if graph.bodies:
        warnings.append("The bodies of If, Loop and Scan stay in FP32.")
    if not narrow:
        cause = f", with {out_of_range[0]!r} out of its range or NaN" if out_of_range else ""
        warnings.append(f"Nothing in the model can gain from {target}{cause}. Left it in FP32.")
        return Converted(model, warnings=tuple(warnings))
    kept = sum(
        n not in narrow and n.op not in ("Shape", "Size") and bool(operands(n)) for n in graph.nodes
    )
    result = store(result, retype(graph, narrow, fp32_constants(graph), target), target, scratch())
    conversion = Conversion(target.name, len(narrow), kept, out_of_range)
    return Converted(result, source, conversion, tuple(warnings))


def to_16_bits(
    model: Model,
    activations: Measure | Collection[str],
    scratch: Callable[[], Path],
    extra: Sequence[Fusion] = (),
) -> Converted:
    """Converts an FP32 model to FP16. One that came in 16 bits is its own source."""
    result = _inlined(model, extra)
    if not (types := _narrow_types(open_view(result, extra))):
        return convert(model, FP16, activations, scratch, extra)
    coarsest = BF16 if BF16.onnx_type in types else FP16
    return Converted(result, write_out_calls(result, extra), Conversion(coarsest.name, 0, 0, ()))


def _inlined(model: Model, extra: Sequence[Fusion]) -> Model:
    """Returns a copy without local functions, since calls of one function may differ in type."""
    if any(node.domain == DOMAIN for node in model_nodes(model.proto)):
        raise InputError(
            "The model is fused already, and --precision converts before fusing. Pass the original."
        )
    model = copy_of(model)
    inline(model.proto, holding=lambda _: True, keep=functions_of(extra))
    return model


def _narrow_types(graph: Graph) -> set[int]:
    nodes = (n for part in graph.walk() for n in part.nodes if n.op not in MOVES and n.inputs)
    return {value.dtype for node in nodes for value in node.outputs} & NARROW_TYPES.keys()


def _is_converted_already(graph: Graph, target: Format) -> bool:
    """Whoever exported such a model chose what stays in FP32."""
    types = _narrow_types(graph)
    if others := types - {target.onnx_type}:
        raise InputError(
            f"The model computes in {NARROW_TYPES[others.pop()]}, and --precision converts from "
            "FP32. Pass an FP32 export, or leave the option out."
        )
    return bool(types)


def _out_of_range(
    model: Model,
    graph: Graph,
    target: Format,
    constants: Collection[str],
    activations: Measure | Collection[str],
) -> tuple[str, ...]:
    if not callable(activations):
        return tuple(activations)
    if target == BF16:  # it has the range of FP32
        return ()
    computed = {v.name for n in graph.nodes for v in n.outputs if v.dtype == dtypes.FP32}
    observed, summaries = with_summaries(model, computed - {"", *constants})
    cases = activations(observed, list(summaries.values()))
    peaks = {
        name: [peak_of(case[name]) for case in cases]
        for name, value in graph.values.items()
        if value.dtype == dtypes.FP32 and name in cases[0] and value.producer is None
    }
    for name, summary in summaries.items():
        extremes = (case[summary] for case in cases)
        peaks[name] = [peak_of(pair) for pair in extremes if not pair[0] > pair[1]]  # not empty
    return tuple(
        name
        for name, seen in peaks.items()
        if any(target.overflows(peak * _HEADROOM) for peak in seen)
        or target.underflows(max(seen, default=0))
    )
