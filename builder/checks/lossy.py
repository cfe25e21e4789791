"""Measures the error of each site of a lossy fusion, and keeps those over the limit exact."""

import dataclasses
from collections.abc import Collection, Sequence

import onnx

from trt_fuse.builder.checks import checker, sites
from trt_fuse.builder.checks.baseline import run_baseline
from trt_fuse.builder.checks.cases import NoBaseline, Shrink
from trt_fuse.builder.checks.reference import EvaluationError
from trt_fuse.builder.common.child import Progress
from trt_fuse.builder.common.profile import Profile
from trt_fuse.builder.common.protos import plugin_nodes
from trt_fuse.builder.common.signature import Tensors
from trt_fuse.builder.options import BuildOptions
from trt_fuse.builder.rewrite.fusions import keep_exact
from trt_fuse.graph_passes.io.model_io import Model
from trt_fuse.graph_passes.report import LossySite, Report, Skipped
from trt_fuse.plugins.host import Format
from trt_fuse.plugins.ops.attention_8bit import error, support
from trt_fuse.plugins.ops.attention_8bit.spec import ERROR_LIMIT, SPEC

_Measured = tuple[float | None, str]  # an error, and how it was measured or why it wasn't


class LossyScreen:
    """Serves every choice of fusions for one model, and measures each site once.

    With `built`, the sites of an existing engine stay as they are, whatever their error is now.
    """

    def __init__(
        self,
        options: BuildOptions,
        profiles: Sequence[Profile],
        feeds: Sequence[Tensors],
        progress: Progress,
        shrink: Shrink,
        built: Sequence[LossySite] = (),
    ) -> None:
        self._limit = ERROR_LIMIT if options.error_limit is None else options.error_limit
        self._enabled = options.check
        self._profiles = profiles
        self._feeds = feeds
        self._progress = progress
        self._shrink = shrink
        self._was_fused = {site.node: site.fused for site in built}
        self._measured: dict[str, _Measured] = {}

    def __call__(
        self, fused: Model, report: Report, fusions: Collection[str]
    ) -> tuple[Model, Report]:
        """Returns the model without the sites that must stay exact, and a report of them all."""
        if not (nodes := [node for node in plugin_nodes(fused) if sites.is_lossy(node)]):
            return fused, report
        if obstacle := support.obstacle():
            declined = [Skipped(SPEC.name, node.name, obstacle, "gpu") for node in nodes]
            return keep_exact(fused, report, fusions, declined)
        self._measured |= self._measure(fused, [n for n in nodes if n.name not in self._measured])
        lossy = tuple(self._judge(node.name) for node in nodes)
        declined = [Skipped(s.fusion, s.node, _reason(s), "error") for s in lossy if not s.fused]
        fused, report = keep_exact(fused, report, fusions, declined)
        return fused, dataclasses.replace(report, lossy=lossy)

    def _judge(self, name: str) -> LossySite:
        site = LossySite(SPEC.name, name, *self._measured[name], self._limit, fused=True)
        return dataclasses.replace(site, fused=self._was_fused.get(name, not site.is_over_limit))

    def _measure(self, fused: Model, nodes: Sequence[onnx.NodeProto]) -> dict[str, _Measured]:
        def unmeasured(reason: str) -> dict[str, _Measured]:
            return dict.fromkeys((node.name for node in nodes), (None, reason))

        if not self._enabled:
            return unmeasured("turned off with --no-check")
        if not self._profiles:
            return unmeasured("the model's shapes are dynamic; pass --opt-shapes or --inputs")
        outer = {node.name for node in fused.proto.graph.node}
        nested = unmeasured("a site inside If or Loop can't be observed")
        if not (observable := [node for node in nodes if node.name in outer]):
            return nested
        self._progress("Measuring the error of 8-bit attention", None)
        try:
            return nested | self._run(fused, observable)
        except (NoBaseline, EvaluationError) as failure:
            return unmeasured(str(failure))

    def _run(self, fused: Model, nodes: Sequence[onnx.NodeProto]) -> dict[str, _Measured]:
        activations = sites.Activations(fused, nodes)
        baseline = run_baseline(
            activations.model,
            self._profiles,
            self._feeds,
            (),
            shrink=self._shrink,
            with_partial=True,
        )
        runner = checker.gpu_plugin_runner()
        method = "by emulation on the CPU" if isinstance(runner, str) else "with the plugin"
        method += f", on {'generated' if baseline.generated else 'the given'} inputs"
        method += f", at {baseline.scope}" * bool(baseline.too_costly)
        errors: dict[str, list[float]] = {node.name: [] for node in nodes}
        for case in baseline.all_cases:
            for node in nodes:
                if (inputs := activations.inputs_of(node, case.expected)) is None:
                    continue
                attributes, output = sites.plugin_attributes(node), None
                if not isinstance(runner, str):
                    (output,) = runner.run_plugin(node.op_type, attributes, inputs, Format.LINEAR)
                if (found := error.measure(attributes, inputs, output)) is not None:
                    errors[node.name].append(found)
        blank = (None, "the exact attention gives no finite value; pass real --inputs")
        return {name: (max(found), method) if found else blank for name, found in errors.items()}


def _reason(site: LossySite) -> str:
    if not site.is_over_limit:
        return "the engine was built with exact attention there"
    return f"its error of {site.error:.2%} is over --error-limit {site.limit:g}, so it stays exact"
