"""Builds on a real cluster, whose processes can open none of the client's files."""

import importlib.util
import json
import os
import shutil
import signal
import socket
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import pytest

import trt_fuse
from support import builder_jobs, pool_jobs
from support.builder_models import parse, saved
from support.engine_jobs import scaled
from support.heads import loss_and_logits
from support.ray_cluster import SETTINGS, local_cluster
from trt_fuse import InputError, build_all
from trt_fuse.builder.artifacts.record import read_record
from trt_fuse.builder.common.backends import RTX
from trt_fuse.builder.common.child import run_in_child
from trt_fuse.builder.parallel import executor, ray_client
from trt_fuse.builder.parallel.executor import RayExecutor
from trt_fuse.builder.parallel.placement import Placement
from trt_fuse.graph_passes.io.external_data import refer_to

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="Ray is not installed")

EXAMPLE = Path(__file__).parents[3] / "examples/user_kernel"


@pytest.fixture(scope="module")
def disk(tmp_path_factory):
    return tmp_path_factory.mktemp("client")


@pytest.fixture(scope="module")
def cluster(disk):
    with local_cluster(hidden=disk) as started:
        yield started


@pytest.fixture(autouse=True)
def folder(disk, monkeypatch):
    """The client's working folder, which holds its temporary files and its cache too."""
    folder = Path(tempfile.mkdtemp(dir=disk))
    monkeypatch.chdir(folder)
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    for name, value in (SETTINGS | {"XDG_CACHE_HOME": str(folder / "cache")}).items():
        monkeypatch.setenv(name, value)
    return folder


def run(cluster, *jobs, **callbacks):
    return RayExecutor(cluster.address, 1, Placement(RTX, 2)).run(jobs, 1, **callbacks)


def rms_norm_call(folder):
    model = parse(
        "(float[n,512] x) => (float[n,512] y) { y = example.RMSNorm(x, w) }",
        opset=18,
        w=np.linspace(1, 2, 512, dtype=np.float32),
    )
    model.opset_import.append(onnx.helper.make_opsetid("example", 1))
    return saved(model, folder, "norm.onnx")


@pytest.mark.rtx
def test_a_model_its_data_and_its_inputs_travel_and_the_engine_returns(cluster, folder):
    model = scaled("models/a.onnx", rows="n", external=True)
    np.savez("feed.npz", x=np.ones((7, 512), np.float32))
    (result,) = build_all(
        [model], "out", ray=cluster.address, inputs="feed.npz", timing_cache="timings"
    )
    assert (result.backend, result.checks[0].status) == ("rtx", "passed")
    assert read_record(Path("out/a.engine")).profile.opt == {"x": (7, 512)}
    assert Path("timings").stat().st_size > 0
    assert list(cluster.scratch.glob("trt-fuse-*")) == []


@pytest.mark.slow
@pytest.mark.rtx
def test_the_choice_of_outputs_travels(cluster, folder):
    model = saved(loss_and_logits().proto, folder)
    build_all([model], "out", ray=cluster.address, outputs="logits", opt_shapes="x:2x4x8")
    origin = read_record(Path("out/model.engine"))
    assert (origin.outputs, [b.name for b in origin.bindings]) == (("logits",), ["x", "logits"])


@pytest.mark.slow
@pytest.mark.rtx
@pytest.mark.skipif(not importlib.util.find_spec("grpc"), reason="ray[client] is not installed")
def test_a_machine_outside_the_cluster_builds_through_rays_client(cluster):
    with cluster.client_server() as address:
        (result,) = build_all([scaled("a.onnx", seed=2, external=True)], ray=address)
    assert read_record(result.engine).profile.opt == {"x": (2, 512)}


def test_nodes_cannot_read_the_client_but_get_each_file_whole(cluster, folder, monkeypatch):
    monkeypatch.setattr(ray_client, "CHUNK_BYTES", 1000)
    files = {folder / str(size): os.urandom(size) for size in (0, 999, 3000, 3001)}
    for path, content in files.items():
        path.write_bytes(content)
    (out := folder / "out").mkdir()
    root, denied = run(
        cluster,
        pool_jobs.Reverse(list(files), out),
        pool_jobs.Anywhere(partial(pool_jobs.read, folder / "999"), out),
    )
    assert "That is on the client's disk" in str(denied)
    assert root.is_relative_to(cluster.scratch)
    assert {path: (out / path.name).read_bytes()[::-1] for path in files} == files


@pytest.mark.slow
@pytest.mark.rtx
def test_kernels_travel_with_their_source_and_errors_name_the_clients_files(cluster, folder):
    shutil.copytree(EXAMPLE, "own")
    model, options = rms_norm_call(folder), {"ray": cluster.address, "opt_shapes": "x:4x512"}
    (result,) = build_all([model], kernels=["own/kernels.py"], **options)
    assert [site.fusion for site in result.report.fused] == ["rms_norm"]

    with Path("own/kernels.py").open("a") as kernels:
        kernels.write("assert 'trt-fuse-' not in __file__, 'not here'\n")
    (error,) = build_all([model], kernels=["own/kernels.py"], **options)
    assert str(error).startswith(f"{folder}/own/kernels.py:") and "not here" in str(error)


@pytest.mark.slow
@pytest.mark.rtx
def test_a_pipeline_is_built_there_and_kept_in_the_nodes_cache(cluster, folder):
    parts = {
        "text_encoder": "(int32[b,s] input_ids) => (float[b,s] y) { y = Cast<to=1>(input_ids) }",
        "unet": "(float[b,4,h,w] sample) => (float[b,4,h,w] y) { y = Relu(sample) }",
        "vae_decoder": "(float[b,4,h,w] latent_sample) => (float[b,4,h,w] y) "
        "{ y = Tanh(latent_sample) }",
    }
    for part, graph in parts.items():
        Path("sd", part).mkdir(parents=True)
        saved(parse(graph), Path("sd", part))
    for expected in ("miss", "hit"):
        results = trt_fuse.build_pipeline("sd", "out", ray=cluster.address, check=False)
        assert [result.cache for result in results.values()] == [expected] * 3
    assert read_record(Path("out/unet.engine")).profile.opt == {"sample": (2, 4, 64, 64)}
    assert list(json.loads(Path("out/pipeline.json").read_text())["parts"]) == list(parts)


@pytest.mark.slow
@pytest.mark.rtx
def test_external_data_over_2_gb_arrives(cluster, folder):
    """The weights that count lie past 2 GB in a sparse file."""
    model = onnx.load(scaled("small.onnx", seed=3))
    weights, offset = model.graph.initializer[0], (2 << 30) + 4096
    with Path("big.data").open("wb") as data:
        data.seek(offset)
        data.write(content := weights.raw_data)
    refer_to(weights, "big.data", offset)
    Path("big.onnx").write_bytes(model.SerializeToString())
    (result,) = build_all(["big.onnx"], ray=cluster.address, cache=False)
    assert content in result.engine.read_bytes()


@pytest.mark.slow
def test_a_crash_or_a_lost_worker_costs_one_job(cluster, folder):
    jobs = [partial(builder_jobs.die, signal.SIGKILL), pool_jobs.kill_parent, builder_jobs.refuse]
    (out := folder / "out").mkdir()
    crash, lost, refusal = run(cluster, *(pool_jobs.Anywhere(job, out) for job in jobs))
    assert "died (Killed)" in str(crash) and "The Ray node failed" in str(lost)
    assert type(refusal) is InputError
    for litter in cluster.scratch.glob("trt-fuse-*"):  # as after any kill -9
        shutil.rmtree(litter)


@pytest.mark.slow
def test_ctrl_c_ends_the_job_on_the_node_and_removes_its_files(cluster, folder):
    pids = []

    def progress(index, phase, fraction):
        if phase.startswith("Timing"):
            pids.append(int(phase.split()[-1]))
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(cluster, pool_jobs.Anywhere(builder_jobs.stall, folder), progress=progress)
    assert not pool_jobs.is_running(pids[0])
    assert list(cluster.scratch.glob("trt-fuse-*")) == []


@pytest.mark.slow
def test_a_job_that_no_node_can_take_does_not_wait_for_ever(cluster, folder):
    gpu_only = RayExecutor(cluster.address, 1, Placement(RTX, 1, gpus=1))
    (error,) = gpu_only.run([pool_jobs.Anywhere(builder_jobs.refuse, folder)], 1)
    assert "has lost the nodes" in str(error)


@pytest.mark.slow
def test_a_cluster_without_a_gpu_or_with_other_code_is_refused(cluster, monkeypatch):
    with pytest.raises(InputError, match="builds only on a GPU, and no node has one"):
        build_all([scaled("a.onnx")], ray=cluster.address, backend="tensorrt")
    monkeypatch.setattr(executor, "installation", lambda: "trt-fuse 9")
    with pytest.raises(InputError, match=r"has trt-fuse .*\(code \w+\), and .* has trt-fuse 9"):
        build_all(["a.onnx"], ray=cluster.address)


@pytest.mark.slow
def test_another_version_of_ray_is_refused(cluster):
    survey = partial(ray_client._describe_nodes, cluster.address, ray_client.TIMEOUT_SECONDS)
    with pytest.raises(InputError, match=r"Version mismatch.*Ray: 2\.0\.0"):
        run_in_child(partial(pool_jobs.as_old_ray, survey))


@pytest.mark.slow
def test_jobs_that_need_a_gpu_get_one_each_of_the_right_model_and_others_none(disk, folder):
    with local_cluster(hidden=disk, gpus=["RTX 4090"] * 2) as cluster:
        (meeting := cluster.scratch / "meeting").mkdir()
        job = pool_jobs.Anywhere(partial(pool_jobs.meet_and_show_gpus, meeting, 2), folder)
        (node,) = ray_client.survey(cluster.address, lambda *phase: None)
        assert node.gpu_model == "RTX 4090"

        def on(model, *node_ids):
            return RayExecutor(cluster.address, 2, Placement(RTX, 2, 1, model, node_ids))

        (error,) = on("RTX 3060", node.id).run([job], 1)
        assert "are for RTX 3060, but Ray gave this build RTX 4090" in str(error)
        (error,) = on("RTX 4090", "0" * len(node.id)).run([job], 1)
        assert "has lost the nodes" in str(error)
        with_gpus = on("RTX 4090", "0" * len(node.id), node.id)
        assert sorted(with_gpus.run([job] * 2, 2)) == ["0", "1"]
        assert run(cluster, job) == [""]


@pytest.mark.parametrize("address", ["", "local", "host", "127.0.0.1:99999", "http://host:8265"])
def test_what_is_no_address_is_refused(address):
    with pytest.raises(InputError, match="Pass HOST:PORT, ray://HOST:PORT or auto"):
        build_all([], ray=address)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(InputError, match=r"pip install .*'ray\[client\]"):
        build_all([], ray="auto")


@pytest.mark.parametrize(
    ("listens", "cause"),
    [(False, "Connection refused"), pytest.param(True, "no answer", marks=pytest.mark.slow)],
)
def test_an_address_where_no_cluster_answers_is_an_error(monkeypatch, listens, cause):
    monkeypatch.setattr(ray_client, "TIMEOUT_SECONDS", 2)
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        if listens:
            ours.listen()
        with pytest.raises(InputError, match=f"Cannot use the Ray cluster at .*: {cause}"):
            build_all([], ray=f"127.0.0.1:{ours.getsockname()[1]}")
