"""The engine check: the plan, loaded in a new process, computes what the original model does."""

from collections.abc import Sequence
from pathlib import Path

from trt_fuse.builder.checks.baseline import Baseline
from trt_fuse.builder.checks.compare import Comparison, Tolerance, counted
from trt_fuse.builder.common.backends import Backend
from trt_fuse.builder.common.check_result import Check
from trt_fuse.builder.common.child import ChildFailed, run_in_child
from trt_fuse.builder.trt.run_plan import CannotRunHere, RunJob
from trt_fuse.graph_passes.report import LossySite

# Times the error limit of lossy sites. Errors add up over layers, and single values stray further.
_LOSSY_MARGIN = 2


def check_engine(
    backend: Backend,
    plan: Path,
    baseline: Baseline,
    tolerance: Tolerance,
    allow_host_code: bool = False,
    lossy: Sequence[LossySite] = (),
) -> Check:
    if obstacle := backend.why_no_run():
        return Check("engine", "not run", obstacle)
    if baseline.is_random:
        return Check("engine", "not run", "the model draws random numbers, so no two runs agree")
    try:
        feeds = [case.feed for case in baseline.cases]
        results = run_in_child(RunJob(backend, plan, feeds, allow_host_code))
    except CannotRunHere as error:
        return Check("engine", "not run", str(error))
    except ChildFailed as error:
        return Check("engine", "failed", f"{backend.title} can't run the engine: {error}")
    limits = [site.limit for site in lossy if site.fused and backend.takes_plugins]
    margin = _LOSSY_MARGIN * max(limits, default=0)
    defaults = {name: rtol + margin for name, rtol in baseline.accumulated.items()}
    comparison = Comparison("engine", defaults, tolerance, by_parts=True)
    runs = [
        (case, profile, actual)
        for case, by_profile in zip(baseline.cases, results, strict=True)
        for profile, actual in by_profile.items()
    ]
    has_several = any(profile > 0 for _, profile, _ in runs)
    for case, profile, actual in runs:
        for name in baseline.outputs:
            if name not in actual:
                comparison.fail(f"the engine has no output {name!r}")
                continue
            what = f"output {name!r} at {case.label}" + f", run in profile {profile}," * has_several
            baseline.compare_output(comparison, what, actual, case, name)
    scope = f"{counted(len(baseline.outputs), 'output')} at {baseline.scope}"
    if margin and tolerance.rtol is None:
        scope += f", with rtol raised by {margin:g} for the lossy sites"
    return baseline.discounted(comparison.verdict(scope))
