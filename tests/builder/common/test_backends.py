import pytest

from trt_fuse import InputError
from trt_fuse.builder.common import backends
from trt_fuse.builder.common.backends import RTX, TENSORRT, Backend, select_backend
from trt_fuse.plugins.gpu import Gpu

HOPPER, ADA, NO_GPU = Gpu("H100", (9, 0)), Gpu("RTX 4090", (8, 9)), "no GPU was found"


@pytest.fixture
def machine(monkeypatch):
    def set_up(gpu, *installed):
        monkeypatch.setattr(backends, "find_gpu", lambda: gpu)
        monkeypatch.setattr(Backend, "is_installed", lambda backend: backend in installed)

    return set_up


@pytest.mark.parametrize(
    ("gpu", "installed", "chosen"),
    [
        (HOPPER, (TENSORRT, RTX), TENSORRT),
        (NO_GPU, (TENSORRT, RTX), RTX),
        (ADA, (RTX,), RTX),
    ],
)
def test_auto_prefers_tensorrt_where_it_can_build(machine, gpu, installed, chosen):
    machine(gpu, *installed)
    assert select_backend("auto") is chosen


def test_with_no_backend_both_install_commands_are_given(machine):
    machine(HOPPER)
    with pytest.raises(InputError, match=r"install .*'tensorrt-cu13.*install .*'tensorrt-rtx"):
        select_backend("auto")


def test_a_named_backend_never_falls_back(machine):
    machine(NO_GPU, TENSORRT, RTX)
    with pytest.raises(InputError, match="TensorRT builds only on a GPU, and no GPU was found"):
        select_backend("tensorrt")


@pytest.mark.parametrize(
    ("backend", "gpu", "obstacle"),
    [
        (RTX, HOPPER, "TensorRT-RTX won't load a plan on H100"),
        (RTX, NO_GPU, NO_GPU),
        (RTX, ADA, None),
        (TENSORRT, HOPPER, None),
    ],
)
def test_where_an_engine_can_run(machine, backend, gpu, obstacle):
    machine(gpu, TENSORRT, RTX)
    assert backend.why_no_run() == obstacle
