"""Imitates 16-bit arithmetic on the CPU, and finds where it first goes wrong."""

from collections import defaultdict
from collections.abc import Sequence

from trt_fuse.builder.checks.baseline import Baseline
from trt_fuse.builder.checks.cases import Case
from trt_fuse.builder.checks.compare import ACCUMULATED, Comparison, Defaults, Tolerance
from trt_fuse.builder.checks.decisions import decision_faults
from trt_fuse.builder.checks.reference import EvaluationError, Evaluator
from trt_fuse.builder.common.check_result import Check
from trt_fuse.graph_passes.io.model_io import Model
from trt_fuse.graph_passes.ir import dtypes
from trt_fuse.graph_passes.ir.order import producers_of
from trt_fuse.graph_passes.precision.formats import NARROW_TYPES
from trt_fuse.graph_passes.precision.summaries import with_summaries
from trt_fuse.graph_passes.view import open_view


def check_rounding(exact: Model, narrow: Model, baseline: Baseline, tolerance: Tolerance) -> Check:
    """Compares `narrow`, rounded after each node, with `exact`, its FP32 source."""
    rounded, precision = narrow_tensors(narrow), baseline.precision
    try:
        comparison = compare_rounded(narrow, rounded, baseline, ACCUMULATED, tolerance)
        for fault in decision_faults(exact, narrow, rounded, baseline, tolerance):
            comparison.fail(f"in {precision}, {fault}")
    except EvaluationError as error:
        return Check("graph", "failed", f"the original model runs, but not in {precision}: {error}")
    return comparison.verdict(f"in {precision}")


def compare_rounded(
    model: Model,
    rounded: dict[str, int],
    baseline: Baseline,
    defaults: Defaults,
    tolerance: Tolerance,
) -> Comparison:
    """Runs `model` with the tensors in `rounded` rounded, and compares its outputs."""
    comparison = Comparison("graph", defaults, tolerance, by_parts=True)
    evaluate = Evaluator(model, rounded=rounded, limit_loops=baseline.generated)
    for case in baseline.cases:
        actual = evaluate(case.feed)
        for name in baseline.outputs:
            what = f"in {baseline.precision}, output {name!r} at {case.label}"
            baseline.compare_output(comparison, what, actual, case, name)
    if (partial := baseline.partial) and partial.start:
        computed = producers_of(model.proto.graph.node)
        names = [name for name in partial.start.results if name in computed]
        actual = partial.run(evaluate, names)
        for name in names:
            what = f"in {baseline.precision}, {name!r} at {partial.label}"
            comparison.add(what, actual[name], partial.expected[name], baseline.precision)
    return comparison


def first_divergence(
    exact: Model, narrow: Model, cases: Sequence[Case], tolerance: Tolerance
) -> str | None:
    """Describes the first tensor that rounding takes out of tolerance, if a sample shows one."""
    producers = {
        value.name: node
        for node in open_view(exact).nodes
        for value in node.outputs
        if value.name and value.dtype in dtypes.PLUGIN_FLOATS and node.op != "Constant"
    }
    exact, expected_names = with_summaries(exact, producers, sampled=True)
    observed, actual_names = with_summaries(narrow, producers, sampled=True)
    try:  # one after the other, so that only one copy of the weights is in memory
        evaluate = Evaluator(exact, expected_names.values(), in_order=True)
        expected = [evaluate(case.feed) for case in cases]
        del evaluate
        rounded = narrow_tensors(narrow)
        evaluate = Evaluator(
            observed, actual_names.values(), rounded=rounded, in_order=True, limit_loops=True
        )
        actual = [evaluate(case.feed) for case in cases]
    except EvaluationError:
        return None
    for name, summary in expected_names.items():
        comparison = Comparison("graph", ACCUMULATED, tolerance)
        for case, got, wanted in zip(cases, actual, expected, strict=True):
            what = f"at {case.label} it"
            comparison.add(what, got[actual_names[name]], wanted[summary], evaluate.precision)
        if (verdict := comparison.verdict("")).status == "failed":
            node = producers[name]
            cause = verdict.detail.partition(" (")[0]  # its counts are of the sample only
            return (
                f"the first tensor to diverge is {name!r}, from {node.op} {node.label!r}: {cause}"
            )
    return None


def narrow_tensors(model: Model) -> dict[str, int]:
    """The type of each 16-bit result, in the main graph and in the bodies of If, Loop and Scan."""
    nodes = (node for graph in open_view(model).walk() for node in graph.nodes)
    types: dict[str, set[int]] = defaultdict(set)  # two bodies may use one name
    for value in (value for node in nodes for value in node.outputs if value.name):
        types[value.name].add(value.dtype)
    return {name: min(found) for name, found in types.items() if found <= NARROW_TYPES.keys()}
