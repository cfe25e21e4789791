"""The decisions that are made before any build starts."""

from functools import partial
from pathlib import Path

import numpy as np
import pytest

from support import pool_jobs
from support.engine_jobs import scaled
from trt_fuse import InputError
from trt_fuse.builder.common.backends import RTX, TENSORRT
from trt_fuse.builder.common.signature import ModelInput
from trt_fuse.builder.options import BuildOptions
from trt_fuse.builder.parallel import executor, gpus
from trt_fuse.builder.parallel.executor import LocalExecutor, builds_that_fit, select_executor
from trt_fuse.builder.parallel.gpus import gpu_environments
from trt_fuse.builder.parallel.naming import engine_names, options_by_model, shapes_by_model
from trt_fuse.builder.parallel.placement import Node, Placement, place
from trt_fuse.builder.parallel.requests import BuildRequest, group_duplicates
from trt_fuse.plugins.gpu import current_gpu

GB = 1 << 30


@pytest.mark.parametrize(
    ("models", "visible", "expected"),
    [
        (["H100"] * 3, None, ["0", "1", "2"]),
        (["H100", "H100"], "5, 2", ["5", "2"]),
        (["H100", "H100"], "GPU-aa,GPU-bb", ["GPU-aa", "GPU-bb"]),
        (["H100"], "3,-1,4", ["3"]),
        (["L4", "H100", "L4"], None, ["0", "2"]),
        (["H100", "L4", "H100"], "7,0,1", ["7", "1"]),
        ([], "", []),
    ],
)
def test_each_worker_sees_one_gpu_like_the_first(models, visible, expected):
    assert gpu_environments(models, visible) == [{"CUDA_VISIBLE_DEVICES": n} for n in expected]


def test_builds_that_time_tactics_never_share_a_gpu(monkeypatch):
    monkeypatch.setattr(executor, "select_backend", lambda name: TENSORRT)
    monkeypatch.setattr(gpus, "visible_gpu_models", lambda: ["H100", "L4", "H100"])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6")
    local = select_executor(BuildOptions(), 8, None, None)
    jobs = [partial(pool_jobs.variable, "CUDA_VISIBLE_DEVICES")] * 5
    seen = set(local.run(jobs, local.workers([0] * 5)))
    assert sorted(gpu for _, gpu in seen) == ["4", "6"]


@pytest.mark.gpu
def test_a_worker_finds_only_the_gpu_that_it_was_given(monkeypatch):
    monkeypatch.setattr(executor, "select_backend", lambda name: TENSORRT)
    local = select_executor(BuildOptions(), 64, None, None)
    count = local.workers([0] * 64)
    assert count == gpus.visible_gpu_models().count(current_gpu().name)
    assert local.run([pool_jobs.gpus_seen] * count, count) == [[current_gpu().name]] * count


@pytest.mark.parametrize(
    ("sizes", "memory", "expected"),
    [
        ([0] * 8, 4 * GB, 4),
        ([0, 3 * GB, 0, 3 * GB], 20 * GB, 1),
        ([GB, GB], 10 * GB, 2),
        ([GB], 0, 1),
    ],
)
def test_the_largest_builds_must_fit_in_memory_together(sizes, memory, expected):
    assert builds_that_fit(sizes, memory) == expected


def test_cores_and_memory_limit_the_default_but_not_the_users_number(monkeypatch):
    monkeypatch.setattr(executor, "usable_cores", lambda: 4)
    assert executor._free_memory() > 0
    monkeypatch.setattr(executor, "_free_memory", lambda: 12 * GB)
    assert LocalExecutor(RTX, None, ()).workers([0] * 9) == 4
    assert LocalExecutor(RTX, None, ()).workers([GB] * 9) == 2
    assert LocalExecutor(RTX, 7, ()).workers([GB] * 9) == 7


@pytest.mark.parametrize(
    ("models", "expected"),
    [
        ("/x/a.onnx /y/b.v2.onnx", "a b.v2"),
        ("/sd/unet/model.onnx /sd/vae/model.onnx /sd/c.onnx", "unet-model vae-model c"),
        ("/v1/unet/m.onnx /v2/unet/m.onnx", "v1-unet-m v2-unet-m"),
        ("/x/a.onnx /x/a.onnx", "a a"),
        ("/a.onnx /x/a.onnx", "a x-a"),
        ("/x/a.onnx /y/a.onnx /z/x-a.onnx", "x-a y-a z-x-a"),
    ],
)
def test_folders_tell_equal_stems_apart(models, expected):
    assert engine_names([*map(Path, models.split())]) == expected.split()


def test_stems_that_nothing_tells_apart_are_refused():
    with pytest.raises(InputError, match=r"/x/a\.onnx and /x/a\.pb would share a name"):
        engine_names([Path("/x/a.onnx"), Path("/x/a.pb")])


def takes(**dims):
    return [ModelInput(name, np.dtype("float32"), shape) for name, shape in dims.items()]


MODELS = {"a": takes(x=("n",)), "b": takes(x=("n",), t=(1,)), "c": takes(x=(3,), **{"a/x": (1,)})}


@pytest.mark.parametrize(
    ("shapes", "expected"),
    [
        ({"x": (4,)}, [{"x": (4,)}, {"x": (4,)}, {}]),
        ({"t": (9,)}, [{}, {"t": (9,)}, {}]),  # for the build to refuse
        ({"b/x": (5,), "x": (4,)}, [{"x": (4,)}, {"x": (5,)}, {}]),
        ({"x": (4,), "b/x": (5,)}, [{"x": (4,)}, {"x": (5,)}, {}]),
        ({"a/x": (1,)}, [{}, {}, {"a/x": (1,)}]),
    ],
)
def test_each_model_gets_the_shapes_that_are_meant_for_it(shapes, expected):
    assert list(shapes_by_model(shapes, "--opt-shapes", MODELS).values()) == expected


def test_each_model_gets_the_profiles_that_give_it_a_shape():
    options = BuildOptions(profiles=["min=x:1 opt=x:2", "b/x:9"])
    own = options_by_model(options, MODELS | {"refused": None})
    assert {name: each.profiles for name, each in own.items()} == {
        "a": BuildOptions(profiles=["min=x:1 opt=x:2"]).profiles,
        "b": BuildOptions(profiles=["min=x:1 opt=x:2", "x:9"]).profiles,
        "c": (),
    }


def test_a_shape_for_no_model_is_refused_unless_one_could_not_be_read():
    with pytest.raises(InputError, match=r"'z', which is not an input of any model.*x, t, a/x"):
        shapes_by_model({"z": (1,)}, "--opt-shapes", MODELS)
    assert not any(shapes_by_model({"z": (1,)}, "--opt-shapes", MODELS | {"d": None}).values())


def test_duplicates_are_found_by_content_and_options(tmp_path):
    def request(name, rows=2, **how):
        model = scaled(tmp_path / f"{name}.onnx", rows="n", **how)
        return BuildRequest(name, model, BuildOptions(opt_shapes={"x": (rows, 512)}))

    requests = [
        *(request("a"), request("copy"), request("weights", seed=1), request("shapes", rows=3)),
        *(request("data", external=True), request("renamed", external=True)),
        request("other_data", external=True, seed=1),
    ]
    groups = [[request.name for request in group] for group in group_duplicates(requests)]
    expected = [["a", "copy"], ["data", "renamed"], ["other_data"], ["shapes"], ["weights"]]
    assert sorted(groups) == expected


def node(address, gpus=0, model=None, installation="ours", lacks=()):
    """Ray gives every GPU one accelerator type local, as it does all GeForce cards."""
    resources = {"CPU": 4} | ({"GPU": gpus, "accelerator_type:G": 1} if gpus else {})
    obstacles = {name: f"{name} is missing" if name in lacks else None for name in BOTH_NAMES}
    models = [model] * gpus if isinstance(model, str) else model or []
    return Node(
        address, address, resources, installation, obstacles if installation else {}, models
    )


BOTH, BOTH_NAMES = [TENSORRT, RTX], ["tensorrt", "rtx"]


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        ([node("a"), node("b")], Placement(RTX, 8)),
        ([node("a", 1, "L4", lacks=["tensorrt"])], Placement(RTX, 4)),
        (
            [node("head", installation=None), node("b", 2, "L4")],
            Placement(TENSORRT, 2, 1, "L4", ("b",)),
        ),
        ([node("a", 2, ["L4", "T4"]), node("b", 1, "T4")], Placement(TENSORRT, 1, 1, "T4", ("b",))),
        ([node("a", 1, ["L4", "T4"])], Placement(TENSORRT, 1, 1, "L4", ("a",))),
        ([node("old driver", 1)], Placement(RTX, 4)),
        (
            [node("a", 2, "H100"), node("b", 3, "L4"), node("c", 2, "H100")],
            Placement(TENSORRT, 4, 1, "H100", ("a", "c")),
        ),
    ],
)
def test_a_cluster_builds_with_the_best_backend_on_one_model_of_gpu(nodes, expected):
    assert place(nodes, BOTH, "ours") == expected


@pytest.mark.parametrize(
    ("nodes", "backends", "message"),
    [
        ([], BOTH, "no node with a CPU"),
        ([node("a", 2, ["L4", "T4"])], BOTH, r"several models of GPU \(L4, T4\)"),
        ([node("a", 1)], [TENSORRT], "on a, no GPU with a CUDA 13 driver"),
        ([node("a", 1, installation=None)], BOTH, "node a has no trt-fuse"),
        ([node("a")], [TENSORRT], "builds only on a GPU, and no node has one"),
        ([node("a"), node("b", lacks=["rtx"])], BOTH, "no node has one; on b, rtx is missing"),
        ([node("a"), node("b", installation="old")], BOTH, "node b has old, and this .* has ours"),
        ([node("a", installation=None)], BOTH, "node a has no trt-fuse"),
    ],
)
def test_a_cluster_that_cannot_build_is_refused(nodes, backends, message):
    with pytest.raises(InputError, match=message):
        place(nodes, backends, "ours")


def test_a_placement_knows_when_its_nodes_are_gone():
    placement = Placement(TENSORRT, 1, 1, "H100", ("a",))
    assert placement.fits("a", node("a", 1, "H100").resources)
    assert not placement.fits("b", node("b", 1, "L4").resources)
    assert not Placement(RTX, 1).fits("a", {"memory": 1})
