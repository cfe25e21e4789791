import functools
import importlib.util
import os
import re
import secrets
import shutil

import pytest

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # some tests import ONNX Runtime themselves


@functools.cache
def missing_gpu():
    from trt_fuse.plugins.gpu import GpuUnavailable, current_gpu

    try:
        current_gpu()
    except GpuUnavailable as error:
        return str(error)
    return None


def missing_package(module, name):
    return None if importlib.util.find_spec(module) else f"{name} is not installed"


REASON_TO_SKIP = {
    "gpu": missing_gpu,
    "rtx": lambda: missing_package("tensorrt_rtx", "TensorRT-RTX"),
    "tensorrt": lambda: missing_package("tensorrt", "full TensorRT") or missing_gpu(),
}


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")


def pytest_runtest_setup(item):
    for marker in item.iter_markers():
        if marker.name == "slow" and not item.config.getoption("--slow"):
            pytest.skip("slow: pass --slow")
        if marker.name in REASON_TO_SKIP and (reason := REASON_TO_SKIP[marker.name]()):
            pytest.skip(reason)
    if item.get_closest_marker("gpu") and re.search("attention_?8bit", item.nodeid, re.IGNORECASE):
        from trt_fuse.plugins.ops.attention_8bit.support import obstacle

        if reason := obstacle():  # it asks more of a GPU than the other ops do
            pytest.skip(f"attention_8bit can't run: {reason}")


@pytest.fixture(scope="session", autouse=True)
def cache_of_shared_fixtures(tmp_path_factory):
    """Fixtures of a wider scope run before `cache_home`, and must spare the user's cache too."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.delenv("TRT_FUSE_CACHE_SIZE", raising=False)
        yield


@pytest.fixture(autouse=True)
def cache_home(tmp_path_factory):
    """Each test starts with an empty cache, outside its `tmp_path`."""
    home = tmp_path_factory.getbasetemp() / "caches" / secrets.token_hex(8)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(home))
        yield home
    shutil.rmtree(home, ignore_errors=True)
