import pytest

from trt_fuse import graph_passes
from trt_fuse.builder.cache.machine import code_on_disk, machine
from trt_fuse.builder.common.backends import RTX, find_gpu


@pytest.mark.gpu
def test_the_real_gpu_and_its_driver_are_described():
    gpu, described = find_gpu(), machine(RTX)
    assert described["gpu"] == [gpu.name, *gpu.compute_capability]
    assert described["cuda_driver"] >= 12000


def test_trt_fuses_own_source_counts_whatever_its_version(tmp_path, monkeypatch):
    monkeypatch.setattr(graph_passes.__spec__, "submodule_search_locations", [str(tmp_path)])
    source = tmp_path / "fusions/new.py"
    source.parent.mkdir()
    source.write_text("epsilon = 1e-5")
    before = code_on_disk()
    (tmp_path / "new.pyc").touch()
    assert code_on_disk() == before
    source.write_text("epsilon = 1e-6")
    assert code_on_disk() != before
