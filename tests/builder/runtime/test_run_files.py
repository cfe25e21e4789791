"""`trt-fuse run`: what it refuses without a GPU, the files that it writes, and real runs."""

import json

import ml_dtypes
import numpy as np
import pytest

from support.engine_feeds import assert_right, feed
from support.released import released_engine
from trt_fuse import InputError
from trt_fuse.builder.runtime import engine as engine_module
from trt_fuse.builder.runtime import run_files
from trt_fuse.builder.runtime.inspection import inspect_file
from trt_fuse.builder.runtime.run_files import run_engine
from trt_fuse.cli.run import run as run_command
from trt_fuse.plugins.gpu import GpuUnavailable


def rows(count):
    return dict.fromkeys(("x", "skip"), np.ones((count, 8), np.float32))


@pytest.fixture
def no_gpu(monkeypatch):
    def refuse(device):
        raise GpuUnavailable("no GPU was found")

    monkeypatch.setattr(engine_module, "Context", refuse)


@pytest.mark.usefixtures("no_gpu")
@pytest.mark.parametrize(
    ("inputs", "output", "message"),
    [
        (rows(2), "out.npz", "no GPU was found"),
        (None, "out.npz", "no GPU was found"),
        (rows(5), "out.npz", r"'x' has the shape \[5,8\], but the engine takes \[1,8\] to \[4,8\]"),
        ({"x": rows(2)["x"]}, "out.npz", "holds 'x', but .* 'x', 'skip'"),
        (rows(2), "in.npz", "Cannot write .*in.npz: it is an input"),
        (rows(2), "link.npz", "Cannot write .*link.npz: it is an input"),
        (rows(2), "small.plan", "ends in .npz"),
        (rows(2), "missing/out.npz", "Cannot write"),
    ],
)
def test_without_a_gpu_it_checks_what_it_can_and_changes_no_file(tmp_path, inputs, output, message):
    engine, path = released_engine(tmp_path), tmp_path / "in.npz"
    np.savez(path, **inputs or {})
    (tmp_path / "link.npz").symlink_to(path)
    (tmp_path / "out.npz").write_bytes(b"an earlier result")
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    with pytest.raises(InputError, match=message):
        run_engine(engine, path if inputs else None, tmp_path / output, print)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


@pytest.mark.usefixtures("no_gpu")
def test_a_shape_tensor_gets_no_made_up_values(tmp_path):
    bindings = json.loads(released_engine(tmp_path).with_suffix(".plan.json").read_text())[
        "bindings"
    ]
    bindings[1] |= {"dtype": "int64", "is_shape_tensor": True}
    with pytest.raises(InputError, match=r"'skip' decide a shape\. Pass them in --inputs"):
        run_engine(released_engine(tmp_path, bindings=bindings), None, None, print)


def test_outputs_of_any_name_and_type_load_in_plain_numpy(tmp_path):
    arrays = {
        "file": np.array([1.5, -3e30], ml_dtypes.bfloat16),
        "/a/b:0": np.array(0.5, ml_dtypes.float8_e4m3fn),
        "half": np.ones((0, 2), np.float16),
        "mask": np.array([True]),
    }
    with run_files._staged_archive(tmp_path / "out.npz") as archive:
        run_files._add_arrays(archive, arrays, "")
    with np.load(tmp_path / "out.npz") as saved:
        assert [saved[name].dtype for name in arrays] == ["float32", "float32", "float16", "bool"]
        assert all(saved[name].tolist() == array.tolist() for name, array in arrays.items())


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16], ids=["fp32", "bf16"])
def test_it_saves_the_outputs_and_prints_the_latency(layer_engine, tmp_path, capsys, dtype):
    layer_engine.dtype, inputs = dtype, feed(dtype=dtype)
    np.savez(tmp_path / "in.npz", **inputs)
    run_command(layer_engine.path, tmp_path / "in.npz", tmp_path / "out.npz")
    with np.load(tmp_path / "out.npz") as saved:
        assert_right({name: saved[name].astype(dtype) for name in saved}, inputs)
    assert " ms, without copies" in capsys.readouterr().out


@pytest.mark.gpu
def test_each_set_of_inputs_gets_its_own_outputs(layer_engine, tmp_path):
    feeds, runs = [feed(0), feed(1), feed(2, (1, 24, 2, 2))], []
    sets = [{name: array.tolist() for name, array in each.items()} for each in feeds]
    (tmp_path / "in.json").write_text(json.dumps(sets))
    run_engine(layer_engine.path, tmp_path / "in.json", tmp_path / "out.npz", runs.append)
    with np.load(tmp_path / "out.npz") as saved:
        for number, inputs in enumerate(feeds):
            assert_right({name: saved[f"{number}/{name}"] for name in "yt"}, inputs)
    assert runs[0].latency_ms == runs[1].latency_ms


@pytest.mark.gpu
def test_without_inputs_it_runs_each_profile_at_its_opt_shapes(layer_engine):
    shapes, runs = [(2, 24, 4, 6), (8, 24, 1, 1)], []
    layer_engine.ranges = [((1, 24, 1, 1), shape, (8, 24, 8, 8)) for shape in shapes]
    run_engine(layer_engine.path, None, None, runs.append)
    assert [(run.profile, run.inputs["x"].shape) for run in runs] == list(enumerate(shapes))
    for run in runs:
        assert_right(run.outputs, run.inputs)


@pytest.mark.gpu
def test_inspect_loads_a_plan_that_has_no_record(layer_engine, monkeypatch):
    monkeypatch.setattr("trt_fuse.builder.common.backends.Backend.why_no_run", lambda _: None)
    found = inspect_file(layer_engine.path)
    assert (found.runs_here, found.inputs[0].shape) == (True, [None, 24, None, None])
    assert found.profiles[0].opt["x"] == (2, 24, 4, 6)
