"""The part of the graph check that compares the repaired model with the one that the user gave."""

import re
from collections.abc import Sequence

import onnx

from trt_fuse.builder.checks.baseline import Baseline
from trt_fuse.builder.checks.compare import ROUNDING, Comparison, Tolerance
from trt_fuse.builder.checks.reference import EvaluationError, Evaluator
from trt_fuse.builder.common.check_result import Check
from trt_fuse.graph_passes.io.model_io import Model
from trt_fuse.graph_passes.io.proto_walk import nested_nodes
from trt_fuse.graph_passes.ir import dtypes
from trt_fuse.graph_passes.ir.graph import label_of
from trt_fuse.graph_passes.ir.inline import called_functions
from trt_fuse.graph_passes.ir.order import (
    arrange,
    given_names,
    names_read,
    producers_of,
    with_dependencies,
)
from trt_fuse.graph_passes.view import copy_of, open_view


def repair_results(reference: Model, repaired: Model) -> dict[str, str]:
    """Maps each float tensor that a repair now computes to the node that used to."""
    values = open_view(repaired).values
    return {
        name: label_of(node)
        for node in _replaced_nodes(reference, repaired)
        for name in node.output
        if name and name in values and values[name].dtype in dtypes.FLOATS
    }


def check_repairs(
    reference: Model,
    repaired: Model,
    baseline: Baseline,
    probes: dict[str, str],
    tolerance: Tolerance,
) -> tuple[Check, str | None]:
    """Compares `baseline`, which holds the results of `repaired`, with those of `reference`.

    A node that ONNX Runtime can't run is replaced by its own repair, so that the other repairs
    are still compared. Beside the verdict is a sentence on the repairs that weren't, if any.
    `probes` comes from `repair_results`.
    """
    replaced = _replaced_nodes(reference, repaired)
    ops = [_ops_in(node, reference.proto) for node in replaced]
    lacking: set[str] = set()
    while True:
        unrunnable = [bool(held & lacking) for held in ops]
        skipped = _repaired_together(replaced, unrunnable, repaired)
        names = {name for node in skipped for name in node.output}
        compared = {name: label for name, label in probes.items() if name not in names}
        try:
            model = _with_repairs_of(skipped, reference, repaired) if skipped else reference
            check = _compare(model, baseline, compared, tolerance)
            break
        except EvaluationError as error:
            blamed = _blamed_ops(str(error), set().union(*ops)) - lacking
            if not blamed:
                return (
                    Check("graph", "not run", str(error)),
                    "No repair was compared, since ONNX Runtime can't run the model as it was "
                    f"given ({error})",
                )
            lacking |= blamed
    if not skipped:
        return check, None
    return (
        check,
        f"The repairs of {', '.join(sorted(lacking))} were not compared ({len(skipped)} in all, "
        f"from {label_of(skipped[0])!r} on), since ONNX Runtime can't run those nodes on the CPU",
    )


def _compare(
    reference: Model, baseline: Baseline, probes: dict[str, str], tolerance: Tolerance
) -> Check:
    tensors = {name: f"the result of {label!r} ({name})" for name, label in probes.items()}
    tensors |= {name: f"output {name!r}" for name in baseline.outputs}
    evaluate = Evaluator(reference, tensors, limit_loops=baseline.generated)
    comparison = Comparison("graph", ROUNDING, tolerance, by_parts=True)
    for case in baseline.all_cases:
        expected = case.run(evaluate, tensors)
        for name in case.reached(tensors):
            where = f"after the repairs, {tensors[name]} at {case.label}"
            comparison.add(where, case.expected[name], expected[name], evaluate.precision)
    return comparison.verdict("The repairs agree with the original")


def _replaced_nodes(reference: Model, repaired: Model) -> list[onnx.NodeProto]:
    kept = {tuple(node.output): node for node in repaired.proto.graph.node}
    return [node for node in reference.proto.graph.node if kept.get(tuple(node.output)) != node]


def _repaired_together(
    replaced: Sequence[onnx.NodeProto], is_chosen: Sequence[bool], repaired: Model
) -> list[onnx.NodeProto]:
    """The chosen nodes, with the readers of any result of theirs that the repairs did away with."""
    computed = producers_of(repaired.proto.graph.node)
    nodes: list[onnx.NodeProto] = []
    gone: set[str] = set()
    for node, chosen in zip(replaced, is_chosen, strict=True):
        if chosen or not gone.isdisjoint(names_read(node)):
            nodes.append(node)
            gone.update(name for name in node.output if name not in computed)
    return nodes


def _ops_in(node: onnx.NodeProto, model: onnx.ModelProto) -> set[str]:
    """The node's op, and those in its bodies and in the local functions that it calls."""
    called = (inner for f in called_functions([node], model.functions).values() for inner in f.node)
    return {inner.op_type for inner in nested_nodes([node, *called])}


def _blamed_ops(error: str, ops: set[str]) -> set[str]:
    """The ops that an error names. Of a body's error and its If's, the last is the cause."""
    running = re.findall(r"\bin (\w+) node\b", error)[-1:]
    named = re.findall(r"\b(?:op[ _]?type|operator|op)[ :(]+(?:registered for )?(\w+)", error, re.I)
    versioned = re.findall(r"(\w+)\(-?\d+\)", error)
    return ops.intersection(running or (*named, *versioned))


def _with_repairs_of(nodes: Sequence[onnx.NodeProto], reference: Model, repaired: Model) -> Model:
    """Returns `reference`, with the results of `nodes` computed as in `repaired`."""
    model, donor = copy_of(reference), repaired.proto.graph
    graph, dropped = model.proto.graph, {tuple(node.output) for node in nodes}
    kept = [node for node in graph.node if tuple(node.output) not in dropped]
    present = {*given_names(graph), *producers_of(kept)}
    offered = {name: node for name, node in producers_of(donor.node).items() if name not in present}
    lost = (offered[name] for node in nodes for name in node.output if name in offered)
    added = with_dependencies(lost, offered)
    read = {name for node in added for name in names_read(node)} - present
    graph.initializer.extend(tensor for tensor in donor.initializer if tensor.name in read)
    # What fed only the dropped nodes is left, and does no harm.
    arrange(graph.node, with_dependencies([*kept, *added], producers_of([*kept, *added])))
    versions = {o.domain: o for o in (*repaired.proto.opset_import, *model.proto.opset_import)}
    arrange(model.proto.opset_import, list(versions.values()))
    return model
