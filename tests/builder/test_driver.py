"""A driver for CUDA 12 lists its GPUs as any other does, and can't launch the plugins."""

from types import SimpleNamespace

import pytest
from cuda.bindings import driver

import trt_fuse
from support.builder_models import layer_norm, saved
from trt_fuse.builder.common.backends import find_gpu
from trt_fuse.builder.doctor import doctor
from trt_fuse.plugins.gpu import Gpu


@pytest.fixture
def with_driver(monkeypatch):
    device = SimpleNamespace(name="L4", compute_capability=(8, 9), set_current=lambda: None)
    monkeypatch.setattr("cuda.core.Device", lambda: device)
    return lambda version: monkeypatch.setattr(driver, "cuDriverGetVersion", lambda: (0, version))


@pytest.mark.parametrize("version", [13000, 13020, 14000])
def test_a_driver_for_cuda_13_or_later_is_used(with_driver, version):
    with_driver(version)
    assert find_gpu() == Gpu("L4", (8, 9))


@pytest.mark.parametrize(("version", "cause"), [(11080, "CUDA 11.8"), (0, "no NVIDIA GPU")])
def test_another_is_not(with_driver, version, cause):
    with_driver(version)
    assert cause in find_gpu()


@pytest.mark.rtx
def test_doctor_blames_the_driver(with_driver):
    with_driver(12040)
    findings = doctor()
    assert findings["build"].startswith("will run, on TensorRT-RTX")
    for part in ("GPU", "sites check", "engine check"):
        assert "driver is too old: it supports CUDA 12.4" in findings[part]


@pytest.mark.rtx
def test_a_fused_build_works_and_leaves_out_the_gpu_checks(with_driver, tmp_path):
    with_driver(12090)
    result = trt_fuse.build(saved(layer_norm(), tmp_path), fusions="all", cache=False)
    assert result.report.fused and result.backend == "rtx"
    assert [check.status for check in result.checks] == ["passed", "not run", "not run"]
    assert all("CUDA 12.9" in check.detail for check in result.checks[1:])
