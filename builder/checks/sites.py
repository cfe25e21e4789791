"""The site check: each plugin, given what really reaches it, computes its op's definition."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
import onnx
from numpy.typing import NDArray

from trt_fuse.builder.checks.allowance import allowance_for, explicit_roundings
from trt_fuse.builder.checks.baseline import Baseline, partial_on
from trt_fuse.builder.checks.cases import Case
from trt_fuse.builder.checks.compare import ROUNDING, Comparison, Tolerance, counted
from trt_fuse.builder.checks.reference import EvaluationError, Evaluator, Results
from trt_fuse.builder.common.check_result import Check
from trt_fuse.builder.common.protos import plugin_nodes
from trt_fuse.errors import TrtFuseError
from trt_fuse.graph_passes import DOMAIN, expand
from trt_fuse.graph_passes.fusions import compiled_node
from trt_fuse.graph_passes.io.model_io import Model, read_tensor
from trt_fuse.graph_passes.ir.inference import attribute_value
from trt_fuse.graph_passes.report import LossySite
from trt_fuse.graph_passes.view import copy_of
from trt_fuse.plugins.harness.accuracy import without_fp8_rounding
from trt_fuse.plugins.ops import BY_PLUGIN

Attributes = dict[str, int | float | str]
Arrays = list[NDArray[Any]]

_FP8 = np.dtype(ml_dtypes.float8_e4m3fn)


@dataclass(frozen=True)
class PluginRunner:
    """The two functions of `trt_fuse.plugins.harness.numpy_run`."""

    accepted_formats: Callable[[str, Attributes, Arrays], Sequence[Any]]
    run_plugin: Callable[[str, Attributes, Arrays, Any], Arrays]


def check_sites(
    fused: Model, baseline: Baseline, runner: PluginRunner, tolerance: Tolerance
) -> Check:
    """Checks the exact plugins. `with_lossy_sites` judges the others."""
    sites = [n for n in fused.proto.graph.node if n.domain == DOMAIN and not is_lossy(n)]
    nested = sum(not is_lossy(node) for node in plugin_nodes(fused)) - len(sites)
    unreachable = f"{counted(nested, 'site')} inside If or Loop can't be observed"
    if not sites:
        return Check("sites", "not run", unreachable)
    comparison = Comparison("sites", ROUNDING, tolerance)
    formats: set[str] = set()
    try:
        activations = Activations(fused, sites)
        evaluate = Evaluator(activations.model)
        partial = [partial_on(activations.model, baseline.partial)] if baseline.partial else []
        for case in [*baseline.cases, *partial]:
            results = case.run(evaluate, evaluate.outputs)
            for site in sites:
                if (inputs := activations.inputs_of(site, results)) is None:
                    continue
                types = [activations.dtypes[name] for name in site.output]
                expected = _definition(fused, site, inputs, types)
                formats |= _compare_site(comparison, runner, site, case, inputs, expected, types)
    except EvaluationError as error:
        comparison.fail(f"the rewritten model doesn't run: {error}")
    scope = f"{counted(len(sites), 'site')} in {' and '.join(sorted(formats))} at {baseline.scope}"
    return comparison.verdict(f"{scope} ({unreachable})" if nested else scope)


def is_lossy(plugin: onnx.NodeProto) -> bool:
    return plugin.op_type in BY_PLUGIN and BY_PLUGIN[plugin.op_type].error_limit is not None


def with_lossy_sites(exact: Check | None, lossy: Sequence[LossySite]) -> Check:
    """Joins the verdict on the exact sites, if there are any, with the errors of the lossy ones."""
    worst = max(lossy, key=lambda site: -1 if site.error is None else site.error)
    error = f"relative L2 error of {worst.error or 0:.2%}"
    if worst.is_over_limit:
        fault = f"site {worst.node!r} has a {error} (allowed: --error-limit {worst.limit:g})"
        return Check("sites", "failed", f"{fault}, measured {worst.method}")
    if worst.error is None:
        return exact or Check("sites", "not run", worst.method)
    measured = counted(sum(site.error is not None for site in lossy), "lossy site")
    detail = f"{measured} with a largest {error}, measured {worst.method}"
    if exact is None:
        return Check("sites", "passed", detail)
    return Check("sites", exact.status, f"{exact.detail}; apart from that, {detail}")


class Activations:
    """Gives the inputs of every site, in the types that its plugin gets them in."""

    def __init__(self, fused: Model, sites: Sequence[onnx.NodeProto]) -> None:
        graph = fused.proto.graph
        declared = {v.name: v for v in [*graph.value_info, *graph.input, *graph.output]}
        types = {name: value.type.tensor_type.elem_type for name, value in declared.items()}
        types |= {tensor.name: tensor.data_type for tensor in graph.initializer}
        self.dtypes: dict[str, np.dtype[Any]] = {}
        for name in (name for site in sites for name in [*site.input, *site.output]):
            if not types.get(name):
                raise EvaluationError(f"it declares no type for {name!r}")
            self.dtypes[name] = onnx.helper.tensor_dtype_to_np_dtype(types[name])
        needed = {name for site in sites for name in site.input}
        self._weights = {tensor.name: tensor for tensor in graph.initializer}
        computed = sorted(needed - self._weights.keys())
        # As outputs, they are sure to outlive the expansion under their own names.
        observed, outputs = copy_of(fused), {value.name for value in graph.output}
        observed.proto.graph.output.extend(declared[n] for n in computed if n not in outputs)
        self.model = expand(observed)

    def inputs_of(self, site: onnx.NodeProto, results: Results) -> Arrays | None:
        """Loads one site's inputs from the outputs of `model`, if that ran as far as the site."""
        if not all(name in self._weights or name in results for name in site.input):
            return None
        with np.errstate(over="ignore"):
            return [
                read_tensor(self._weights[name], self.model.folder)
                if name in self._weights
                else results[name].astype(self.dtypes[name])
                for name in site.input
            ]


def _definition(
    fused: Model, site: onnx.NodeProto, inputs: Arrays, types: Sequence[np.dtype[Any]]
) -> Arrays:
    """Evaluates the site alone, so that rounding before it doesn't count against the plugin."""

    def declare(name: str, dtype: np.dtype[Any], shape: Any) -> onnx.ValueInfoProto:
        elem_type = onnx.helper.np_dtype_to_tensor_dtype(dtype)
        return onnx.helper.make_tensor_value_info(name, elem_type, shape)

    if types[0] == _FP8:  # unrounded, since either side of a near tie is right
        site, types = copy.deepcopy(site), [inputs[0].dtype, *types[1:]]
        next(a for a in site.attribute if a.name == "fp8_scale").f = 0
    feed = dict(zip(site.input, inputs, strict=True))
    graph = onnx.helper.make_graph(
        [site],
        "site",
        [declare(name, array.dtype, array.shape) for name, array in feed.items()],
        [declare(name, dtype, None) for name, dtype in zip(site.output, types, strict=True)],
    )
    alone = onnx.helper.make_model(
        graph, opset_imports=fused.proto.opset_import, ir_version=fused.proto.ir_version
    )
    plain = expand(Model(alone, fused.folder))
    results = Evaluator(plain, rounded=explicit_roundings(site, plain))(feed)
    return [results[name] for name in site.output]


def _compare_site(
    comparison: Comparison,
    runner: PluginRunner,
    site: onnx.NodeProto,
    case: Case,
    inputs: Arrays,
    expected: Arrays,
    types: Sequence[np.dtype[Any]],
) -> set[str]:
    """Returns the names of the formats that were run."""
    attributes, allowance = plugin_attributes(site), allowance_for(site, inputs)
    where = f"site {site.name!r} at {case.label}"
    try:
        formats = runner.accepted_formats(site.op_type, attributes, inputs)
        results = {f.name: runner.run_plugin(site.op_type, attributes, inputs, f) for f in formats}
    except TrtFuseError as error:
        comparison.fail(f"{where}: {str(error).rstrip('.')}")
        return set()
    if not results:
        comparison.fail(f"{where}: the plugin accepts its inputs in no format")
    for format_name, outputs in results.items():
        if [output.dtype for output in outputs] != list(types):
            got, wanted = (", ".join(map(str, t)) for t in ([o.dtype for o in outputs], types))
            comparison.fail(f"{where} in {format_name} gives {got}, not {wanted}")
            continue
        for name, actual, want in zip(site.output, outputs, expected, strict=True):
            what, dtype, values = f"{where} in {format_name} ({name})", actual.dtype, actual
            if dtype == _FP8 and actual.shape == want.shape:
                scale, dtype = float(attributes["fp8_scale"]), inputs[0].dtype
                values = without_fp8_rounding(actual, want / scale) * scale
            comparison.add(what, values, want, allowance.precision(dtype), allowance.jumps)
    return set(results)


def plugin_attributes(node: onnx.NodeProto) -> Attributes:
    for_others = ("plugin_namespace", "plugin_version", *compiled_node.ATTRIBUTES)
    return {a.name: attribute_value(a) for a in node.attribute if a.name not in for_others}
