import os
import signal
from functools import partial

import pytest

from support import builder_jobs
from trt_fuse import InputError
from trt_fuse.builder.common.child import ChildFailed, run_in_child
from trt_fuse.builder.trt.phases import PhaseTracker


def test_a_job_runs_elsewhere_and_reports_its_progress():
    reports = []
    pid = run_in_child(builder_jobs.report_twice, lambda *report: reports.append(report))
    assert pid != os.getpid()
    assert reports == [("first", None), ("second", 0.5)]


def test_our_errors_keep_their_type():
    with pytest.raises(InputError, match=r"^Bad input\. Fix it\.$"):
        run_in_child(builder_jobs.refuse)


def test_another_error_comes_with_what_tensorrt_logged():
    with pytest.raises(ChildFailed) as error:
        run_in_child(builder_jobs.log_and_raise)
    assert str(error.value) == "RuntimeError: no plan\n  Out of workspace"


def test_a_killed_process_is_an_error_and_not_a_hang():
    with pytest.raises(ChildFailed, match=r"died \(Killed\), perhaps for lack of memory"):
        run_in_child(partial(builder_jobs.die, signal.SIGKILL))


@pytest.mark.parametrize("error", [KeyboardInterrupt, BrokenPipeError])
def test_an_error_in_the_parent_ends_the_child(error):
    pids = []

    def progress(phase, fraction):
        pids.append(int(phase.split()[-1]))
        raise error

    with pytest.raises(error):
        run_in_child(builder_jobs.stall, progress)
    with pytest.raises(ProcessLookupError):
        os.kill(pids[0], 0)


def test_nested_phases_fold_into_one_fraction():
    reports = []
    tracker = PhaseTracker(lambda *report: reports.append(report))
    tracker.phase_start("build", None, 4)
    assert tracker.step_complete("build", 1)
    tracker.phase_start("tactics", "build", 2)
    assert tracker.step_complete("tactics", 0)
    tracker.phase_finish("tactics")  # early, as TensorRT may
    assert tracker.step_complete("tactics", 1)
    tracker.phase_start("empty", "build", 0)
    assert reports == [
        ("build", 0),
        ("build", 0.5),
        ("tactics", 0.5),
        ("tactics", 0.625),
        ("empty", 0.5),
    ]
