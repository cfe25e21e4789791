import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

from support import builder_jobs, pool_jobs
from trt_fuse import InputError
from trt_fuse.builder.common import pool
from trt_fuse.builder.common.child import ChildFailed
from trt_fuse.builder.common.pool import run_all


def test_jobs_run_at_once_and_share_their_processes(tmp_path):
    pids = run_all([partial(pool_jobs.meet, tmp_path, 2)] * 5, 2)
    assert len(pids) == 5 and len(set(pids) - {os.getpid()}) == 2
    assert not any(map(pool_jobs.is_running, pids))


def test_no_jobs_give_no_results():
    assert run_all([], 4) == []


def test_progress_and_results_name_their_job():
    phases, ended = [], {}
    results = run_all(
        [builder_jobs.refuse, builder_jobs.report_twice],
        2,
        progress=lambda *news: phases.append(news),
        finished=ended.__setitem__,
    )
    assert phases == [(1, "first", None), (1, "second", 0.5)]
    assert ended == dict(enumerate(results))
    assert type(results[0]) is InputError and type(results[1]) is int


def test_a_crash_costs_only_its_own_job_and_leaves_no_litter():
    folders = []
    jobs = [partial(pool_jobs.variable, "HOME"), pool_jobs.litter_and_die]
    before, crash, after = run_all(
        [*jobs, jobs[0]], 1, progress=lambda index, folder, _: folders.append(Path(folder))
    )
    assert isinstance(crash, ChildFailed) and "died (Killed)" in str(crash)
    assert before[0] != after[0] and before[1] == after[1]
    assert not folders[0].parent.exists()


def test_a_failure_shows_only_its_own_log():
    _, error = run_all([partial(pool_jobs.say, "[E] Earlier"), builder_jobs.log_and_raise], 1)
    assert str(error) == "RuntimeError: no plan\n  Out of workspace"


def test_the_failure_of_a_jobs_own_child_arrives_whole():
    (error,) = run_all([partial(pool_jobs.nested, builder_jobs.log_and_raise)], 1)
    assert type(error) is ChildFailed
    assert str(error) == "RuntimeError: no plan\n  Out of workspace"


def test_an_answer_that_cannot_be_read_costs_only_its_job():
    error, pid = run_all([pool_jobs.raise_unreadable, builder_jobs.report_twice], 1)
    assert "its answer can't be read (TypeError" in str(error) and type(pid) is int


def test_each_worker_keeps_its_own_variables():
    environments = [{"PLACE": "left"}, {"PLACE": "right"}]
    seen = run_all([partial(pool_jobs.variable, "PLACE")] * 6, 2, environments=environments)
    assert sorted(place for _, place in set(seen)) == ["left", "right"]


def test_workers_share_the_cores_unless_told_otherwise(monkeypatch):
    monkeypatch.setattr(pool, "usable_cores", lambda: 16)
    monkeypatch.delenv("OPENBLAS_NUM_THREADS", raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", "5")
    names = ("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS")
    seen = run_all([partial(pool_jobs.variable, name) for name in names], 4)
    assert [count for _, count in seen] == ["8", "5"]


def test_ctrl_c_unwinds_a_job_and_kills_one_that_wont(tmp_path, monkeypatch):
    monkeypatch.setattr(pool, "SECONDS_TO_UNWIND", 1.5)
    pids = []

    def progress(index, phase, fraction):
        pids.append(int(phase.split()[-1]))
        if len(pids) == 2:
            raise KeyboardInterrupt

    jobs = [partial(pool_jobs.stall_with_a_draft, tmp_path / "draft"), pool_jobs.stall_deafly]
    with pytest.raises(KeyboardInterrupt):
        run_all(jobs, 2, progress=progress)
    assert not any(map(pool_jobs.is_running, pids))
    assert list(tmp_path.iterdir()) == []


def test_the_pool_imports_nothing_heavy():
    script = "import sys, trt_fuse.builder.common.pool; print({'numpy', 'onnx'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
