"""Runs each check that can run here, and says why the others can't."""

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path

from trt_fuse.builder.checks.baseline import Baseline, rerun_baseline, run_baseline
from trt_fuse.builder.checks.cases import NoBaseline, shrink_for
from trt_fuse.builder.checks.compare import Tolerance
from trt_fuse.builder.checks.engine import check_engine
from trt_fuse.builder.checks.fp8 import check_fp8, fp8_tolerance
from trt_fuse.builder.checks.graph import check_graph, site_results
from trt_fuse.builder.checks.lora import base_baseline, check_lora
from trt_fuse.builder.checks.overflow import Trouble, fp16_trouble
from trt_fuse.builder.checks.quantized import bypass_quantization, without_quantization
from trt_fuse.builder.checks.reference import EvaluationError
from trt_fuse.builder.checks.repairs import check_repairs, repair_results
from trt_fuse.builder.checks.rounding import check_rounding, first_divergence
from trt_fuse.builder.checks.sites import (
    PluginRunner,
    check_sites,
    is_lossy,
    plugin_attributes,
    with_lossy_sites,
)
from trt_fuse.builder.common.backends import Backend, find_gpu, has_fp8
from trt_fuse.builder.common.check_result import Check
from trt_fuse.builder.common.child import Progress
from trt_fuse.builder.common.protos import plugin_nodes
from trt_fuse.builder.rewrite.prepared import Prepared
from trt_fuse.errors import InputError, TrtFuseError
from trt_fuse.graph_passes.precision.formats import FORMATS
from trt_fuse.graph_passes.report import LossySite


class Checker:
    """Serves every choice of fusions for one model, and runs the original as seldom as it can."""

    def __init__(
        self, prepared: Prepared, tolerance: Tolerance, progress: Progress, enabled: bool = True
    ) -> None:
        self._prepared = prepared
        self._tolerance = tolerance
        self._progress = progress
        self._source = prepared.converted.source
        # The model after the repairs, and before any conversion.
        self._repaired = self._source or prepared.original
        self._is_repaired = bool(prepared.repairs) and prepared.reference is not self._repaired
        conversion = prepared.converted.conversion
        self._fp8_layers = [each for each in conversion.layers if each.scale] if conversion else []
        self._repair_probes: dict[str, str] = {}
        self._broken_repair: str | None = None
        self._warnings: dict[str, None] = {}  # in order, and once each
        self._enabled = enabled
        self._shrink = shrink_for(prepared.options.full_check, bool(prepared.needs_profile))
        self._unfused: Baseline | None = None  # the results before fusing, with those of the sites

    @functools.cached_property
    def baseline(self) -> Baseline | str:
        """The results that every check compares with, or the reason that there are none."""
        return self._run_baseline() if self._enabled else "turned off with --no-check"

    @property
    def warnings(self) -> tuple[str, ...]:
        """What the checks that have run so far found to be risky, though not wrong."""
        return tuple(self._warnings)

    def graph(self, rewrite: Prepared) -> Check:
        """Checks each step in turn: the repairs, the conversion, the fusions, and FP16's range."""
        check = self._graph_as_it_is(rewrite)
        if check.status != "failed" or self._fp8_layers:
            return check
        if (plain := without_quantization(rewrite)) is None:
            return check
        # The last bit of a float can move a quantizer's result by a whole step.
        checker = Checker(plain, self._tolerance, self._progress)
        again = checker.graph(plain)
        if again.status != "passed":
            return check
        self._warnings |= checker._warnings
        return _extended(again, "Compared without the rounding of its Q/DQ nodes")

    def _graph_as_it_is(self, rewrite: Prepared) -> Check:
        baseline = self.baseline
        if self._broken_repair is not None:
            return Check("graph", "failed", self._broken_repair)
        if isinstance(baseline, str):
            return Check("graph", "not run", baseline)
        if self._repairs is not None and self._repairs.status == "failed":
            return self._repairs
        if self._lora is not None and self._lora.status == "failed":
            return self._lora
        if self.rounding is not None and self.rounding.status == "failed":
            return self.rounding
        check = self._fusions(rewrite, baseline)
        if self.rounding is not None and check.status == "passed":
            if baseline.says_nothing:
                check = baseline.discounted(check)
            elif self.rounding.status == "not run":
                check = self.rounding
            else:
                source = "the original" if self._fp8_layers else "FP32"
                check = _extended(check, f"Against {source}, {self.rounding.detail}")
        if check.status != "passed":
            return check
        if baseline.blank:
            self._warn(f"The checks are incomplete: {baseline.blank_note}.")
        if self._repairs is not None:
            check = _extended(check, self._repairs.detail)
        if self._lora is not None:
            check = _extended(check, self._lora.detail)
        return self._in_real_fp16(check, rewrite, baseline)

    def sites(self, rewrite: Prepared) -> Check:
        if not (lossy := rewrite.report.lossy_in_use):
            return self._exact_sites(rewrite)
        has_others = not all(map(is_lossy, plugin_nodes(rewrite.fused)))
        return with_lossy_sites(self._exact_sites(rewrite) if has_others else None, lossy)

    def _exact_sites(self, rewrite: Prepared) -> Check:
        if isinstance(self.baseline, str):
            return Check("sites", "not run", self.baseline)
        if not plugin_nodes(rewrite.fused):
            return Check("sites", "not run", "nothing is fused")
        runner = gpu_plugin_runner()
        if isinstance(runner, str):
            return Check("sites", "not run", runner)
        gpu, sites = find_gpu(), map(plugin_attributes, plugin_nodes(rewrite.fused))
        if not isinstance(gpu, str) and not has_fp8(gpu) and any(s.get("fp8_scale") for s in sites):
            return Check("sites", "not run", f"a site writes FP8, which {gpu.name} lacks")
        self._progress("Checking the plugins", None)
        return check_sites(rewrite.fused, self.baseline, runner, self._tolerance)

    def engine(
        self,
        backend: Backend,
        plan: Path,
        allow_host_code: bool = False,
        lossy: Sequence[LossySite] = (),
    ) -> Check:
        """Checks a plan, which was built with these `lossy` sites."""
        baseline = self.baseline if backend.why_no_run() else self._engine_baseline
        if isinstance(baseline, str):
            return Check("engine", "not run", baseline)
        self._progress("Checking the engine", None)
        check = check_engine(backend, plan, baseline, self._tolerance, allow_host_code, lossy)
        return self._explained(check)

    @functools.cached_property
    def _engine_baseline(self) -> Baseline | str:
        """An engine runs only whole, and only at shapes that a profile holds."""
        baseline, prepared = self.baseline, self._prepared
        if isinstance(baseline, str) or not baseline.too_costly:
            return baseline
        if self._shrink == "within its profile":
            return dataclasses.replace(baseline, partial=None)
        self._progress("Running the original model at the engine's shapes", None)
        try:
            within = run_baseline(
                self._repaired, prepared.profiles, prepared.feeds, (), shrink="within its profile"
            )
        except NoBaseline as error:
            return str(error)
        return dataclasses.replace(
            within, precision=baseline.precision, quantization=baseline.quantization
        )

    @functools.cached_property
    def rounding(self) -> Check | None:
        """The part of the graph check that judges a conversion, whatever is fused after it."""
        if self._source is None or isinstance(self.baseline, str):
            return None
        self._progress("Checking the conversion", None)
        models = (self._source, self._prepared.original)
        if self._fp8_layers:
            return check_fp8(*models, self._fp8_layers, self.baseline, self._tolerance)
        return self._explained(check_rounding(*models, self.baseline, self._tolerance))

    @functools.cached_property
    def _repairs(self) -> Check | None:
        """The part of the graph check that judges the repairs. Its detail is a sentence."""
        if not self._is_repaired or isinstance(self.baseline, str):
            return None
        self._progress("Checking the repairs", None)
        reference, repaired = self._prepared.reference, self._repaired
        baseline, probes = self.baseline, self._repair_probes
        if base := self._prepared.without_lora:
            probes = repair_results(reference, base)
            repaired, baseline = base, base_baseline(baseline, base, repaired, probes)
        check, gap = check_repairs(reference, repaired, baseline, probes, self._tolerance)
        if gap is None or check.status == "failed":
            return check
        self._warn(f"{gap}.")
        return dataclasses.replace(check, detail=gap)

    @functools.cached_property
    def _lora(self) -> Check | None:
        """The part of the graph check that judges the LoRA branches. Its detail is a sentence."""
        if self._prepared.without_lora is None or isinstance(self.baseline, str):
            return None
        self._progress("Checking the LoRA branches", None)
        base = self._prepared.without_lora
        return check_lora(base, self._repaired, self.baseline, self._tolerance)

    def _fusions(self, rewrite: Prepared, baseline: Baseline) -> Check:
        self._progress("Checking the graph", None)
        probes = site_results(rewrite.original, rewrite.fused)
        original, expanded = rewrite.original, rewrite.expanded
        if self._fp8_layers:  # `rounding` has judged the quantizers, whose noise would hide a fault
            original, expanded = bypass_quantization(original), bypass_quantization(expanded)
        unfused = self._unfused or (None if self._source else baseline)
        if unfused is None or probes.keys() - unfused.cases[0].expected.keys():
            try:
                unfused = self._unfused = rerun_baseline(baseline, original, probes)
            except EvaluationError as error:
                return Check("graph", "failed", f"the model doesn't run before fusing: {error}")
        return check_graph(original, expanded, unfused, probes, self._tolerance)

    @functools.cached_property
    def _fp16_trouble(self) -> Trouble | None:
        """What FP16 does to a model that came in it, before it is fused."""
        if self._source or isinstance(self.baseline, str) or self.baseline.precision == "float32":
            return None
        self._progress("Running the model in its own precision", None)
        return fp16_trouble(self._prepared.original, self.baseline, self._tolerance)

    def _in_real_fp16(self, check: Check, rewrite: Prepared, baseline: Baseline) -> Check:
        """An overflow on the user's inputs fails. Generated ones may be unlike any real input."""
        if (unfused := self._fp16_trouble) is None:
            return check
        trouble: Trouble | None = unfused
        if plugin_nodes(rewrite.fused):
            trouble = fp16_trouble(rewrite.expanded, baseline, self._tolerance)
        if trouble is None:
            self._warn(
                f"The model goes wrong in FP16 unless it is fused: {unfused.description}. "
                "The fused ops compute that part in FP32, so keep them."
            )
            return check
        fault = "overflows" if trouble.overflows else "loses accuracy"
        finding = f"model {fault} in FP16: {trouble.description}"
        remedy = "Export it in FP32 and pass --precision fp16, or export that part in FP32"
        if trouble.overflows and not baseline.generated:
            return Check("graph", "failed", f"the {finding}. {remedy}")
        confirm = " Pass --inputs to see whether real inputs do the same." * baseline.generated
        self._warn(f"The {finding}. {remedy}.{confirm}")
        return _extended(check, f"That is in FP32: in FP16 the model {fault}")

    def _warn(self, warning: str) -> None:
        self._warnings[warning] = None

    def _explained(self, check: Check) -> Check:
        if check.status != "failed" or self._divergence is None:
            return check
        return _extended(check, f"On the CPU, {self._divergence}")

    @functools.cached_property
    def _divergence(self) -> str | None:
        if isinstance(self.baseline, str) or self.baseline.precision == "float32":
            return None
        self._progress("Looking for the first tensor that diverges", None)
        narrow = self._prepared.original
        tolerance = fp8_tolerance(self._tolerance) if self._fp8_layers else self._tolerance
        return first_divergence(self._repaired, narrow, self.baseline.cases, tolerance)

    def _run_baseline(self) -> Baseline | str:
        self._progress("Running the original model", None)
        prepared = self._prepared
        probes = {} if self._source else site_results(prepared.original, prepared.fused)
        if self._is_repaired and prepared.without_lora is None:
            self._repair_probes = repair_results(prepared.reference, self._repaired)
        try:
            baseline = run_baseline(
                self._repaired,
                prepared.profiles,
                prepared.feeds,
                probes | self._repair_probes,
                shrink=self._shrink,
                with_partial=True,
            )
        except (NoBaseline, InputError) as error:
            if self._repairs_broke_it(error):
                self._broken_repair = (
                    f"the original model runs, but the repaired one doesn't: {error.__cause__}"
                )
                return "the graph check failed"
            if isinstance(error, InputError):
                raise
            return str(error)
        if conversion := prepared.converted.conversion:  # whose type sets the tolerances
            precision = FORMATS[conversion.base or conversion.precision].dtype.name
            quantization = "float8" if self._fp8_layers else baseline.quantization
            return dataclasses.replace(baseline, precision=precision, quantization=quantization)
        return baseline

    def _repairs_broke_it(self, error: Exception) -> bool:
        """Whether the model runs as it was given. A kernel that ONNX Runtime lacks is no fault."""
        if not self._is_repaired or "Could not find an implementation" in str(error):
            return False
        try:
            run_baseline(
                self._prepared.reference,
                self._prepared.profiles,
                self._prepared.feeds,
                (),
                shrink=self._shrink,
            )
        except (NoBaseline, InputError):
            return False
        return True


def _extended(check: Check, sentence: str) -> Check:
    return dataclasses.replace(check, detail=f"{check.detail}. {sentence}")


def gpu_plugin_runner() -> PluginRunner | str:
    """What runs the real plugins, or the reason that they can't run."""
    gpu = find_gpu()
    if isinstance(gpu, str):
        return gpu
    from trt_fuse.plugins import library
    from trt_fuse.plugins.harness import numpy_run

    try:
        library.library_path()
    except TrtFuseError as error:
        return str(error)
    return PluginRunner(numpy_run.accepted_formats, numpy_run.run_plugin)
