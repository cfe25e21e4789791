"""Runs each check that can run here, and says why the others can't."""

import dataclasses
import functools
from pathlib import Path

from trt_fuse.builder.backends import Backend, find_gpu
from trt_fuse.builder.checks.baseline import Baseline, NoBaseline, rerun_baseline, run_baseline
from trt_fuse.builder.checks.compare import Tolerance
from trt_fuse.builder.checks.engine import check_engine
from trt_fuse.builder.checks.graph import check_graph, site_results
from trt_fuse.builder.checks.reference import EvaluationError
from trt_fuse.builder.checks.result import Check
from trt_fuse.builder.checks.rounding import check_rounding, first_divergence
from trt_fuse.builder.checks.sites import PluginRunner, check_sites
from trt_fuse.builder.child import Progress
from trt_fuse.builder.precision.formats import FORMATS
from trt_fuse.builder.prepare import Prepared
from trt_fuse.builder.protos import plugin_nodes
from trt_fuse.errors import TrtFuseError


class Checker:
    """Serves every choice of fusions for one model, and runs the original as seldom as it can."""

    def __init__(
        self, prepared: Prepared, tolerance: Tolerance, progress: Progress, enabled: bool = True
    ) -> None:
        self._prepared = prepared
        self._tolerance = tolerance
        self._progress = progress
        self._source = prepared.converted.source
        # A string is the reason that there is none.
        self.baseline = self._run_baseline() if enabled else "turned off with --no-check"
        self._unfused = self.baseline if self._source is None else None

    @property
    def warnings(self) -> tuple[str, ...]:
        """What the checks that have run so far found to be risky, though not wrong."""
        return ()

    def graph(self, rewrite: Prepared) -> Check:
        if isinstance(self.baseline, str):
            return Check("graph", "not run", self.baseline)
        rounding = self.rounding
        if rounding is not None and rounding.status == "failed":
            return rounding
        self._progress("Checking the graph", None)
        probes = site_results(rewrite.original, rewrite.fused)
        unfused = self._unfused
        if not isinstance(unfused, Baseline) or probes.keys() - unfused.cases[0].expected.keys():
            try:
                unfused = self._unfused = rerun_baseline(self.baseline, rewrite.original, probes)
            except EvaluationError as error:
                return Check("graph", "failed", f"the model doesn't run before fusing: {error}")
        check = check_graph(rewrite.original, rewrite.expanded, unfused, probes, self._tolerance)
        if rounding is None or check.status != "passed":
            return check
        return dataclasses.replace(check, detail=f"{check.detail}. Against FP32, {rounding.detail}")

    def sites(self, rewrite: Prepared) -> Check:
        if isinstance(self.baseline, str):
            return Check("sites", "not run", self.baseline)
        if not plugin_nodes(rewrite.fused):
            return Check("sites", "not run", "nothing is fused")
        runner = gpu_plugin_runner()
        if isinstance(runner, str):
            return Check("sites", "not run", runner)
        self._progress("Checking the plugins", None)
        return check_sites(rewrite.fused, self.baseline, runner, self._tolerance)

    def engine(self, backend: Backend, plan: Path) -> Check:
        if isinstance(self.baseline, str):
            return Check("engine", "not run", self.baseline)
        self._progress("Checking the engine", None)
        return self._explained(check_engine(backend, plan, self.baseline, self._tolerance))

    @functools.cached_property
    def rounding(self) -> Check | None:
        """The part of the graph check that judges a conversion, whatever is fused after it."""
        if self._source is None or isinstance(self.baseline, str):
            return None
        self._progress("Checking the conversion", None)
        narrow = self._prepared.original
        return self._explained(check_rounding(narrow, self.baseline, self._tolerance))

    def _explained(self, check: Check) -> Check:
        if check.status != "failed" or self._divergence is None:
            return check
        return dataclasses.replace(check, detail=f"{check.detail}. On the CPU, {self._divergence}")

    @functools.cached_property
    def _divergence(self) -> str | None:
        if isinstance(self.baseline, str) or self.baseline.precision == "float32":
            return None
        self._progress("Looking for the first tensor that diverges", None)
        narrow = self._prepared.original
        return first_divergence(
            self._source or narrow, narrow, self.baseline.cases, self._tolerance
        )

    def _run_baseline(self) -> Baseline | str:
        self._progress("Running the original model", None)
        prepared = self._prepared
        probes = {} if self._source else site_results(prepared.original, prepared.fused)
        try:
            model = self._source or prepared.original
            baseline = run_baseline(model, prepared.profile, prepared.feeds, probes)
        except NoBaseline as error:
            return str(error)
        if conversion := prepared.converted.conversion:  # whose type sets the tolerances
            return dataclasses.replace(baseline, precision=FORMATS[conversion.precision].dtype.name)
        return baseline


def gpu_plugin_runner() -> PluginRunner | str:
    """What runs the real plugins, or the reason that they can't run."""
    gpu = find_gpu()
    if isinstance(gpu, str):
        return gpu
    from trt_fuse.plugins import library, numpy_run

    try:
        library.library_path()
    except TrtFuseError as error:
        return str(error)
    return PluginRunner(numpy_run.accepted_formats, numpy_run.run_plugin)
