"""Each builder control reaches TensorRT, or is refused with the reason."""

import logging
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from support import builder_jobs
from support.builder_models import parse
from trt_fuse import InputError
from trt_fuse.builder.common import backends
from trt_fuse.builder.common.backends import RTX, TENSORRT
from trt_fuse.builder.common.child import ChildFailed, run_in_child
from trt_fuse.builder.common.tensorrt_log import LOGGER
from trt_fuse.builder.options import BuildOptions
from trt_fuse.builder.trt.build_plan import BuildJob
from trt_fuse.builder.trt.config import require_supported
from trt_fuse.builder.trt.profiles import Ranges
from trt_fuse.plugins.gpu import Gpu

NO_GPU, T4, L4 = "no GPU was found", Gpu("T4", (7, 5)), Gpu("L4", (8, 9))
SMALL = Ranges({"x": ((1, 64), (4, 64), (8, 64))})
LARGE = Ranges({"x": ((9, 64), (64, 64), (512, 64))})


def job_for(folder, profiles=(SMALL,), **options):
    weights = np.random.default_rng(0).random((64, 64), np.float32)
    body = "{ a = MatMul(x, w) b = Softmax(a) y = MatMul(b, w) }"
    model = parse(f"(float[n,64] x) => (float[n,64] y) {body}", w=weights).SerializeToString()
    return BuildJob(RTX, model, folder, [], profiles, b"", folder / "plan", BuildOptions(**options))


def plan_of(job):
    assert not run_in_child(job).warnings
    return job.plan.read_bytes()


def targets_of(plan):
    """TensorRT-RTX can't load a plan without a GPU, but its header has a bit for each target."""
    return {sm for bit, sm in enumerate(RTX.targets) if plan[32] >> bit & 1}


@pytest.fixture(scope="module")
def plain_plan(tmp_path_factory):
    return plan_of(job_for(tmp_path_factory.mktemp("plain")))


@pytest.mark.rtx
def test_the_defaults_are_those_of_stock_tensorrt(tmp_path):
    config = run_in_child(partial(builder_jobs.config_of, job_for(tmp_path)))
    assert config["flags"] == {"TF32"}
    assert (config["verbosity"], config["level"]) == ("LAYER_NAMES_ONLY", 3)


@pytest.mark.rtx
def test_the_builder_config_holds_each_control(tmp_path):
    switches = dict.fromkeys(("weight_streaming", "version_compatible", "refittable"), True)
    job = job_for(tmp_path, (SMALL, LARGE), workspace="5GiB", optimization_level=0, **switches)
    config = run_in_child(partial(builder_jobs.config_of, job))
    assert config["flags"] == {"TF32", "WEIGHT_STREAMING", "VERSION_COMPATIBLE", "REFIT"}
    assert (config["workspace"], config["level"], config["profiles"]) == (5 << 30, 0, 2)


@pytest.mark.rtx
def test_a_workspace_that_is_too_small_fails_the_build(tmp_path):
    with pytest.raises(ChildFailed, match="workspace"):
        run_in_child(job_for(tmp_path, workspace=1))


@pytest.mark.rtx
def test_the_lowest_optimization_level_tries_one_tactic(tmp_path, caplog):
    with caplog.at_level(logging.DEBUG, LOGGER.name):
        run_in_child(job_for(tmp_path, optimization_level=0))
    assert "number of tactics to 1 at optimization level 0" in caplog.text


@pytest.mark.rtx
def test_a_plan_is_for_the_compute_capabilities_that_were_asked_for(tmp_path):
    assert targets_of(plan_of(job_for(tmp_path, compute_capability="8.6,12.0"))) == {86, 120}


@pytest.mark.rtx
def test_a_hardware_compatible_plan_is_for_ampere_and_later(tmp_path):
    plan = plan_of(job_for(tmp_path, hardware_compatible=True))
    assert targets_of(plan) == {80, 86, 89, 120, 121}


@pytest.mark.rtx
def test_the_known_targets_are_the_backends_own():
    import tensorrt_rtx

    names = tensorrt_rtx.ComputeCapability.__members__.keys() - {"NONE", "CURRENT"}
    assert names == {f"SM{sm}" for sm in RTX.targets}


@pytest.mark.rtx
def test_weight_streaming_changes_how_the_plan_is_laid_out(tmp_path, plain_plan):
    # The header is not documented. This field was seen to change with no other control.
    assert any(plain_plan[56:64])
    assert not any(plan_of(job_for(tmp_path, weight_streaming=True))[56:64])


@pytest.mark.rtx
def test_a_second_profile_adds_its_own_kernels_to_the_plan(tmp_path, plain_plan):
    assert len(plan_of(job_for(tmp_path, (SMALL, LARGE)))) > 1.5 * len(plain_plan)


@pytest.mark.rtx
def test_a_later_profile_that_cannot_run_fails_the_build(tmp_path):
    model = parse("(float[n] x) => (float[m,2] y) { y = Reshape(x, s) }", s=np.array([-1, 2]))
    even, odd = Ranges({"x": ((2,), (4,), (8,))}), Ranges({"x": ((10,), (12,), (15,))})
    job = replace(job_for(tmp_path, (even, odd)), model=model.SerializeToString())
    with pytest.raises(ChildFailed, match=r"max shapes.*reshaping failed"):
        run_in_child(job)


@pytest.mark.parametrize(
    ("backend", "gpu", "options", "reason"),
    [
        (RTX, L4, {"version_compatible": True}, "lean runtime.*TensorRT-RTX has none"),
        (RTX, NO_GPU, {"refittable": True}, "--refittable engine only on a GPU, and no GPU"),
        (RTX, NO_GPU, {"compute_capability": "89,90"}, "capability 90. Choose from 75, 80"),
        (RTX, L4, {"compute_capability": 89, "hardware_compatible": True}, "Pass one of them"),
        (RTX, NO_GPU, {"refittable": True, "version_compatible": True}, "has none.*only on a GPU"),
        (TENSORRT, L4, {"compute_capability": 89}, "needs --backend rtx"),
        (TENSORRT, T4, {"hardware_compatible": True}, "Ampere or later, and T4 is older"),
        (RTX, L4, {"refittable": True}, None),
        (RTX, T4, {"hardware_compatible": True}, None),
        (RTX, NO_GPU, {"compute_capability": 75, "weight_streaming": True}, None),
        (TENSORRT, L4, {"hardware_compatible": True, "version_compatible": True}, None),
    ],
)
def test_only_a_control_that_cannot_be_applied_is_refused(
    monkeypatch, backend, gpu, options, reason
):
    monkeypatch.setattr(backends, "find_gpu", lambda: gpu)
    if reason is None:
        require_supported(backend, BuildOptions(**options))
    else:
        with pytest.raises(InputError, match=reason):
            require_supported(backend, BuildOptions(**options))
