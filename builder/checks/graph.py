"""The graph check: the fused model, expanded, computes what the original does."""

from collections import defaultdict

import onnx

from trt_fuse.builder.checks.baseline import Baseline, blankness
from trt_fuse.builder.checks.compare import ROUNDING, Comparison, Tolerance, counted
from trt_fuse.builder.checks.reference import EvaluationError, Evaluator
from trt_fuse.builder.common.check_result import Check
from trt_fuse.builder.common.shapes import spell_shape
from trt_fuse.builder.common.signature import model_inputs
from trt_fuse.graph_passes import DOMAIN
from trt_fuse.graph_passes.io.model_io import Model


def site_results(original: Model, fused: Model) -> dict[str, str]:
    """Maps the first tensors after each plugin node that the original has too, to that node.

    Outputs alone can hide a fault: ConvNeXt, for one, scales each block's result by 1e-6.
    """
    shared = {name for node in original.proto.graph.node for name in node.output}
    readers = defaultdict(list)
    for node in fused.proto.graph.node:
        for name in node.input:
            readers[name].append(node)
    results: dict[str, str] = {}
    seen = {""}
    for site in fused.proto.graph.node:
        pending = list(site.output) if site.domain == DOMAIN else []
        while pending:
            name = pending.pop()
            if name in seen:
                continue
            seen.add(name)
            if name in shared:
                results[name] = site.name
            else:
                pending += [o for n in readers[name] if n.domain != DOMAIN for o in n.output]
    return results


def check_graph(
    original: Model,
    expanded: Model,
    baseline: Baseline,
    probes: dict[str, str],
    tolerance: Tolerance,
) -> Check:
    """`probes` comes from `site_results`."""
    if fault := _interface_fault(original, expanded) or _type_fault(original, expanded, baseline):
        return Check("graph", "failed", fault)
    computed = {name for node in expanded.proto.graph.node for name in node.output}
    tensors = {name: f"site {site!r} ({name})" for name, site in probes.items() if name in computed}
    sites = {probes[name] for name in tensors}
    tensors |= {name: f"output {name!r}" for name in baseline.outputs}
    comparison = Comparison("graph", ROUNDING, tolerance, by_parts=True)
    try:
        evaluate = Evaluator(expanded, tensors, limit_loops=baseline.generated)
        for case in baseline.all_cases:
            actual = case.run(evaluate, tensors)
            for name in case.reached(tensors):
                what = f"{tensors[name]} at {case.label}"
                comparison.add(what, actual[name], case.expected[name], baseline.precision)
    except EvaluationError as error:
        comparison.fail(f"the original model runs, but the rewritten one doesn't: {error}")
    check = comparison.verdict(
        f"{counted(len(baseline.outputs), 'output')} and {counted(len(sites), 'site')} "
        f"at {baseline.scope}"
    )
    # The sites are compared whatever becomes of the outputs.
    is_shown = (not blankness(name, baseline.cases) for name in tensors.keys() - baseline.outputs)
    return check if baseline.says_nothing and any(is_shown) else baseline.discounted(check)


def _interface_fault(original: Model, expanded: Model) -> str | None:
    def inputs(graph: onnx.GraphProto) -> str:
        return ", ".join(f"{i.name} ({i.dtype} {spell_shape(i.dims)})" for i in model_inputs(graph))

    def outputs(graph: onnx.GraphProto) -> str:
        return ", ".join(
            f"{value.name} ({onnx.TensorProto.DataType.Name(value.type.tensor_type.elem_type)})"
            for value in graph.output
        )

    for side, spell in (("inputs", inputs), ("outputs", outputs)):
        before, after = spell(original.proto.graph), spell(expanded.proto.graph)
        if before != after:
            return f"the {side} {before} became {after}"
    return None


def _type_fault(original: Model, expanded: Model, baseline: Baseline) -> str | None:
    """Both models are evaluated in FP32, where a mix of FP16 and FP32 would go unnoticed."""
    if baseline.precision == "float32":
        return None
    fault = _inference_error(expanded)
    if fault is None or _inference_error(original):
        return None
    return f"the rewritten model is invalid: {fault}"


def _inference_error(model: Model) -> str | None:
    try:
        onnx.shape_inference.infer_shapes(model.proto, check_type=True, strict_mode=True)
    except onnx.shape_inference.InferenceError as error:
        return str(error).splitlines()[0]
    return None
