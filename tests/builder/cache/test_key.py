"""What makes two builds the same build. Nothing here builds an engine."""

import os
import shutil
from importlib import metadata
from pathlib import Path

import numpy as np
import onnx
import pytest

from support.builder_models import layer_norm, saved
from trt_fuse.builder.cache import machine
from trt_fuse.builder.cache.key import cache_key
from trt_fuse.builder.cache.store import open_cache
from trt_fuse.builder.common import backends
from trt_fuse.builder.kernels.loading import load_kernels
from trt_fuse.builder.options import OPTIONS, BuildOptions
from trt_fuse.plugins import library
from trt_fuse.plugins.gpu import Gpu

pytestmark = pytest.mark.rtx

EXAMPLE_KERNEL = Path(__file__).parents[3] / "examples/user_kernel"


def with_data(folder, name):
    """Every weight is in the data file, the tiny ones too."""
    folder.mkdir(exist_ok=True)
    path = folder / f"{name}.onnx"
    model = layer_norm(batch="n", channels=512)
    onnx.save(model, path, save_as_external_data=True, location=f"{name}.data", size_threshold=0)
    return path


@pytest.fixture
def asked(tmp_path):
    return {"model": with_data(tmp_path, "model"), "opt_shapes": "x:2x512x3x5", "backend": "rtx"}


def key_for(asked, **changes):
    keywords = asked | changes
    if "profiles" in changes:
        del keywords["opt_shapes"]
    model, options = keywords.pop("model"), BuildOptions(**keywords)
    kernels = {kernel.name: kernel.fingerprint for kernel in load_kernels(options.kernels)}
    return cache_key(model, options, kernels, backends.BACKENDS[options.backend], open_cache())


def key(asked, **changes):
    """As `build` gets it: the second time, from a cached digest of the model."""
    found = key_for(asked, **changes)
    found.store_model_digest(open_cache())
    return found.description


def rewrite_in_place(path, offset):
    """Keeps the size and the date."""
    status, content = path.stat(), bytearray(path.read_bytes())
    content[offset] ^= 1
    path.write_bytes(content)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def test_names_places_and_dates_do_not_count(asked, tmp_path):
    moved = with_data(tmp_path / "elsewhere", "renamed")
    os.utime(moved, (0, 0))
    assert key(asked) == key(asked) == key(asked, model=moved)


def test_spellings_of_one_profile_and_one_choice_of_fusions_are_one_build(asked):
    first = key(asked, fusions="geglu, groupnorm")
    shape = {"x": np.array([2, 512, 3, 5])}
    for shapes in [(None, "x:[2,512,3,5]", None), (shape, None, None), (shape, shape, shape)]:
        given = dict(zip(["min_shapes", "opt_shapes", "max_shapes"], shapes, strict=True))
        assert key(asked, **given, fusions=["groupnorm", "geglu"]) == first


def test_every_option_counts_but_those_that_say_where_files_go(asked, tmp_path):
    np.savez(tmp_path / "inputs.npz", x=np.ones((2, 512, 3, 5), np.float32))
    changes = {
        "model": saved(layer_norm(batch="n", channels=512, branch_scale=2), tmp_path, "b.onnx"),
        "min_shapes": "x:1x512x3x5",
        "opt_shapes": "x:3x512x3x5",
        "max_shapes": "x:3x512x3x5",
        "profiles": ["x:2x512x3x5", "x:3x512x3x5"],
        "workspace": "1GB",
        "optimization_level": 0,
        "weight_streaming": True,
        "hardware_compatible": True,
        "version_compatible": True,
        "refittable": True,
        "compute_capability": 89,
        "backend": "tensorrt",
        "fusions": "all",
        "max_builds": 3,
        "precision": "fp16",
        "lora_rank": 8,
        "check": False,
        "full_check": True,
        "inputs": tmp_path / "inputs.npz",
        "rtol": 0.0,
        "error_limit": 0.01,
        "atol": 0.0,
        "outputs": ["y"],
        "kernels": [EXAMPLE_KERNEL / "kernels.py"],
    }
    places = {"timing_cache": "timings", "triton_repo": "models", "cache": False}
    assert changes.keys() | places.keys() == {"model", *OPTIONS} - {"lora_layers"}
    assert key(asked, **places) == key(asked)
    keys = [key(asked), *(key(asked, **{name: value}) for name, value in changes.items())]
    keys.append(key(asked, lora_rank=8, lora_layers="q"))
    assert all(keys.count(each) == 1 for each in keys)


@pytest.mark.parametrize("offset", [100, -1], ids=["large", "tiny"])
def test_one_bit_of_an_external_weight_counts(asked, tmp_path, offset):
    before = key(asked)
    rewrite_in_place(tmp_path / "model.data", offset)
    assert key(asked) != before


def test_the_values_of_the_users_inputs_count(asked, tmp_path):
    keys = []
    for value in (1, 2, 1):
        np.savez(tmp_path / "inputs.npz", x=np.full((2, 512, 3, 5), value, np.float32))
        keys.append(key(asked, inputs=tmp_path / "inputs.npz"))
    assert keys[0] == keys[2] != keys[1]


def test_a_kernels_source_counts(asked, tmp_path):
    kernels = [shutil.copytree(EXAMPLE_KERNEL, tmp_path / "mine") / "kernels.py"]
    before = key(asked, kernels=kernels)
    assert key(asked, kernels=kernels) == before
    with (tmp_path / "mine/rms_norm.cu").open("a") as source:
        source.write("__device__ int more;\n")
    assert key(asked, kernels=kernels) != before


def test_the_plugin_library_counts_by_content(asked, tmp_path, monkeypatch):
    before, copy = key(asked), Path(shutil.copy(library.library_path(), tmp_path))
    monkeypatch.setattr(library, "library_path", lambda: copy)
    assert key(asked) == before
    rewrite_in_place(copy, -1)
    assert key(asked) != before


@pytest.mark.parametrize("package", ["tensorrt-rtx-cu13-libs", "onnxruntime", "nvidia-cuda-nvrtc"])
def test_an_upgrade_counts_even_during_a_build(asked, monkeypatch, package):
    before, real = key_for(asked), metadata.version
    monkeypatch.setattr(metadata, "version", lambda name: real(name) + ".1" * (name == package))
    assert key(asked) != before.description
    assert before.software_has_changed()


def test_the_gpu_counts(asked, monkeypatch):
    monkeypatch.setattr(machine, "_driver_version", lambda: 13000)
    keys = []
    for gpu in ("no GPU", Gpu("H100", (9, 0)), Gpu("H200", (9, 0)), Gpu("H100", (9, 0))):
        monkeypatch.setattr(machine, "find_gpu", lambda gpu=gpu: gpu)
        keys.append(key(asked))
    assert [keys.index(each) for each in keys] == [0, 1, 2, 1]


@pytest.mark.parametrize("name", ["model.onnx", "model.data", "inputs.npz"])
def test_a_file_that_changes_is_noticed_even_if_it_changes_back(asked, tmp_path, name):
    np.savez(tmp_path / "inputs.npz", x=np.ones((2, 512, 3, 5), np.float32))
    described = key_for(asked, inputs=tmp_path / "inputs.npz")
    assert described.changed_file() is None
    for _ in range(2):
        rewrite_in_place(tmp_path / name, -1)
        assert described.changed_file() == tmp_path / name


def test_inputs_from_a_pipe_are_left_unread(asked, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    assert key_for(asked, inputs=tmp_path / "pipe") is None
