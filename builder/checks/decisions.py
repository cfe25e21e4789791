"""Compares the boolean and integer tensors that a converted model computes from floats.

Outputs can hide a wrong one: a mask that leaks one token, or an expert that is never chosen,
moves them by less than 16 bits do. A near tie may fall either way, and is told apart from those.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from trt_fuse.builder.checks.baseline import Baseline
from trt_fuse.builder.checks.compare import ACCUMULATED, MASK_FILL, Tolerance
from trt_fuse.builder.checks.flow import downstream
from trt_fuse.builder.checks.reference import Evaluator
from trt_fuse.builder.common.signature import Tensors, is_float
from trt_fuse.graph_passes.io.model_io import Model
from trt_fuse.graph_passes.ir import dtypes
from trt_fuse.graph_passes.ir.graph import Graph, Node, Value
from trt_fuse.graph_passes.view import copy_of, open_view

_DISCRETE = (dtypes.BOOL, *dtypes.INTEGERS)
_COMPARISONS = ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")
_CASTS = ("Cast", "CastLike")
_RANKINGS = ("ArgMax", "ArgMin", "TopK")
# Quantizers are left out: their integers stand for floats, which the outputs are judged by.
_DECISIONS = (*_COMPARISONS, *_CASTS, *_RANKINGS, "NonZero")
_LAYERS = ("Attention", "Conv", "ConvTranspose", "DequantizeLinear", "Einsum", "Gemm", "MatMul")
_STEP_FUNCTIONS = ("Ceil", "Floor", "Hardmax", "Round", "Sign")
_FEW = 4  # flips, which near ties may cause in a tensor of any size
_SHARE = 0.25  # of the rarer answer or of the exact ties: more flips than that are systematic


def decision_faults(
    exact: Model, narrow: Model, rounded: dict[str, int], baseline: Baseline, tolerance: Tolerance
) -> Iterator[str]:
    """Describes each comparison, index or count that rounding the tensors in `rounded` breaks.

    Each is computed with the right values of those before it, so that one flip at a near tie
    doesn't count again in all that follows.
    """
    view = open_view(exact)
    weights = (t.name for t in narrow.proto.graph.initializer if t.data_type in rounded.values())
    affected = downstream(narrow.proto.graph, [*rounded, *weights])
    nodes = [n for n in view.nodes if _is_decision(n) and n.outputs[-1].name in affected]
    if not nodes:
        return
    results = {node.outputs[-1].name: node.outputs[-1].dtype for node in nodes}
    operands = [value.name for node in nodes for value in _operands(node)]
    # One after the other, so that only one copy of the weights is in memory.
    evaluate = Evaluator(exact, [*results, *operands])
    expected = [case.run(evaluate, [*results, *operands]) for case in baseline.all_cases]
    del evaluate
    overridden, own = _overridden(narrow, results)
    evaluate = Evaluator(overridden, own.values(), rounded=rounded, limit_loops=baseline.generated)
    rtol = ACCUMULATED[baseline.precision] if tolerance.rtol is None else tolerance.rtol
    steps = [node.output.name for node in view.nodes if node.op in _STEP_FUNCTIONS]
    stepped = downstream(view.proto, steps)
    for case, wanted in zip(baseline.all_cases, expected, strict=True):
        right = {name: wanted[name] for name in case.reached(results)}
        actual = evaluate(case.feed | right, [own[name] for name in right] if case.start else None)
        measured = _measurements(view, case.feed)
        for node in (node for node in nodes if node.outputs[-1].name in right):
            name, read = node.outputs[-1].name, [value.name for value in _operands(node)]
            floats, got = [wanted[operand] for operand in read], actual[own[name]]
            are_counts = stepped.isdisjoint(read) and all(map(_is_whole, floats))
            if are_counts or measured.isdisjoint(read):
                fault = _any_difference(got, wanted[name])
            else:
                fault = _beyond_near_ties(node, got, wanted[name], floats, rtol)
            if fault:
                yield f"{name!r}, from {node.op} {node.label!r}, at {case.label} {fault}"


def _is_decision(node: Node) -> bool:
    return (
        node.op in _DECISIONS
        and node.inputs[0].dtype in dtypes.FLOATS
        and node.outputs[-1].dtype in _DISCRETE
        and bool(node.outputs[-1].name)
    )


def _operands(node: Node) -> list[Value]:
    return node.inputs[: 2 if node.op in _COMPARISONS else 1]


def _overridden(model: Model, types: dict[str, int]) -> tuple[Model, dict[str, str]]:
    """Makes these tensors inputs. Also returns the names of what the model computes for them."""
    model, own = copy_of(model), {name: f"{name}::own" for name in types}
    graph = model.proto.graph
    for node in graph.node:
        node.output[:] = [own.get(name, name) for name in node.output]
    graph.input.extend(onnx.helper.make_tensor_value_info(n, t, None) for n, t in types.items())
    return model, own


def _measurements(view: Graph, feed: Tensors) -> set[str]:
    """The floats that come from data or weights, and so may lie anywhere near a threshold.

    The others come from shapes, positions and constants. They are the same in every run.
    """
    floats = {name for name, value in view.values.items() if value.dtype not in _DISCRETE}
    sources = [name for name, x in feed.items() if is_float(x.dtype) and not _is_whole(x)]
    fed = downstream(view.proto, feed)
    for node in view.nodes:
        is_embedding = node.op.startswith("Gather") and node.inputs[1].name in fed
        if node.op in _LAYERS or node.op.startswith("Random") or is_embedding:
            sources.append(node.output.name)
    return downstream(view.proto, floats.intersection(sources), floats.__contains__)


def _is_whole(values: NDArray[Any]) -> bool:
    return bool((values == np.round(values)).all())


def _any_difference(actual: NDArray[Any], expected: NDArray[Any]) -> str | None:
    if actual.shape != expected.shape:
        return f"has {actual.size:,} values, not {expected.size:,}"
    wrong = np.count_nonzero(actual != expected)
    return f"differs in {wrong:,} of {expected.size:,} values" if wrong else None


def _beyond_near_ties(
    node: Node,
    actual: NDArray[Any],
    expected: NDArray[Any],
    operands: list[NDArray[Any]],
    rtol: float,
) -> str | None:
    """`operands` are the floats that the node reads in FP32."""
    if not (difference := _any_difference(actual, expected)):
        return None
    if node.op == "NonZero":
        is_wrong = abs(actual.size - expected.size) > _FEW * len(expected) + _SHARE * expected.size
    elif expected.dtype == bool:
        is_wrong = _flips_are_systematic(actual != expected, expected, operands)
    elif node.op in _RANKINGS:
        is_wrong = _far_picks(node, actual, expected, operands[0], rtol) > rtol * expected.size
    else:
        errors = np.abs(actual.astype(float) - expected)
        allowed = max(1, rtol * np.abs(expected.astype(float)).max())
        is_wrong = int(np.count_nonzero(errors > allowed)) > rtol * expected.size
    return f"{difference}, more than near ties explain" if is_wrong else None


def _flips_are_systematic(
    flips: NDArray[Any], expected: NDArray[Any], operands: list[NDArray[Any]]
) -> bool:
    rarer = min(np.count_nonzero(expected), np.count_nonzero(~expected))
    # Floats that are equal in FP32 are the same number, such as a row's maximum, and must stay so.
    ties = operands[0] == (operands[1] if operands[1:] else 0)
    tied, lost = np.count_nonzero(ties), np.count_nonzero(flips & ties)
    if lost > _SHARE * tied and tied >= _SHARE * rarer:
        return True
    return bool(np.count_nonzero(flips) > _FEW + max(_SHARE * rarer, _SHARE * tied))


def _far_picks(
    node: Node, actual: NDArray[Any], expected: NDArray[Any], scores: NDArray[Any], rtol: float
) -> int:
    """Counts the indices whose score in FP32 isn't close to that of the right index."""
    axis = node.attrs["axis"]

    def picked(indices: NDArray[Any]) -> NDArray[Any]:
        kept = indices if indices.ndim == scores.ndim else np.expand_dims(indices, axis)
        return np.sort(np.take_along_axis(scores, kept, axis), axis)

    real = scores[np.isfinite(scores) & (scores > MASK_FILL)]
    spread = np.ptp(real) if real.size else 0
    return int(np.count_nonzero(~np.isclose(picked(actual), picked(expected), 0, rtol * spread)))
